"""What `--peak` asks of an array library: each allocation with its call stack, and what it knows about training."""

import heapq
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from gpumagic._heap.objects import frames_from
from gpumagic._heap.roots import frame_locals
from gpumagic._records.facts import ArrayInfo
from gpumagic._records.kinds import Phase, Role

_BLOCK = 512
_WORTH_A_LOOK = 2**20
_MOST_LOOKS = 2_000
_FRAMES_LOOKED_AT = 12
MAX_EVENTS = 500_000
MOST_CACHED_FRAMES = 1_000_000  # of distinct stacks, of which recursion can make any number
Frame = tuple[str, int, str]  # file, line and function
Stack = tuple[Frame, ...]  # the innermost frame first
Meaning = TypeVar("Meaning")
# An allocation or a free: its time in nanoseconds, its address, the change in bytes, and what the reader makes of its
# stack. Plain tuples, since there are millions.
Event = tuple[int, int, int, Meaning]


def levels_of(events: Iterable[Event[Any]], start: int = 0) -> Iterator[int]:
    """Gives the bytes in use before the first event, and after each."""
    return accumulate(map(itemgetter(2), events), initial=start)


def in_order(streams: Iterable[Sequence[Event[Meaning]]]) -> Sequence[Event[Meaning]]:
    """Merges the events of several libraries by time. Each library's keep their order, whatever its clock says."""
    busy = list(filter(None, streams))
    if len(busy) == 1:
        return busy[0]
    return list(heapq.merge(*busy, key=itemgetter(0)))


def stack_from(frame: FrameType | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


class Tracer(Protocol):
    """A running record of one library's allocations and frees. It holds a bounded number of them."""

    is_complete: bool  # False once it has missed any
    arrays: Mapping[tuple[int, int], ArrayInfo] = {}  # those that it has seen, by address and rounded size

    def is_filling(self) -> bool:
        """Says whether `take` should be called soon. Both are called from another thread."""

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        """Gives each device's events since the last call, in order. It asks once about each stack."""

    def stop(self) -> None: ...


class QueueTracer(Tracer):
    """The `Tracer` for a library that calls `note` at each allocation and free."""

    def __init__(self) -> None:
        self.is_complete = True
        self._events: deque[tuple[int, int, int, int, Stack]] = deque()
        # The code objects are kept, since their ids are in the keys.
        self._stacks: dict[tuple[int, ...], tuple[Stack, list[CodeType]]] = {}
        self._frame_count = 0
        self._arrays: dict[tuple[int, int], ArrayInfo] = {}
        self.arrays = self._arrays
        self._looked_at: set[tuple[int, int]] = set()  # by the id of the stack, and the size

    def array_of(self, value: object) -> tuple[int, ArrayInfo] | None:
        """Gives the address of a value's allocation, with its type and shape, if it is an array."""
        return None

    def _note_arrays(self) -> None:
        """Notes the arrays in the running functions' variables, since an allocation has no shape itself."""
        for frame in islice(frames_from(sys._getframe(3)), _FRAMES_LOOKED_AT):
            for address, array in filter(None, map(self.array_of, frame_locals(frame).values())):
                self._arrays[address, array.size_bytes + -array.size_bytes % _BLOCK] = array
            if frame.f_code.co_name == "<module>":
                return

    def note(self, ordinal: int, address: int, delta: int) -> None:
        if len(self._events) >= MAX_EVENTS:
            self.is_complete = False
            return
        time_ns = time.time_ns()
        stack = self._stack() if delta > 0 else ()
        self._events.append((time_ns, ordinal, address, delta, stack))
        if delta >= _WORTH_A_LOOK and len(self._looked_at) < _MOST_LOOKS and (id(stack), delta) not in self._looked_at:
            self._looked_at.add((id(stack), delta))
            self._note_arrays()

    def _stack(self) -> Stack:
        """Gives the stack of the allocation. Line numbers are slow to read, so it is known by its instructions."""
        frame: FrameType | None = sys._getframe(2)
        frames = []
        places = []
        while frame is not None:
            code = frame.f_code
            frames.append(frame)
            places += [id(code), frame.f_lasti]
            frame = frame.f_back
        key = tuple(places)
        known = self._stacks.get(key)
        if known is None:
            known = tuple(stack_from(frames[0])), [frame.f_code for frame in frames]
            self._stacks[key] = known
            self._frame_count += len(frames)
        return known[0]

    def is_filling(self) -> bool:
        return len(self._events) >= MAX_EVENTS // 10 or self._frame_count > MOST_CACHED_FRAMES

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        self._stacks, self._frame_count = {}, 0
        taken = [self._events.popleft() for _ in range(len(self._events))]
        stacks = {id(stack): stack for _, _, _, _, stack in taken}
        meanings = {key: meaning_of(stack) for key, stack in stacks.items()}
        events = defaultdict(list)
        for time_ns, ordinal, address, delta, stack in taken:
            events[ordinal].append((time_ns, address, delta, meanings[id(stack)]))
        return events


class Purpose(NamedTuple):
    """What a call stack shows about an allocation or a free."""

    phase: Phase = Phase.NONE
    starts_backward: bool = False
    is_recomputed: bool = False  # by a forward pass inside the backward pass, as in gradient checkpointing
    is_compiled: bool = False
    is_for_weights: bool = False  # a model is being built or moved
    is_for_all_weights: bool = False  # an optimiser is updating all weights at once
    is_for_cache: bool = False  # a KV cache is being filled
    may_be_workspace: bool = False  # it is a convolution's, if it is freed before anything else is allocated
    is_in_layer: bool = False  # one of the library's own, which takes one input
    is_attention: bool = False
    is_softmax: bool = False


class ModuleName(NamedTuple):
    """A module of a model, such as `model.layers.*.mlp`, and how many the name stands for."""

    name: str
    instances: int


class Training(Protocol):
    """A library's models and optimisers. Reading them runs none of the user's code."""

    module_type: type
    optimiser_type: type

    def purpose_of(self, stack: Stack) -> tuple[Purpose, Stack]:
        """Gives a stack's purpose, and its frames that belong to source code and not to a compiler's output."""

    def state_of(self, optimiser: Any) -> list[Any]:
        """Lists an optimiser's arrays, without the weights."""

    def on_new_state(self, optimiser: Any, made: Callable[[Any], None]) -> Callable[[], None] | None:
        """Has `made` called with each array of the state that an optimiser makes or loads from now on.

        It gives the function that calls this off, or None if the optimiser has all its state.
        """

    def weights_in(self, objects: list[Any]) -> list[Any]:
        """Lists what the optimisers among these objects update."""

    def contents_of(self, model: Any) -> Mapping[Role, list[Any]]:
        """Gives a model's weights, frozen weights and buffers.

        It leaves out the gradients, which another thread may be replacing.
        """

    def models_among(self, modules: Iterable[Any]) -> list[Any]:
        """Lists the modules that are not inside another."""

    def module_namer(self, models: Mapping[str, Any]) -> Callable[[Stack], ModuleName | None]:
        """Makes a function that says in which module of these models a stack is. It keeps none of them alive."""

    def path_to(self, model: Any, module: Any) -> str | None:
        """Gives a module's path, such as ".layers.3.mlp", or None if it is not in the model."""
