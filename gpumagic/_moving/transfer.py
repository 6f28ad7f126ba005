"""Moves blocks to host RAM and back. Each array changes from one whole copy to the other in a single step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from traceback import clear_frames

from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import allow_interrupt, interrupts_held, uninterrupted
from gpumagic._core.units import format_size
from gpumagic._device.protocols import Driver, Extent
from gpumagic._freeing.checks import release_pools
from gpumagic._libraries.moving import ALIGNMENT, LEAST_ALONE, MOST_SHARED, Block, HostBlock, Mover
from gpumagic._process.runtime import Progress, Runtime

_BATCH = 2**30
_PIECE = 2**28  # between two looks for an interrupt


def cause_of(error: BaseException) -> str:
    if isinstance(error, GpuMagicError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


@contextmanager
def failing_as(outcome: str) -> Iterator[None]:
    """Turns an error into a `GpuMagicError` that says `outcome`, which has `{}` in the place of the cause."""
    try:
        yield
    except Exception as error:
        clear_frames(error.__traceback__)
        raise GpuMagicError(outcome.format(cause_of(error))) from None


def counting(progress: Progress, task: str, total: int) -> Callable[[int], None]:
    """Gives a function that takes each further number of bytes, shows the progress and lets an interrupt through."""
    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        allow_interrupt()
        progress(f"{task}: {format_size(done)} of {format_size(total)}")

    return count


def copy(driver: Driver, ordinal: int, pairs: Iterable[tuple[int, int, int]], count: Callable[[int], None]) -> None:
    """Copies ranges of memory in pieces. Each of `pairs` has the target, the source and the size."""
    driver.synchronize(ordinal)
    with driver.use_device(ordinal):
        for target, source, size in pairs:
            for offset in range(0, size, _PIECE):
                piece = min(_PIECE, size - offset)
                driver.copy(target + offset, source + offset, piece)
                count(piece)
    driver.synchronize(ordinal)


def copies_in_host_ram(
    driver: Driver, ordinal: int, extents: Sequence[Extent], count: Callable[[int], None]
) -> list[HostBlock]:
    sizes: list[int] = []
    places: list[tuple[int, int]] = []  # the number of the pages, and the offset in them
    shared: int | None = None
    for _, size in extents:
        if size >= LEAST_ALONE:
            number = len(sizes)
        elif shared is None or sizes[shared] + size > MOST_SHARED:
            number = shared = len(sizes)
        else:
            number = shared
        if number == len(sizes):
            sizes.append(0)
        places.append((number, sizes[number]))
        sizes[number] += size + -size % ALIGNMENT
    pages = driver.map_host(ordinal, sizes, lambda: count(0))
    hosts = [
        HostBlock(ordinal, pages[number], offset, extent.size)
        for (number, offset), extent in zip(places, extents, strict=True)
    ]
    pairs = [(host.address, *extent) for host, extent in zip(hosts, extents, strict=True)]
    copy(driver, ordinal, pairs, count)
    return hosts


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    batch = []
    size = 0
    for block in blocks:
        batch.append(block)
        size += block.size
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def move_to_host(runtime: Runtime, mover: Mover, ordinal: int, blocks: Sequence[Block], progress: Progress) -> None:
    """Moves the blocks to host RAM. After an error or an interrupt, those that have a `host` have moved."""
    count = counting(progress, "Copying to host RAM", sum(block.size for block in blocks))
    with interrupts_held(), runtime.driver.use_device(ordinal):
        # The driver takes a little GPU memory to map the pages, so the pools give theirs back as it becomes free.
        release_pools(runtime, ordinal)
        for batch in _batches(blocks):
            move_batch_to_host(runtime, mover, ordinal, batch, count)
            release_pools(runtime, ordinal)


def move_batch_to_host(
    runtime: Runtime, mover: Mover, ordinal: int, batch: Sequence[Block], count: Callable[[int], None]
) -> None:
    with interrupts_held(), runtime.driver.use_device(ordinal):
        extents = [Extent(block.address, block.size) for block in batch]
        hosts = copies_in_host_ram(runtime.driver, ordinal, extents, count)
        with uninterrupted():
            runtime.offloaded.update((host.address, host) for host in hosts)
            mover.attach_hosts(batch, hosts)


def copy_to_gpu(
    driver: Driver,
    mover: Mover,
    ordinal: int,
    sources: Mapping[Block, int],
    progress: Progress,
    attached: Callable[[Block, int], None],
    *,
    past_limit: bool,
    all_or_none: bool = False,
) -> None:
    """Gives each block new GPU memory, with the values at its source address. A block that finds no room is left out.

    It calls `attached` with each block and its new address, in the same step as its arrays change over.
    """
    count = counting(progress, "Copying back to the GPU", sum(block.size for block in sources))
    memories: dict[Block, tuple[int, object]] = {}

    def try_allocating(block: Block) -> bool:
        memory = mover.allocate(block, past_limit)
        if memory:
            memories[block] = memory
        return memory is not None

    with interrupts_held(), driver.use_device(ordinal):
        try:
            allocated: Iterable[Block] = filter(try_allocating, mover.in_order_of_allocation(sources))
            if all_or_none:
                allocated = list(allocated)
                if len(allocated) < len(sources):
                    return
            for batch in _batches(allocated):
                pairs = [(memories[block][0], sources[block], block.size) for block in batch]
                copy(driver, ordinal, pairs, count)
                with uninterrupted():
                    for block in batch:
                        mover.attach(block, memories[block][1])
                        attached(block, memories.pop(block)[0])
        finally:
            memories.clear()


def move_to_gpu(
    runtime: Runtime,
    mover: Mover,
    ordinal: int,
    blocks: Sequence[Block],
    progress: Progress,
    *,
    past_limit: bool = False,
) -> None:
    """Moves offloaded blocks back to the GPU. Those that still have a `host` afterwards found no room."""

    def note_return(block: Block, address: int) -> None:
        runtime.offloaded.pop(block.address, None)
        block.address = address
        block.host = None

    sources = {block: block.address for block in blocks}
    copy_to_gpu(runtime.driver, mover, ordinal, sources, progress, note_return, past_limit=past_limit)
