"""Changes another package's attribute for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

Listener = Callable[..., AbstractContextManager[object]]
_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    old = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if old is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = old


def _with_listeners(function: Callable[..., Any]) -> Callable[..., Any]:
    listeners: list[Listener] = []

    @wraps(function)
    def call(*arguments: object, **keywords: object) -> Any:
        with ExitStack() as stack:
            for listener in list(listeners):
                stack.enter_context(listener(*arguments, **keywords))
            return function(*arguments, **keywords)

    vars(call)["gpumagic_listeners"] = listeners
    return call


@contextmanager
def around_calls(owner: object, name: str, listener: Listener) -> Iterator[None]:
    """Runs each call of a module's function inside `listener(*arguments)`, for the length of a block.

    Blocks can end in any order.
    """
    wrapper = getattr(owner, name)
    if not hasattr(wrapper, "gpumagic_listeners"):
        wrapper = _with_listeners(wrapper)
        setattr(owner, name, wrapper)
    listeners = vars(wrapper)["gpumagic_listeners"]
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        if not listeners and getattr(owner, name) is wrapper:
            setattr(owner, name, vars(wrapper)["__wrapped__"])
