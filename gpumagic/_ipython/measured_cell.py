"""One run of a %%gpumem cell, from its header to its report."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpumagic._ipython.progress import ProgressLine
from gpumagic._ipython.repeat import all_but_the_last
from gpumagic._measure.inquiry import Inquiry, Options
from gpumagic._measure.machine import Machine
from gpumagic._measure.repetition import Runs
from gpumagic._measure.roots import Namespace
from gpumagic._measure.sites import Source
from gpumagic._records.report import Report


def source_of_running_cell(shell: Any, raw: str) -> Source:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is not shell.user_global_ns:
        frame = frame.f_back
    # The code starts at the header, whatever blank lines or magics stand above it.
    lines = raw.splitlines()
    header = next((index for index, line in enumerate(lines) if line.lstrip().startswith("%%gpumem")), 0)
    return Source(frame.f_code.co_filename, "<module>", lines[header:], first_line=2)


class MeasuredCell:
    def __init__(
        self, shell: Any, machine: Machine, namespace: Namespace, flags: argparse.Namespace, source: Source
    ) -> None:
        self.flags, self._progress = flags, ProgressLine(shell)
        top = machine.settings.top_or_default(flags.top)
        self._runs = Runs(machine, namespace, flags.repeat) if flags.repeat else None
        self.inquiry = Inquiry(machine, namespace, Options(top, flags.lines, flags.native, flags.budget), source)

    def earlier_runs(self) -> Iterator[tuple[()]] | None:
        return all_but_the_last(self._runs, self.flags.repeat, self._progress) if self._runs else None

    def finish(self, succeeded: bool) -> Report:
        try:
            if self._runs and succeeded:
                self._runs.note_run()
        finally:
            report = self.inquiry.finish()
            self._progress.clear()
        return replace(report, repetition=self._runs.verdict(report)) if self._runs else report
