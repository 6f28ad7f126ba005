"""Sees each tensor of an optimiser's state as a step makes it, before the next one takes more room."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


class _ListeningState(dict[str, Any]):
    """One weight's state during the step that makes it."""

    made: Callable[[Any], None]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.made(value)

    def __reduce__(self) -> Any:
        # A step that fails leaves it in place, and a checkpoint must load without gpumagic.
        return OrderedDict(self).__reduce__()


class NewStateHooks:
    """The hooks on an optimiser. They stay, since a weight may get its state late, and do not keep it alive."""

    def __init__(self, torch: Any, optimiser: Any, made: Callable[[Any], None]) -> None:
        self._is_compiling = torch.compiler.is_compiling
        self._made = made
        self._is_listening = False
        self._handles = [
            optimiser.register_step_pre_hook(self._before_step),
            optimiser.register_step_post_hook(self._after_step),
            optimiser.register_load_state_dict_post_hook(self._after_loading),
        ]

    def _note(self, value: Any) -> None:
        if self._handles:
            self._made(value)

    def _before_step(self, optimiser: Any, *_: object) -> None:
        if self._is_compiling():
            return
        for group in optimiser.param_groups:
            for weight in group["params"]:
                if weight.requires_grad and not optimiser.state.get(weight):
                    state = _ListeningState()
                    state.made = self._note
                    optimiser.state[weight] = state
                    self._is_listening = True

    def _after_step(self, optimiser: Any, *_: object) -> None:
        if self._is_compiling() or not self._is_listening:
            return
        self._is_listening = False
        for weight, state in list(optimiser.state.items()):
            if type(state) is not _ListeningState:
                continue
            del optimiser.state[weight]
            if state:
                optimiser.state[weight] = dict(state)
            # `update` and `setdefault` go round `__setitem__`.
            for value in state.values():
                self._note(value)

    def _after_loading(self, optimiser: Any) -> None:
        for state in optimiser.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                self._note(value)

    def cancel(self) -> None:
        while self._handles:
            self._handles.pop().remove()
