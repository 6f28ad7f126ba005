"""`Mover` and `Inventory` for PyTorch. It changes the memory under a storage, which all its views then use."""

import ctypes
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, cast

from gpumagic._core.errors import UnknownVersion
from gpumagic._core.introspection import can_be_tracked
from gpumagic._device.protocols import Driver
from gpumagic._heap.objects import all_instances, tracked_instances
from gpumagic._libraries.cuda_classes import ADDRESS, address_classes, binding_of, ids_of_constants
from gpumagic._libraries.moving import Block, Blocker, HostBlock, Inventory, Mover, SegmentInUse
from gpumagic._libraries.torch.allocator import LIVE, NAME, is_native, limit_bytes, segments_of
from gpumagic._libraries.torch.references import require_known_counts, unknown_users
from gpumagic._libraries.torch.spiller import TorchSpiller
from gpumagic._libraries.torch.streams import OwnStreams, is_external, streams_on
from gpumagic._libraries.torch.tensors import TensorReader
from gpumagic._records.messages import Message
from gpumagic._wording import skip_reasons

_WORDS = 10
_Words = ctypes.c_uint64 * _WORDS
_POINTER, _SIZE = 3, 4  # how many words the pointer has, and how far behind its start the size lies
# PyTorch cuts blocks between these sizes from segments of 20 MiB, of which up to a third can stay unused.
_LEAST_MIDDLING, _MOST_MIDDLING = 2**20, 10 * 2**20
_SMALL_SEGMENT, _MIDDLING_SEGMENT, _PACKED_SEGMENT = 2 * 2**20, 20 * 2**20, 128 * 2**20


class _Owner(ctypes.c_char * 1):  # type: ignore[misc]
    """A buffer that PyTorch keeps for as long as it uses its address."""

    host: HostBlock


class Swapper:
    """Swaps the memory of two storages. Making it proves on two small ones that this PyTorch is built as expected.

    Before 2.13 Python cannot do this, and `_swap_data_ptr_` there also swaps the allocator, so that the storage could
    no longer be resized. So the three words of the storage's `DataPtr` are swapped in place: the address, the function
    that frees it, and that function's argument.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        first = torch.UntypedStorage(1001, device="cpu")
        second = torch.UntypedStorage(1002, device="cpu")
        before = (first.data_ptr(), second.data_ptr())
        words = list(_Words.from_address(first._cdata))
        candidates = words[: _WORDS - _SIZE]
        self._start = candidates.index(before[0]) if before[0] in candidates else 0
        # For CPU memory, the address is also what is passed to the function that frees it.
        if before[0] not in words[self._start + 1 : self._start + _POINTER]:
            raise self._unknown()
        self.swap(first, second)
        if (second.data_ptr(), first.data_ptr(), first.nbytes()) != (*before, 1001):
            raise self._unknown()

    def _unknown(self) -> UnknownVersion:
        return UnknownVersion(f"PyTorch {self._torch.__version__} does not lay out its storages as expected")

    def _words_of(self, storage: Any) -> Any:
        words = _Words.from_address(storage._cdata)
        if not self._start:
            raise self._unknown()
        address = words[self._start]
        size = words[self._start + _SIZE]
        if (address, size) != (storage.data_ptr(), storage.nbytes()):
            raise self._unknown()
        return words

    def swap(self, first: Any, second: Any) -> None:
        """Swaps the memory of two storages. No other thread may be using either."""
        ours = self._words_of(first)
        theirs = self._words_of(second)
        pointer = slice(self._start, self._start + _POINTER)
        ours[pointer], theirs[pointer] = theirs[pointer], ours[pointer]

    def storage_on(self, host: HostBlock) -> Any:
        """Makes a storage for a swap. It has the block's address, and keeps it alive."""
        owner = _Owner.from_address(host.address)
        owner.host = host
        return self._torch.frombuffer(owner, dtype=self._torch.uint8).untyped_storage()


@dataclass(eq=False, kw_only=True)
class TorchBlock(Block):
    """One storage. Its `home` is the handle of the stream that it was allocated for."""

    storage: Any


class TorchInventory(Inventory):
    """Every storage that a tensor in Python leads to, and how many of its users are unknown.

    An export through DLPack is such a user. Gradients, views and autograd graphs are the known ones.
    """

    def __init__(
        self, torch: Any, reader: TensorReader, offloaded: Mapping[int, HostBlock], spilled: Mapping[int, HostBlock]
    ) -> None:
        self._torch = torch
        self._reader = reader
        self._offloaded = offloaded
        self._spilled = spilled
        segments = segments_of(torch) if is_native(torch) else ()
        self._segments = sorted(segments, key=lambda segment: segment["address"])
        self._starts = [segment["address"] for segment in self._segments]
        self._storages: dict[int, tuple[Any, int]] = {}  # each with its device, by the address of its C++ object
        self._unknown_users: Counter[int] = Counter()
        # Finding the saved tensors that activation checkpointing keeps takes ten times as long.
        for classes in (list(filter(can_be_tracked, reader.array_types)), reader.array_types):
            self._count_users(*reader.with_hidden_tensors(all_instances(classes)))
            if not +self._unknown_users:
                break
        holding = address_classes()
        found = all_instances([torch.Stream, *holding])
        constants = ids_of_constants()
        self._address_holders = [holder for holder in tracked_instances(holding, found) if id(holder) not in constants]
        ordinals = {ordinal for _, ordinal in self._storages.values()}
        streams = {
            ordinal: streams_on(torch, ordinal, tracked_instances([torch.Stream], found)) for ordinal in ordinals
        }
        self._external_streams = list(filter(is_external, chain.from_iterable(streams.values())))
        self.own_streams = {ordinal: OwnStreams(torch, ordinal, streams[ordinal]) for ordinal in ordinals}

    def _count_users(self, arrays: Sequence[Any], references: Counter[int], components: Collection[int]) -> None:
        base = self._torch.Tensor.__base__
        with_storages = []
        for span in self._reader.inspect(arrays, False).spans:
            storage = base.untyped_storage(span.array) if issubclass(type(span.array), base) else span.array
            self._storages[storage._cdata] = storage, span.ordinal
            with_storages.append((span.array, storage))
        self._unknown_users = unknown_users(self._torch, with_storages, references, components)

    def _segment_of(self, address: int) -> Mapping[str, Any]:
        index = bisect_right(self._starts, address) - 1
        if index < 0:
            return {}
        segment = self._segments[index]
        return segment if address < segment["address"] + segment["total_size"] else {}

    def _host_of(self, storage: Any) -> HostBlock | None:
        if storage.data_ptr() in self._spilled and self._torch._C._has_Standard_Deleter(storage._cdata):
            return self._spilled[storage.data_ptr()]
        host = self._offloaded.get(storage.data_ptr())
        return host if host and host.owner_id == storage._cdata else None

    def _home_of(self, storage: Any) -> int:
        host = self._host_of(storage)
        if host:
            return int(host.home)
        return int(self._segment_of(storage.data_ptr()).get("stream", 0))

    def _is_own(self, storage: Any) -> bool:
        """Says whether its memory is offloaded, or is freed in PyTorch's usual way.

        Sharing a storage with another process replaces the function that frees it.
        """
        return bool(self._host_of(storage) or self._torch._C._has_Standard_Deleter(storage._cdata))

    def blocks(self, ordinal: int, *, only_pooled: bool = False) -> list[Block]:
        blocks: list[Block] = []
        for storage, device in self._storages.values():
            if device == ordinal and storage.nbytes() and self._is_own(storage):
                address = storage.data_ptr()
                home = self._home_of(storage)
                host = self._host_of(storage)
                blocks.append(TorchBlock(ordinal, address, storage.nbytes(), home, host, storage=storage))
        if only_pooled:
            blocks = [block for block in blocks if not block.host]
        return sorted(blocks, key=lambda block: block.address)

    def fixed_addresses(self) -> Iterator[tuple[int, Message]]:
        for key, (storage, ordinal) in self._storages.items():
            address = storage.data_ptr()
            if not self._is_own(storage):
                yield address, skip_reasons.SHARED_OR_BORROWED
            elif address not in self._spilled and any(self._segment_of(address).get("segment_pool_id", ())):
                yield address, skip_reasons.IN_A_PRIVATE_POOL
            elif self._unknown_users[key] > 0:
                yield address, skip_reasons.USED_BY_COMPILED_CODE
            elif self.own_streams[ordinal].with_handle(self._home_of(storage)) is None:
                yield address, skip_reasons.ON_AN_EXTERNAL_STREAM
        for holder in self._address_holders:
            if binding_of(type(holder)) == ADDRESS:
                yield int(holder), skip_reasons.ADDRESS_IS_HELD

    def address_blockers(self) -> list[Blocker]:
        bindings = ((holder, binding_of(type(holder))) for holder in self._address_holders)
        blockers = [
            Blocker(binding.description, [holder]) for holder, binding in bindings if binding and binding.has_address
        ]
        # A tensor cannot be marked for one, since it may be destroyed before the tensor is freed.
        return blockers + [Blocker("an external stream", [stream]) for stream in self._external_streams]

    def segments(self, driver: Driver, ordinal: int, blocks: Sequence[Block]) -> Iterator[SegmentInUse]:
        addresses = [block.address for block in blocks]
        for segment in self._segments:
            if segment["device"] == ordinal and segment["allocated_size"] and not any(segment["segment_pool_id"]):
                start = segment["address"]
                size = segment["total_size"]
                inside = blocks[bisect_left(addresses, start) : bisect_left(addresses, start + size)]
                live = {block["address"]: block["size"] for block in segment["blocks"] if block["state"] == LIVE}
                yield SegmentInUse(size, list(inside), live, segment["is_expandable"])


class TorchMover(Mover):
    """The `Mover` for PyTorch. It cannot carry PyTorch over a restart of the context."""

    name = NAME

    def __init__(
        self, torch: Any, reader: TensorReader, offloaded: Mapping[int, HostBlock], spiller: TorchSpiller
    ) -> None:
        self._torch = torch
        self._spiller = spiller
        self._reader = reader
        self._offloaded = offloaded
        self._streams: Mapping[int, OwnStreams] = {}  # by device, as of the last inventory

    @cached_property
    def _swapper(self) -> Swapper:
        return Swapper(self._torch)

    @contextmanager
    def inventory(self) -> Iterator[Inventory]:
        try:
            with self._reader.plainly():
                _ = self._swapper
                require_known_counts(self._torch, self._reader)
                inventory = TorchInventory(self._torch, self._reader, self._offloaded, self._spiller.hosts())
            self._streams = inventory.own_streams
            yield inventory
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise UnknownVersion(f"PyTorch {self._torch.__version__} is not built as expected ({error})") from None

    def attach_hosts(self, blocks: Sequence[Block], hosts: Sequence[HostBlock]) -> None:
        with self._reader.plainly():
            for block, host in zip(blocks, hosts, strict=True):
                storage = cast(TorchBlock, block).storage
                self._swapper.swap(storage, self._swapper.storage_on(host))
                block.note_offloaded(host, storage._cdata)

    def attach(self, block: Block, memory: Any) -> None:
        self._mark(block, memory)
        self._swapper.swap(cast(TorchBlock, block).storage, memory)

    def _mark(self, block: Block, storage: Any) -> None:
        """Marks the new storage as used by every other stream.

        The marks of `record_stream` stay with the old memory, and cannot be read.
        """
        others = [stream for stream in self._streams[block.ordinal].in_use if stream.cuda_stream != block.home]
        if others:
            with self._reader.plainly():
                tensor = self._torch.empty(0, dtype=self._torch.uint8, device=storage.device).set_(storage)
                for stream in others:
                    tensor.record_stream(stream)

    def allocate(self, block: Block, past_limit: bool) -> tuple[int, Any] | None:
        cuda = self._torch.cuda
        ordinal = block.ordinal
        storage = self._allocate(block, block.size)
        if storage is None and past_limit and limit_bytes(self._torch, ordinal, 2**40):
            fraction = cuda.get_per_process_memory_fraction(ordinal)
            cuda.set_per_process_memory_fraction(1.0, ordinal)
            try:
                storage = self._allocate(block, block.size)
            finally:
                cuda.set_per_process_memory_fraction(fraction, ordinal)
        return None if storage is None else (storage.data_ptr(), storage)

    def _allocate(self, block: Block, size: int) -> Any:
        """Allocates a storage for the block's stream, or gives None if memory runs out.

        PyTorch reuses freed memory at once for the stream that it was allocated for, so that must stay the same.
        """
        cuda = self._torch.cuda
        with suppress(cuda.OutOfMemoryError), cuda.stream(self._streams[block.ordinal].with_handle(block.home)):
            for _ in range(2):
                storage = self._torch.UntypedStorage(size, device=cast(TorchBlock, block).storage.device)
                if not self._spiller.is_in_reserve(storage.data_ptr()):
                    return storage
                # PyTorch tries the reserve before it empties its cache.
                del storage
                cuda.empty_cache()
        return None

    def block_of_new(self, array: Any) -> Block | None:
        torch = self._torch
        if type(array) is not torch.Tensor or not array.is_cuda or array.layout != torch.strided:
            return None
        storage = array.untyped_storage()
        # The tensor and the storage's own Python object.
        is_alone = array._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
        if (
            not (is_alone and torch._C._has_Standard_Deleter(storage._cdata))
            or torch.cuda.is_current_stream_capturing()
        ):
            return None
        stream = torch.cuda.current_stream(array.device).cuda_stream
        return TorchBlock(array.device.index, storage.data_ptr(), storage.nbytes(), stream, None, storage=storage)

    def unused_when_packed(self, blocks: Sequence[Block]) -> int:
        small = sum(block.size for block in blocks if block.size <= _LEAST_MIDDLING)
        middling = sum(block.size for block in blocks if _LEAST_MIDDLING < block.size < _MOST_MIDDLING)
        unused = -small % _SMALL_SEGMENT
        if 0 < middling < _MOST_MIDDLING:
            unused += _MIDDLING_SEGMENT - middling
        return unused

    def in_order_of_allocation(self, blocks: Iterable[Block]) -> Iterator[Block]:
        groups: dict[int, list[Block]] = defaultdict(list)
        for block in super().in_order_of_allocation(blocks):
            if _LEAST_MIDDLING < block.size < _MOST_MIDDLING:
                groups[block.home].append(block)
            else:
                yield block
        for group in groups.values():
            while group:
                size = count = 0
                while count < len(group) and size < _PACKED_SEGMENT:
                    size += group[count].size + -group[count].size % 512
                    count += 1
                # Freed at once, this leaves a segment in the cache that they fill exactly.
                self._allocate(group[0], size)
                yield from group[:count]
                del group[:count]
