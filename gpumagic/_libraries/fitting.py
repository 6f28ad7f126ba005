"""What `--fit` asks of an array library: to save its state, to guard a trial, and to put the state back."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpumagic._core.errors import without_frames

# In the error of a guard, by which it is known even where another error has only its text.
OUT_OF_RANGE = "is out of range for a dimension"


def do_all(steps: Iterable[Callable[[], object]]) -> None:
    """Does each step, even after one has failed. Then it raises the first error."""
    errors = []
    for step in steps:
        try:
            step()
        except Exception as error:
            errors.append(without_frames(error))
    if errors:
        raise errors[0]


class Saved:
    """A copy in host RAM of what a trial can change. Making it copies nothing yet."""

    size_bytes = 0  # of host RAM, once it is taken

    def take(self, count: Callable[[int], None]) -> None:
        """Makes the copy. It calls `count` with each further number of bytes, and that may raise."""

    def put_back(self, *, has_gpu: bool = True) -> None:
        """Writes the copy back, and keeps it. Without the GPU, its arrays have been rescued, and no CUDA is called."""

    def copies(self) -> Iterable[tuple[int, memoryview]]:
        """Gives the copies of GPU memory, each after its address, for a `Rescuer` to read."""
        return ()


class Fitting:
    """The part for `--fit`. By default, the memory of the library's arrays is copied through the driver."""

    copies_own_arrays = False  # `save` does that instead
    # The classes whose instances are saved wherever they are, even where no variable leads to them.
    stateful_types: tuple[type, ...] = ()
    random_types: tuple[type, ...] = ()  # the generators that it puts back

    def save(self, objects: Sequence[Any]) -> Saved:
        """Prepares a copy of its state. `objects` are all that the variables are known to lead to."""
        return Saved()

    def guard(self, stepped: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Keeps a trial from doing what cannot be undone, for the length of a block.

        It calls `stepped` with an optimiser after each of its steps.
        """
        return nullcontext()

    def wait(self) -> None:
        """Waits for the work that the driver has not been given yet, and raises any error that a result holds."""
