"""`gpumagic run`: runs a script or a module as `python` would, and reports on stderr."""

import builtins
import json
import os
import runpy
import sys
from argparse import Namespace
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from pkgutil import get_importer
from types import ModuleType
from typing import Any

from gpumagic._cli.ending import Ending, is_success
from gpumagic._cli.main_function import MainFunction
from gpumagic._core.errors import BadArgument, warn_on_fault
from gpumagic._core.units import checked_reserve, means_off, parse_size
from gpumagic._heap.roots import Root, Roots, ScriptNamespace, variables_of
from gpumagic._ipython.spill_line import SpillLine
from gpumagic._moving.parking.exiting import finalisers_on_gpu
from gpumagic._moving.spilling.block import watching
from gpumagic._moving.spilling.switch import turn_on
from gpumagic._oom.diagnose import diagnose, find_failed_allocation
from gpumagic._process.sites import Source
from gpumagic._profile.budgets import NOT_MEASURED, check_budget, unchecked_text
from gpumagic._profile.life_cycle import LifeCycle
from gpumagic._profile.profiler import Options, Profiler
from gpumagic._records.explanations import OutOfMemory
from gpumagic._records.kinds import Kind
from gpumagic._records.report import Report
from gpumagic._records.spill import SpillReport
from gpumagic._render import html, text
from gpumagic._render.out_of_memory import note_sections
from gpumagic._render.view import Section, outside_ipython, view
from gpumagic._setup.runtime import this_runtime

# Exit statuses
_OVER_BUDGET = 1
_NOT_CHECKED = 3

_STDERR = 2


class _ProgramNamespace(ScriptNamespace):
    """A program's globals, the locals of its main function, and the error that ended it."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(names)
        self.main_function = MainFunction(names)
        self.error: BaseException | None = None

    def roots(self) -> Roots:
        roots = super().roots()
        if self.error:
            # Its traceback has the main function's frame too.
            return replace(roots, entries=[*roots.entries, Root("traceback", (self.error,), Kind.TRACEBACK)])
        return replace(roots, entries=[*roots.entries, *variables_of(self.main_function.variables())])


def _execute(main: ModuleType, target: str, is_module: bool) -> None:
    # This is the function that `python -m` calls. The public ones throw the program's globals away.
    run_as_main = vars(runpy)["_run_module_as_main"]
    path = str(Path(target).absolute())
    if is_module:
        sys.path[0] = str(Path.cwd())
        run_as_main(target)
    elif get_importer(path):  # a folder or a zip file
        sys.path[0] = path
        run_as_main("__main__", alter_argv=False)
    else:
        sys.path[0] = str(Path(path).resolve().parent)
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _show_error(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename == __file__:
        traceback = traceback.tb_next
    details = type(error), error.with_traceback(traceback), traceback
    vars(sys).update(zip(("last_type", "last_value", "last_traceback"), details, strict=True), last_exc=error)
    try:
        sys.excepthook(*details)
    except Exception as fault:
        # It has the program's error as its context, so both are shown.
        sys.__excepthook__(type(fault), fault, fault.__traceback__)


def _write_to_stderr(message: str) -> None:
    """Writes in one piece, since the ranks share a terminal. The program may have closed `sys.stderr`."""
    with suppress(OSError), open(_STDERR, "w", errors="backslashreplace", closefd=False) as stream:
        stream.write(message + "\n")


def _output_path(name: str | None, target: str) -> Path | None:
    """Gives the path to write a report to. It is checked now, and not after hours of training."""
    if name is None:
        return None
    if name == "-":
        raise BadArgument("the report needs a file, since standard output is the program's")
    path = Path(name).absolute()
    rank = _rank()
    if rank:
        path = path.with_suffix(f".rank{rank}{path.suffix}")
    if path.resolve() == Path(target).resolve():
        raise BadArgument(f"{name} is the script itself; choose another file for the report")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadArgument(f"the report cannot be written to {name}")
    return path


def _rank() -> str:
    rank = os.environ.get("RANK", "")
    return rank if rank.isdigit() and "WORLD_SIZE" in os.environ else ""


class Program:
    """One run of a program. Making it checks the flags."""

    def __init__(self, flags: Namespace) -> None:
        self._command = flags.program[1:] if flags.program[:1] == ["--"] else flags.program
        self._is_module = flags.module
        budget = None if flags.budget is None else parse_size(flags.budget)
        if not self._command:
            raise BadArgument("say what to run, as in `gpumagic run train.py` or `gpumagic run -m package.train`")
        if not (self._is_module or Path(self._command[0]).exists()):
            raise BadArgument(f"there is no file {self._command[0]}")
        self._html = _output_path(flags.html, self._command[0])
        self._json = _output_path(flags.json, self._command[0])
        self._runtime = this_runtime()
        self._main = ModuleType("__main__")
        self._namespace = _ProgramNamespace(vars(self._main))
        self._options = Options(
            self._runtime.settings.top_or_default(flags.top), budget=budget, peak=flags.peak, ends_process=True
        )
        self._report: Report | None = None
        self._unmeasured = ""
        self._spilling = ExitStack()
        self._spill_line = SpillLine(None)
        self._spilled: SpillReport | None = None
        if flags.spill is not None and not means_off(flags.spill):
            self._spill_line.show_obstacles(turn_on(self._runtime, checked_reserve(flags.spill)))

    def _keep_spilled(self, report: SpillReport) -> None:
        self._spilled = report

    def run(self) -> int:
        """Runs the program, and gives the exit status. The program's own exit, or its error, is raised again."""
        vars(self._main).update(__builtins__=builtins, __annotations__={})
        # Python would clear the globals of the module that this one replaces.
        self._launcher = sys.modules["__main__"]
        sys.modules["__main__"] = self._main
        sys.argv = list(self._command)
        source = Source("", "<module>", ())
        life_cycle = LifeCycle(lambda: Profiler(self._runtime, self._namespace, self._options, source), self._deliver)
        ending = Ending(partial(self._finish, life_cycle), self._give_up, has_budget=self._options.budget is not None)
        with ending.watching():
            life_cycle.start()
            self._spilling.enter_context(watching(self._runtime, self._spill_line.show, self._keep_spilled))
            with self._namespace.main_function.catching() if self._options.peak else nullcontext():
                error = self._run_main_code()
            with warn_on_fault("keep the arrays of the main function"):
                self._namespace.main_function.keep_only_arrays(self._runtime)
            has_succeeded = error is None or (isinstance(error, SystemExit) and is_success(error.code))
            status = ending.wait(has_succeeded)
        if error and not status:
            raise error
        return status

    def _run_main_code(self) -> BaseException | None:
        try:
            try:
                _execute(self._main, self._command[0], self._is_module)
            except SystemExit:
                raise
            except BaseException as error:
                self._namespace.error = error
                # The program's own hook may exit.
                _show_error(error)
                sys.excepthook = lambda *_: None
        except SystemExit as request:
            if request.code is None or isinstance(request.code, int):
                return request
            print(request.code, file=sys.stderr)
            return SystemExit(1)
        return self._namespace.error

    def _why_unfinished(self) -> str:
        with warn_on_fault("look for finalisers"):
            for finaliser in finalisers_on_gpu(self._runtime.libraries(), self._runtime.settings.walk_limit):
                return f"{finaliser} runs after the measurement, and may use the GPU"
            return ""
        return NOT_MEASURED

    def _finish(self, life_cycle: LifeCycle[Report], has_succeeded: bool, unmeasured: str) -> int:
        self._spilling.close()
        if self._options.budget is not None:
            self._unmeasured = unmeasured or self._why_unfinished()
        excess = life_cycle.finish(has_succeeded)
        self._namespace.main_function.release()
        unchecked = unchecked_text(self._options.budget, self._report.budget if self._report else None)
        if not (has_succeeded and (excess or unchecked)):
            return 0
        _write_to_stderr(f"gpumagic: {excess or unchecked}")
        return _OVER_BUDGET if excess else _NOT_CHECKED

    def _give_up(self) -> int:
        assert self._options.budget is not None
        check = check_budget(self._options.budget, (), "compiled code ended the program")
        _write_to_stderr(f"gpumagic: {unchecked_text(self._options.budget, check)}")
        return _NOT_CHECKED

    def _note(self) -> OutOfMemory | None:
        with warn_on_fault("explain the error"):
            error = self._namespace.error
            if not error:
                return None
            failed = find_failed_allocation(self._runtime, error)
            if failed:
                return diagnose(self._runtime, self._namespace, error, failed)
        return None

    def _deliver(self, report: Report) -> None:
        if report.budget and self._unmeasured:
            check = check_budget(report.budget.budget_bytes, report.gpus, self._unmeasured, report.children_peak_bytes)
            report = replace(report, budget=check)
        note = self._note()
        self._report = report
        rank = _rank()
        title = [Section(f"Rank {rank} of {os.environ['WORLD_SIZE']}", [f"PID {os.getpid()}"])] if rank else []
        sections = [*title, *outside_ipython(note_sections(note, report) if note else view(report))]
        _write_to_stderr(text.write(sections))
        if self._html:
            page = '<!DOCTYPE html><meta charset="utf-8"><title>gpumagic</title><body style="font-family:sans-serif">'
            self._html.write_text(page + html.write(sections), "utf-8")
        if self._json:
            fields: dict[str, Any] = report.to_dict()
            fields["out_of_memory"] = note.to_dict() if note else None
            fields["spilled"] = self._spilled.to_dict() if self._spilled else None
            fields["rank"] = int(rank) if rank else None
            self._json.write_text(json.dumps(fields, indent=2), "utf-8")
