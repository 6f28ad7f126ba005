"""The Reclaim button of the panel and of the widget, which asks before it drops an output or the traceback."""

import os
import sys
from typing import Any, TypedDict

from gpumagic._freeing.plan import Request
from gpumagic._ipython.namespace import ShellNamespace
from gpumagic._ipython.session import session_of
from gpumagic._records.reset import ResetReport
from gpumagic._reset.run import run_reset
from gpumagic._setup.runtime import this_runtime


class Losses(TypedDict):
    """What a reset drops, as the user is asked to accept it."""

    outputs: list[str]
    traceback: bool
    moment: str  # "the last traceback" and "_" mean something else once another cell has run


def losses_of(shell: Any, report: ResetReport) -> Losses:
    moment = f"{os.getpid()}:{shell.execution_count}:{id(getattr(sys, 'last_value', None))}"
    return Losses(outputs=list(report.dropped_outputs), traceback=report.dropped_traceback, moment=moment)


def preview(shell: Any) -> ResetReport:
    return run_reset(this_runtime(), ShellNamespace(shell), Request(dry_run=True))


def reclaim(shell: Any, accepted: Losses | None) -> ResetReport:
    """Resets. Where that would drop anything but the accepted losses, it touches nothing and gives a new preview."""
    plan = preview(shell)
    losses = losses_of(shell, plan)
    if (losses["outputs"] or losses["traceback"]) and losses != accepted:
        return plan
    request = Request(keep_outputs=not losses["outputs"], keep_traceback=not losses["traceback"])
    report = run_reset(this_runtime(), ShellNamespace(shell), request)
    session = session_of(shell)
    if session:
        session.announce_reclaim()
    return report
