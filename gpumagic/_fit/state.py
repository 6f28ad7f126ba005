"""All that is saved before the trials, and put back after each."""

from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any

from gpumagic._core.errors import Refused, warn_on_fault
from gpumagic._core.interrupts import allow_interrupt
from gpumagic._fit.gpu_values import Copies, SavedGpuMemory
from gpumagic._fit.host_values import SavedHostValues
from gpumagic._fit.objects import SavedObjects
from gpumagic._fit.variables import SavedVariables
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._heap.objects import all_instances, collector_paused, keep_for_good
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.fitting import Saved, do_all
from gpumagic._moving.transfer import counting
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._process.threads import shared_with_threads
from gpumagic._records.messages import Message
from gpumagic._wording import fit_notes


class SavedState:
    """The variables, the objects that hold a training's state, the arrays' values and the random states."""

    def __init__(
        self, runtime: Runtime, namespace: Namespace, variables: MutableMapping[str, Any], cell: str, progress: Progress
    ) -> None:
        """Makes the copy, and changes nothing. Raises `Refused` without the host RAM for it."""
        self._runtime = runtime
        libraries = runtime.libraries()
        limit = runtime.settings.walk_limit
        with collector_paused():
            models = all_instances([cls for library in libraries for cls in library.fitting.stateful_types])
            shared = shared_with_threads(libraries, limit)
            names = SavedVariables(namespace, variables, cell, shared.names)
            arrays = [cls for library in libraries for cls in (*library.array_types, *library.fitting.random_types)]
            self._objects = SavedObjects(names, models, arrays, shared.ids, limit)
            allow_interrupt()
            reached = self._objects.reached
            self._memories = [
                SavedGpuMemory(runtime, library, ordinal)
                for library in libraries
                if not library.fitting.copies_own_arrays
                for ordinal in runtime.driver.contexts()
            ]
            own = [library.fitting.save(reached) for library in libraries]
            # The objects first, which frees what a trial has made, and so makes room for the rest.
            self._parts: list[Saved] = [self._objects, SavedHostValues(reached), *self._memories, *own]
        size = sum(part.size_bytes for part in self._parts)
        lack = lack_of_host_ram(size)
        if lack:
            raise Refused(fit_notes.no_room_for_a_copy(lack))
        count = counting(progress, "Saving the arrays, to put them back afterwards", size)
        for part in self._parts:
            part.take(count)

    def replaced_values(self) -> dict[str, object]:
        """Gives the old value of each variable that has another now."""
        return self._objects.variables.replaced()

    def made_names(self) -> list[str]:
        return self._objects.variables.made()

    def put_back(self, *, has_gpu: bool = True) -> None:
        """Puts back all that it can, even where one part raises."""
        do_all(partial(part.put_back, has_gpu=has_gpu) for part in self._parts)

    def rescue(self) -> bool:
        """Makes the arrays readable from the copy, after CUDA has failed for good. Says whether all went well."""
        keep_for_good(self)
        copies = Copies({address: contents for part in self._parts for address, contents in part.copies()})
        with warn_on_fault("bring the values back from their copy"):
            for rescuer in filter(None, (library.rescuer() for library in self._runtime.libraries())):
                rescuer.rescue(copies.read)
            self.put_back(has_gpu=False)
            return True
        return False

    def gaps(self) -> Iterator[Message]:
        """Says what is known not to be put back."""
        objects = self._objects
        yield fit_notes.not_put_back(list(filter(None, objects.unsaved)))
        shared = list(filter(None, objects.used_by_threads))
        if shared:
            yield fit_notes.used_by_threads(shared)
        if objects.too_large:
            yield fit_notes.too_large_to_save([name or "a model" for name in objects.too_large])
        unsaved_count = sum(memory.unsaved_count for memory in self._memories)
        if unsaved_count:
            yield fit_notes.borrowed_memory(unsaved_count)
