"""Runs something at the points of gpumagic's code where Python could handle a signal or switch threads."""

import inspect
import sys
from contextlib import contextmanager
from pathlib import Path

import gpumagic

_OURS, _SIMULATOR = (str(Path(gpumagic.__file__).parent / name) for name in ("", "_simulator"))


@contextmanager
def at_each_step(action):
    """Calls `action` at each step, which is the start of a function or the end of a call.

    `action` is told where, and may return True to stop.
    """

    def profile(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(_OURS) and not code.co_filename.startswith(_SIMULATOR)
        # Python looks for signals on entering a function and after a call of compiled code.
        # A generator is also "called" when it is dropped, which is no such point.
        is_step = event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR)
        if is_ours and is_step and action((code.co_filename, code.co_qualname, frame.f_lasti)):
            sys.setprofile(None)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
