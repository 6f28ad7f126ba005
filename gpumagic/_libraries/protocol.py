"""What gpumagic asks of an array library: a small core, and optional parts whose defaults do nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from gpumagic._libraries.describing import Describer
from gpumagic._libraries.fitting import Fitting
from gpumagic._libraries.moving import HostBlock, Mover, Rescuer
from gpumagic._libraries.readings import Cache, FailedAllocation, Findings, Pool
from gpumagic._libraries.spilling import Spiller
from gpumagic._libraries.tracing import Tracer, Training
from gpumagic._libraries.watching import Detail, Locator, Watch
from gpumagic._records.facts import ArrayInfo
from gpumagic._records.kinds import Role
from gpumagic._records.messages import NOTHING, Message

Finder = Callable[[Sequence[type]], list[Any]]  # gives the instances of classes


class Naming:
    """The part that says how a library's arrays, and the objects that hold them, are found and named."""

    copy_method = ".copy()"
    arrays_have_attributes = False  # whether the walk should look inside them too
    handle_types: tuple[type, ...] = ()  # those of `array_types` that are usually just a part of an array

    def holder_role(self, holder: type) -> tuple[bool, Role] | None:
        """Says whether this class is the natural owner of its arrays, and the role of those that have no other."""
        return None

    def tidy_path(self, path: str) -> str:
        """Spells an access path as the library's users would."""
        return path

    def why_unnamed(self) -> Message:
        """Says what of its memory a walk cannot find with this version of the library."""
        return NOTHING


class Allocator:
    """The part that knows more of a library's allocator than its counters."""

    def find_pools(self, ordinal: int, find: Finder) -> None:
        """Looks for the pools that only its arrays lead to, before a snapshot. The device is current."""

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        """Gives the most that the user lets its pool take of a device, which is current."""
        return None

    def limited(self, ordinal: int, size: int, total_bytes: int) -> AbstractContextManager[None]:
        """Lets its pool take at most `size` of a device, if it can be limited. Enter and leave with that current."""
        return nullcontext()

    def compiled_function(self, size: int) -> str:
        """Names the compiled function whose temporaries take about this much, or gives nothing."""
        return ""

    def trace(self) -> Tracer | None:
        """Records each allocation with its call stack, until stopped."""
        return None


class Caches:
    """The part for what a library keeps for itself, beside the free blocks of its pools."""

    def on_device(self, ordinal: int) -> Sequence[Cache]:
        """Lists its plans and workspaces on a device, which is current."""
        return ()

    def pinned_bytes(self) -> int | None:
        """Gives the size of its pool of pinned host memory, or None if that is unknown."""
        return 0

    def release_pinned(self) -> None:
        """Frees what is unused of that pool."""

    def pool_keepers(self) -> tuple[tuple[type, ...], tuple[type, ...]] | None:
        """Gives the classes that keep a pool that can only go as a whole, and those whose contents go with it."""
        return None

    def drop_pool(self) -> bool:
        """Drops a pool that can only go as a whole. Gives False if some array keeps it after all."""
        return False


class References:
    """The part for references to Python objects that the garbage collector cannot see or end."""

    def native_counts(self, objects: Sequence[Any]) -> Iterable[tuple[int, int]]:
        """Says, by id, how many references to these objects its compiled code holds for the arrays among them.

        The number is too low to explain an object's count if compiled code also holds it for something else.
        """
        return ()

    def native_cycles(self, arrays: Sequence[Any]) -> Iterable[tuple[int, Callable[[], None]]]:
        """Lists, by id, the arrays that keep themselves alive unseen by the collector, each with what ends that."""
        return ()

    def are_all_users(self, arrays: Sequence[Any]) -> bool:
        """Says whether the library's own counts prove that no other array uses these arrays' memory."""
        return False

    def release_stray_frames(self) -> None:
        """Lets go of the user's frames, where the library keeps them by mistake and no reset could free them."""


class CudaObjects:
    """The part for a library's graphs, streams and compiled code, which can make freeing or moving unsafe."""

    module_types: tuple[type, ...] = ()  # loaded CUDA modules, with the handle in `ptr`

    def graph_types(self) -> Sequence[type]:
        """Lists its classes of CUDA graphs."""
        return ()

    def stream_types(self) -> Sequence[type]:
        """Lists the classes that `streams` asks for."""
        return ()

    def streams(self, find: Finder) -> Iterable[int]:
        """Lists the handles of its streams that are known to be valid. The device is current."""
        return ()

    def captured_arrays(self, find: Finder) -> list[Any]:
        """Lists the arrays, of any library, whose addresses it has compiled into its CUDA kernels."""
        return []

    def pinned_objects(self, find: Finder, is_pinned: Callable[[int], bool]) -> list[Any]:
        """Lists its objects in pinned host memory whose freeing would abort a process in which CUDA has failed."""
        return []


class Threads:
    """The part that says how a library behaves beside other threads, and what its own threads do."""

    is_safe_to_read = True  # whether `inspect` is safe while another thread uses the library
    poll_the_gpu = False  # so that the library does not survive parking
    host_modules: tuple[str, ...] = ()  # its modules whose own threads and signal handlers leave GPU memory alone

    def unfinished_work(self, find: Finder) -> str:
        """Says what the threads of its `host_modules` have yet to do with CUDA, or nothing."""
        return ""

    def before_gpu_use(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls back before this thread uses the GPU, for the length of a block.

        It is for a library that holds the GIL while CUDA blocks it.
        """
        return nullcontext()


class PollingThreads(Threads):
    """The `Threads` of a library that calls CUDA now and then by itself."""

    poll_the_gpu = True


class Library(Protocol):
    """An array library that the user has imported. Only the first six members are required."""

    name: str
    packages: tuple[str, ...]  # its own, whose native code calls CUDA only for this library
    array_types: tuple[type, ...]

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        """Finds the memory behind these objects without running any code of a subclass."""

    def describe(self, array: Any) -> str:
        """Gives an array's library, type and shape."""

    def pools(self, ordinal: int) -> Sequence[Pool]:
        """Reads the counters, cheaply and from any thread. The device has a context, which is current."""

    def array_info(self, array: Any) -> ArrayInfo | None:
        """Gives an array's type and shape as figures, for a diagnosis."""
        return None

    def holds_failure(self, array: Any) -> bool:
        """Says whether an array is the result of a computation that ran out of memory."""
        return False

    def why_uncounted(self, cells: Sequence[str]) -> str:
        """Says why no pool counts its allocations, or nothing if one does. `cells` is the code that has run."""
        return ""

    def has_used_gpu(self) -> bool | None:
        """Says whether it has handles into a context, which a restart would break, or None if it gives no sign."""
        return None

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch | None:
        """Follows live bytes until stopped, or gives None to be sampled. `ordinals` have a context now."""
        return None

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        """Reads the library's out-of-memory error. Gives None for any other error."""
        return None

    def beside_threads(self) -> "Library":
        """Gives an adapter that reads only what is safe to read while another thread uses the library."""
        return self

    # For a watch with no events: the packages whose allocations from the driver `--native` takes for its pool's.
    pool_packages: tuple[str, ...] = ()
    unsupported_reason: str = ""  # why this build is for no GPU that gpumagic can read

    naming: Naming = Naming()
    allocator: Allocator = Allocator()
    caches: Caches = Caches()
    references: References = References()
    cuda_objects: CudaObjects = CudaObjects()
    threads: Threads = Threads()
    fitting: Fitting = Fitting()
    spiller: Spiller = Spiller()
    training: Training | None = None
    describer: Describer | None = None

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover | None:
        """Makes a new mover for each command, or gives None if its memory cannot be moved."""
        return None

    def rescuer(self) -> Rescuer | None:
        """Makes a rescuer, or gives None if its arrays cannot be read from a copy."""
        return None


class Libraries(Protocol):
    """The source of the adapters."""

    def __call__(self) -> Sequence[Library]:
        """Lists the libraries that are in use now."""

    def on_import(self, callback: Callable[[Library], None]) -> AbstractContextManager[None]:
        """Calls `callback` with each library as soon as the user has imported it, for the length of a block."""
        return nullcontext()
