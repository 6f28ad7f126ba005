"""Finds the moment at which a program's work has ended, however it leaves."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

from gpumagic._cli.c_exit import ExitFromC
from gpumagic._core.patching import around_calls
from gpumagic._process.threads import is_called_by_user

# Is told whether the program has succeeded, and why not all of its work could be measured. Gives an exit status.
Finish = Callable[[bool, str], int]
_BY_SIGNAL = 128  # a shell adds the signal's number to this
_JAX_SHUTDOWN = "jax._src.api"  # the module of the handler that drops JAX's counters, which has to wait for ours


def is_success(code: object) -> bool:
    """Says whether exiting with this code gives the status 0. Only its lowest byte reaches the shell."""
    return code is None or (isinstance(code, int) and code % 256 == 0)


class Ending:
    """Calls `finish` once: after the program's threads and exit handlers, or just before it leaves without them."""

    def __init__(self, finish: Finish, give_up: Callable[[], int], *, has_budget: bool) -> None:
        """With a budget, `give_up` gives the exit status of a program that has ended too abruptly for `finish`."""
        self._finish = finish
        self._exit_from_c = ExitFromC(give_up)
        self._has_budget = has_budget
        self._pid = os.getpid()
        self._exit = os._exit
        self._is_registered = self._has_succeeded = False
        self._status: int | None = None
        self._last_handlers: list[Callable[[], object]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as patches:
            if self._has_budget:
                patches.enter_context(self._exit_from_c.watching())
            patches.enter_context(around_calls(atexit, "register", self._around_handler))
            patches.enter_context(around_calls(os, "_exit", self._before_exit))
            for name in ("execv", "execve"):
                patches.enter_context(around_calls(os, name, self._before_exec))
            yield

    def wait(self, has_succeeded: bool) -> int:
        """Does what Python does after the main code, and gives the status that `finish` has chosen."""
        self._has_succeeded = has_succeeded
        self._exit_from_c.expect_exit_handlers()
        vars(threading)["_shutdown"]()
        self._register()
        atexit._run_exitfuncs()
        while self._last_handlers:
            handler = self._last_handlers.pop()
            handler()
        return self._status or 0

    def _finish_once(self, has_succeeded: bool, unmeasured: str = "") -> int:
        # A forked child comes this way too.
        if self._status is None and os.getpid() == self._pid:
            self._status = 0
            self._status = self._finish(has_succeeded, unmeasured)
        return self._status or 0

    def _register(self) -> None:
        if not self._is_registered:
            self._is_registered = True
            atexit.register(lambda: self._finish_once(self._has_succeeded))

    @contextmanager
    def _around_handler(self, handler: Any = None, *_: object, **__: object) -> Iterator[None]:
        """Registers our exit handler just before the user's first one.

        Handlers run last first. So ours follows the user's, but not those by which the libraries shut down.
        """
        is_users = is_called_by_user()
        if is_users:
            self._register()
        yield
        if not is_users and getattr(handler, "__module__", None) == _JAX_SHUTDOWN:
            atexit.unregister(handler)
            self._last_handlers.append(handler)

    def _before_exit(self, status: int) -> NoReturn:
        try:
            status = self._finish_once(is_success(status)) or status
        finally:
            self._exit(status)

    def _before_exec(self, path: Any, arguments: Any, environment: Any = None) -> AbstractContextManager[None]:
        # `os.execvp` tries each folder of the path.
        if os.getpid() == self._pid and os.access(path, os.X_OK):
            status = self._finish_once(True, "the program replaced itself with another, which is not measured")
            if self._has_budget:
                # As a child, since the status would otherwise be lost.
                own_status = os.spawnve(os.P_WAIT, path, arguments, os.environ if environment is None else environment)
                if own_status < 0:
                    status = _BY_SIGNAL - own_status
                elif own_status > 0:
                    status = own_status
                self._exit(status)
        return nullcontext()
