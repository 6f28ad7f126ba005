"""Decides what a parked kernel does with a widget's message. It resumes, or makes the callbacks wait until it has."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from gpumagic._core.errors import GpuMagicError, Refused
from gpumagic._core.patching import replaced
from gpumagic._ipython.internals import comm_callback, comm_messages_through
from gpumagic._libraries.protocol import Libraries
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import library_reached_by

# A page sends these as it loads. They run no callback.
_REQUESTS_FOR_STATE = ("request_state", "request_states")
_SECONDS_BETWEEN_TRIES = 5


def _replay(change: Any) -> None:
    """Runs the observers of an earlier change. They see the value of that time, on which a `link` insists."""
    values = change.owner._trait_values
    latest = values[change.name]
    values[change.name] = change.new
    try:
        change.owner._notify_observers(change)
    finally:
        if values[change.name] is change.new:
            values[change.name] = latest


class WidgetMessages:
    """The handler of widgets' messages in a kernel that can park. Make it while the kernel is not parked."""

    def __init__(self, shell: Any, runtime: Runtime, libraries: Libraries, resume: Callable[[], object]) -> None:
        self._shell = shell
        self._runtime = runtime
        self._libraries = libraries
        self._resume = resume
        self._waiting: list[Callable[[], object]] = []
        self.around_message: Callable[[], AbstractContextManager[object]] = nullcontext
        self.unasked_parking: object = None  # a suspension that the user did not ask for, which any widget ends

    def installed(self) -> AbstractContextManager[None]:
        return comm_messages_through(self._shell.kernel, self._handle)

    def _handle(self, handler: Any, stream: Any, identity: Any, message: Any) -> Any:
        deliver = partial(handler, stream, identity, message)
        data = message["content"].get("data")
        method = data.get("method") if isinstance(data, dict) else None
        if method in _REQUESTS_FOR_STATE:
            return deliver()
        with self.around_message():
            suspension = self._runtime.suspension
            if suspension is None or suspension.is_data_lost:
                self.run_waiting()
                return deliver()
            callback = comm_callback(self._shell.kernel, message["content"]["comm_id"])
            needs_gpu = library_reached_by(self._libraries(), self._runtime.settings.walk_limit, callback)
            refusal = ""
            if needs_gpu or suspension is self.unasked_parking:
                refusal = self._try_resuming()
            if not (refusal and needs_gpu):
                return deliver()
            changed_widget = getattr(callback, "__self__", None) if method == "update" else None
            self._postpone(deliver, changed_widget, refusal)
            return None

    def _try_resuming(self) -> str:
        """Tries to resume. Gives the reason why the kernel stays parked for now, or nothing."""
        if self._waiting:
            return "A later try will resume it."
        try:
            self._resume()
        except Refused as refusal:
            return str(refusal)
        except GpuMagicError as error:
            print(str(error).replace("`", ""), file=sys.stderr)
        return ""

    def _postpone(self, deliver: Callable[[], object], changed_widget: Any, refusal: str) -> None:
        was_empty = not self._waiting

        def note(change: Any) -> None:
            self._waiting.append(partial(_replay, change))

        if not hasattr(changed_widget, "_notify_observers"):
            self._waiting.append(deliver)
        else:
            # The value changes now, so that Python has what the page shows.
            with replaced(changed_widget, "_notify_observers", note):
                deliver()
        if was_empty and self._waiting:
            print(f"{refusal}\nThe widget's callback runs once there is room.".replace("`", ""), file=sys.stderr)
            loop = self._shell.kernel.io_loop
            loop.add_callback(loop.call_later, _SECONDS_BETWEEN_TRIES, self._retry)

    def _retry(self) -> None:
        if not self._waiting:
            return
        with self.around_message():
            try:
                self._resume()
            except Refused:
                self._shell.kernel.io_loop.call_later(_SECONDS_BETWEEN_TRIES, self._retry)
                return
            except GpuMagicError as error:
                print(str(error).replace("`", ""), file=sys.stderr)
            self.run_waiting()

    def run_waiting(self) -> None:
        """Runs the postponed callbacks in their order. Call it once the kernel has resumed."""
        while self._waiting:
            try:
                self._waiting.pop(0)()
            except Exception:
                self._shell.showtraceback()
