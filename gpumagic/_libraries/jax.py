"""JAX: its arrays, and a pool that never shrinks."""

import gc
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from gpumagic._libraries.fitting import Fitting, Saved
from gpumagic._libraries.protocol import Allocator, Caches, Library, PollingThreads
from gpumagic._libraries.readings import (
    FailedAllocation,
    Findings,
    Layout,
    Link,
    Pool,
    Span,
    failed_allocation_in,
    message_of,
)
from gpumagic._libraries.watching import CounterPeakWatch, Counters, Detail, Locator, Watch
from gpumagic._records.facts import ArrayInfo
from gpumagic._records.messages import Message
from gpumagic._wording import row_advice

_UNIT = 256
_NEAR = 0.1
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def _advice() -> Message:
    is_off = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    return row_advice.JAX_NEVER_SHRINKS if is_off else row_advice.JAX_PREALLOCATES


def _fraction_setting() -> str:
    """Names the setting that limits JAX's pool. JAX has renamed it, and raises if both names are set."""
    if _OLD_FRACTION in os.environ:
        return _OLD_FRACTION
    read_options = sys.modules["jaxlib.xla_client"].generate_pjrt_gpu_plugin_options
    return _FRACTION if _FRACTION in read_options.__code__.co_consts else _OLD_FRACTION


class _Backends(Allocator):
    """The backends that JAX has started. Reading them starts none."""

    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.has_had_a_client = False
        self._bridge = sys.modules["jax._src.xla_bridge"]

    def clients(self) -> list[Any]:
        clients = list(self._bridge._backends.values())
        # JAX drops its clients with its pool, and in an exit handler.
        self.has_had_a_client |= any(client.platform == self.platform for client in clients)
        return clients

    def statistics(self, ordinal: int) -> Any:
        # jax.devices() would start the backends.
        devices = [device for client in self.clients() for device in client.local_devices()]
        for device in devices:
            if device.platform == self.platform and device.local_hardware_id == ordinal:
                return device.memory_stats()
        return None

    def limit_bytes(self, ordinal: int, total_bytes: int = 0) -> int | None:
        statistics = self.statistics(ordinal) or {}
        return statistics.get("bytes_limit")

    def compiled_function(self, size: int) -> str:
        distances = {}
        for client in self.clients():
            for executable in client.live_executables() if client.platform == self.platform else ():
                sizes = executable.get_compiled_memory_stats()
                # JAX asks for all of a function's temporaries at once. A peak has its results too.
                totals = sizes.temp_size_in_bytes, sizes.temp_size_in_bytes + sizes.output_size_in_bytes
                distance = min(abs(total - size) for total in totals)
                if sizes.temp_size_in_bytes * 2 > size and distance <= size * _NEAR:
                    distances[executable.hlo_modules()[0].name.removeprefix("jit_")] = distance
        return min(distances, key=distances.__getitem__, default="")


class _WholePool(Caches):
    """JAX's pool, which goes only together with its clients."""

    def __init__(self, jax: Any, array_type: type, backends: _Backends) -> None:
        self._jax = jax
        self._array_type = array_type
        self._backends = backends

    def pool_keepers(self) -> tuple[tuple[type, ...], tuple[type, ...]] | None:
        clients = [client for client in self._backends.clients() if client.platform == self._backends.platform]
        if not clients:
            return None
        # The clients can only go together, and an array or a device of an old one does not work with a new one.
        keepers = (self._array_type, self._jax.Device, type(clients[0]), self._jax.stages.Compiled)
        return keepers, (type(self._jax.jit(abs)),)

    def drop_pool(self) -> bool:
        self._jax.clear_caches()
        gc.collect()
        if any(client.live_arrays() for client in self._backends.clients()):
            return False
        import_module("jax.extend.backend").clear_backends()
        self._jax.clear_caches()
        gc.collect()
        return True


class _SavedArrays(Saved):
    """The values of JAX's arrays. They never change, but a function that is donated one deletes it."""

    def __init__(self, jax: Any, arrays: list[Any]) -> None:
        self._jax = jax
        self._arrays = arrays
        self._copies: list[tuple[Any, Any]] = []
        self.size_bytes = sum(array.nbytes for array in arrays)

    def take(self, count: Callable[[int], None]) -> None:
        numpy = sys.modules["numpy"]
        for array in self._arrays:
            # One whose computation failed has no values.
            with suppress(RuntimeError):
                # Through a new array, since each keeps the values that it has given, for good.
                whole = self._jax.make_array_from_single_device_arrays(
                    array.shape, array.sharding, [shard.data for shard in array.addressable_shards]
                )
                self._copies.append((array, numpy.array(whole)))
            count(array.nbytes)

    def put_back(self, *, has_gpu: bool = True) -> None:
        for array, values in self._copies:
            if has_gpu and array.is_deleted():
                # It also says whether the type is weak, as that of a Python number is.
                kind = array.aval
                array._replace_with(self._jax.device_put(values, array.sharding if array.committed else None))
                array.aval = kind


class _Fitting(Fitting):
    copies_own_arrays = True

    def __init__(self, jax: Any, backends: _Backends) -> None:
        self._jax = jax
        self._backends = backends
        self._older: dict[int, Any] = {}

    def _arrays(self) -> list[Any]:
        return [array for client in self._backends.clients() for array in client.live_arrays()]

    def save(self, objects: Sequence[Any]) -> Saved:
        return _SavedArrays(self._jax, self._arrays())

    @contextmanager
    def guard(self, stepped: Callable[[Any], None]) -> Iterator[None]:
        # An error that one of these holds is not the trial's.
        self._older = {id(array): array for array in self._arrays()}
        try:
            yield
        finally:
            self._older = {}

    def wait(self) -> None:
        for array in self._arrays():
            if id(array) not in self._older:
                array.block_until_ready()


class Adapter(Library):
    """The `Library` for JAX."""

    name = "JAX"
    packages = ("jax", "jaxlib")
    pool_packages = packages
    # XLA calls cuStreamQuery every few seconds, and closes the stream for good if that fails.
    threads = PollingThreads()

    def __init__(self, jax: Any, platform: str = "gpu") -> None:
        self._error = jax.errors.JaxRuntimeError
        self._live_arrays = jax.live_arrays
        array_type = sys.modules["jax._src.array"].ArrayImpl
        self.array_types = (array_type,)
        self._backends = _Backends(platform)
        self.allocator = self._backends
        self.caches = _WholePool(jax, array_type, self._backends)
        self.fitting = _Fitting(jax, self._backends)

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = []
        links = []
        for array in arrays:
            # A donated array has no buffer, and one whose computation failed raises that failure.
            with suppress(RuntimeError):
                if array.is_deleted() or (array.sharding.memory_kind or "").startswith("pinned_host"):
                    continue
                device, *others = array.sharding.device_set
                if device.platform != self._backends.platform:
                    continue
                if others:
                    shards = enumerate(array._arrays)
                    links += [Link(array, f".addressable_data({index})", shard) for index, shard in shards]
                    continue
                size = array.on_device_size_in_bytes()
                if size:
                    address = array.unsafe_buffer_pointer()
                    spans.append(Span(array, device.local_hardware_id, address, size + -size % _UNIT, size))
        return Findings(spans, links)

    def describe(self, array: Any) -> str:
        return f"jax {array.dtype} {array.shape}"

    def array_info(self, array: Any) -> ArrayInfo:
        return ArrayInfo(str(array.dtype), array.shape, array.dtype.itemsize)

    def holds_failure(self, array: Any) -> bool:
        try:
            if not array.is_deleted() and array.is_ready():
                array.block_until_ready()
        except (RuntimeError, ValueError) as error:
            return self.failed_allocation(error) is not None
        return False

    def pools(self, ordinal: int) -> Sequence[Pool]:
        statistics = self._backends.statistics(ordinal)
        if not statistics:
            return ()
        live = statistics["bytes_in_use"]
        reserved = max(statistics.get("pool_bytes", 0), live)
        allocation_count = statistics["num_allocs"]
        layout = partial(self._layout, ordinal, live)
        return [Pool(self.name, self.name, ordinal, reserved, live, None, layout, allocation_count, advice=_advice())]

    def _layout(self, ordinal: int, live_bytes: int) -> Layout:
        spans, links = self.inspect(self._live_arrays(self._backends.platform), False)
        spans += self.inspect([link.child for link in links], False).spans
        blocks = dict(sorted((span.address, span.size) for span in spans if span.ordinal == ordinal))
        # JAX does not say how large a block is, but it ends before the next one and is under twice its array.
        ends = [*list(blocks)[1:], math.inf]
        room = sum(
            min(size - _UNIT, end - start - size) for (start, size), end in zip(blocks.items(), ends, strict=False)
        )
        rest = max(0, live_bytes - sum(blocks.values()))
        rounding = int(max(0, min(rest, room)))
        return Layout(blocks, blocks.values(), (), rounding_bytes=rounding, unlisted_bytes=rest - rounding)

    def has_used_gpu(self) -> bool:
        self._backends.clients()
        return self._backends.has_had_a_client

    def _counters(self, ordinal: int) -> Counters:
        statistics = self._backends.statistics(ordinal)
        if not statistics:
            # With its platform allocator JAX counts nothing, so all that it does has to be sampled.
            return Counters(allocations=None if self.has_used_gpu() else 0)
        return Counters(statistics["bytes_in_use"], statistics["peak_bytes_in_use"], statistics["num_allocs"])

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterPeakWatch(self._counters, ordinals)

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if not (issubclass(type(error), self._error | ValueError) and message.startswith("RESOURCE_EXHAUSTED")):
            return None
        failed = failed_allocation_in(self.name, message)
        limit = self._backends.limit_bytes(failed.ordinal or 0)
        return failed._replace(limit_bytes=limit, limit_name=_fraction_setting())
