"""Keeps an interrupt from landing halfway through a change, such as the installing of a hook.

An interrupt that is held is delivered when the block ends, or sooner where long work calls `allow_interrupt`.
"""

import os
import signal
import threading
from _thread import interrupt_main
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
_SECONDS_TO_RETURN = 0.02


class _Holder:
    """Stands in for the handler of SIGINT."""

    def __init__(self) -> None:
        self.handler: Any = None  # the real one, while interrupts are held
        self.is_pending = False
        self.is_firm = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True

    def release(self) -> None:
        handler, self.handler = self.handler, None
        if handler:
            signal.signal(signal.SIGINT, handler)
            self.deliver(handler)

    def deliver(self, handler: Any) -> None:
        if self.is_pending:
            self.is_pending = False
            handler(signal.SIGINT, None)

    def after_fork(self) -> None:
        """Stops holding interrupts in a child. If another thread forked, the block that holds them never ends there."""
        self.is_pending = self.is_firm = False
        self.release()


_holder = _Holder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holder.after_fork)


def gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


class interrupts_held:
    """Holds interrupts until the block ends. Blocks can nest.

    Off the main thread, which gets no interrupts, it does nothing.
    """

    _is_outermost = False

    def __enter__(self) -> None:
        if not _holder.handler and gets_signals() and callable(signal.getsignal(signal.SIGINT)):
            _holder.handler = signal.signal(signal.SIGINT, _holder)
            self._is_outermost = True

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            _holder.release()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds interrupts for a step that moves data.

    Not even `allow_interrupt` lets one through, and an error from the block is raised in place of one.
    """
    if _holder.is_firm or not gets_signals():
        yield
        return
    with interrupts_held():
        _holder.is_firm = True
        try:
            yield
        except Exception:
            _holder.is_pending = False
            raise
        finally:
            _holder.is_firm = False


def holds_interrupts(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    @wraps(function)
    def holding(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        with interrupts_held():
            return function(*arguments, **keywords)

    return holding


def is_interrupt_held() -> bool:
    return _holder.is_pending and not _holder.is_firm and gets_signals()


def allow_interrupt() -> None:
    """Delivers an interrupt that is being held. Call it at a point at which the work can be dropped."""
    if is_interrupt_held():
        _holder.deliver(_holder.handler)


@contextmanager
def repeat_dropped_interrupt(unraisable: Any) -> Iterator[None]:
    """Wraps `sys.unraisablehook`, and repeats an interrupt that Python dropped.

    The interrupt comes a moment later, since it would be dropped again inside that call.
    """
    yield
    if issubclass(unraisable.exc_type, KeyboardInterrupt) and gets_signals():
        threading.Timer(_SECONDS_TO_RETURN, interrupt_main).start()
