"""Sees each tensor of an optimiser's state as its first step makes it, before the next one takes more room."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


class _ListeningState(dict[str, Any]):
    """One weight's state during that step."""

    made: Callable[[Any], None]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.made(value)

    def __reduce__(self) -> Any:
        # A step that fails leaves it in place, and a checkpoint must load without gpumagic.
        return OrderedDict(self).__reduce__()


class NewStateHooks:
    """The hooks around an optimiser's next complete step. They do not keep the optimiser alive."""

    def __init__(self, optimiser: Any, made: Callable[[Any], None]) -> None:
        self._made: Callable[[Any], None] | None = made
        self._before = optimiser.register_step_pre_hook(self._listen)
        self._after = optimiser.register_step_post_hook(self._finish)

    def _note(self, value: Any) -> None:
        if self._made:
            self._made(value)

    def _listen(self, optimiser: Any, *_: object) -> None:
        for group in optimiser.param_groups:
            for weight in group["params"]:
                if not optimiser.state.get(weight):
                    state = _ListeningState()
                    state.made = self._note
                    optimiser.state[weight] = state

    def _finish(self, optimiser: Any, *_: object) -> None:
        if self._made is None:
            return
        for weight, state in list(optimiser.state.items()):
            if type(state) is not _ListeningState:
                continue
            del optimiser.state[weight]
            if state:
                optimiser.state[weight] = dict(state)
            # `update` and `setdefault` go round `__setitem__`.
            for value in state.values():
                self._note(value)
        # PyTorch is going through the hooks that follow a step, so this one has to stay.
        self._made = None
        self._before.remove()

    def cancel(self) -> None:
        self._made = None
        self._before.remove()
        self._after.remove()
