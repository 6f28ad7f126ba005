"""The magics, which parse their flags and choose what to call. Each imports what it calls, to keep %load_ext quick."""

import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets import Bool, Float, Int, observe
from traitlets.config import Config

from gpumagic._ipython import parsers
from gpumagic._ipython.duration import Duration
from gpumagic._ipython.header import is_header_call
from gpumagic._ipython.output import deliver, hint_at_cluster, plain_errors, say, show, view
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.session import Session
from gpumagic._process.runtime import Settings
from gpumagic._setup.runtime import this_runtime

if TYPE_CHECKING:
    from gpumagic._records.base import Result
    from gpumagic._records.idle import IdleSettings

_FLAGS = r"(?:\s+(?:-q|-o\s+\S+|--top[\s=]+\S+))*"
_WHY = re.compile(rf"((?:\S+\s+)*?why{_FLAGS})\s+(\S.*?)({_FLAGS})\s*", re.IGNORECASE)
_CLUSTER_FLAG = re.compile(r"\s--(dask|client)\b", re.IGNORECASE)
_IDLE_SETTINGS = ("idle_reclaim", "idle_park", "idle_offload", "idle_above_percent")

Function = TypeVar("Function", bound=Callable[..., Any])


def _documented_by(parser: parsers.Parser) -> Callable[[Function], Function]:
    def document(function: Function) -> Function:
        function.__doc__ = parser.format_help()
        return function

    return document


@magics_class
class GpuMagics(Magics):
    """%%gpumem, %gpumem, %gpureset, %gpuoffload, %gpupark and %gpuresume."""

    top = Int(Settings.top, min=0, help="How many holders a report lists.").tag(config=True)
    walk_limit = Int(Settings.walk_limit, min=1, help="How many objects a search for holders may look at.").tag(
        config=True
    )
    sample_interval = Float(
        Settings.sample_interval, min=0.001, max=3600, help="Seconds between samples for a peak."
    ).tag(config=True)
    history_length = Int(Settings.history_length, min=0, help="How many cells the history keeps.").tag(config=True)
    explain_oom = Bool(Settings.explain_oom, help="Whether a note follows an out-of-memory error.").tag(config=True)
    idle_reclaim = Duration(help="Empty the caches once the kernel has been idle this long, as in '10m'.").tag(
        config=True
    )
    idle_park = Duration(help="Park once the kernel has been idle this long, as in '1h'.").tag(config=True)
    idle_offload = Bool(False, help="Whether an idle kernel offloads its arrays before it parks.").tag(config=True)
    idle_above_percent = Int(0, min=0, max=99, help="An idle kernel acts only while its GPU is fuller.").tag(
        config=True
    )

    def __init__(self, shell: Any, session: Session) -> None:
        self.session = session
        super().__init__(shell)
        # Only now, since a bad setting must leave no timer behind.
        self.observe(self._set_idle_timer, _IDLE_SETTINGS)
        self._set_idle_timer()

    def _idle_settings(self) -> "IdleSettings":
        from gpumagic._records.idle import IdleSettings

        return IdleSettings(self.idle_reclaim, self.idle_park, self.idle_offload, self.idle_above_percent)

    def _set_idle_timer(self, change: Any = None) -> None:
        if self.session.idle_timer or (self.session.can_idle and (self.idle_reclaim or self.idle_park)):
            from gpumagic._ipython.idle.timer import set_timer

            set_timer(self.session, self._idle_settings())

    @observe(*Settings.__dataclass_fields__)
    def _pass_on(self, change: Any) -> None:
        setattr(self.session.runtime.settings, change["name"], change["new"])

    @cell_magic("gpumem")  # type: ignore[arg-type]
    @_documented_by(parsers.CELL)
    def measure_cell(self, line: str, body: str) -> object:
        from gpumagic._ipython.measured_cell import measure_code, measure_running_cell

        flags = parsers.CELL.parse(line)
        if not is_header_call(body):
            return measure_code(self.session, flags, body)
        # Called by a rewritten header: the body follows as plain code.
        cell = self.session.running_cell()
        if cell and cell.measured not in (None, line):
            parsers.CELL.error("a cell takes one %%gpumem, with all of its flags")
        # Under %%timeit the same header runs many times.
        if cell and cell.measured is None:
            return measure_running_cell(self.session, cell, line, flags, body)
        return None

    @no_var_expand
    @line_magic
    @_documented_by(parsers.LINE)
    def gpumem(self, line: str) -> None:
        from gpumagic._snapshot.take import snapshot_of, take_raw_snapshot

        session = self.session
        # What follows "why" is Python, and must reach eval as it was typed.
        question = _WHY.fullmatch(line)
        text = question[1] + question[3] if question else line
        flags = parsers.LINE.parse(session.shell.var_expand(text, depth=2))
        top = session.runtime.settings.top_or_default(flags.top)
        result: Result
        is_empty = False
        if question and _CLUSTER_FLAG.search(question[2]):
            parsers.LINE.error("'why' works on this kernel only, so it takes no --dask or --client")
        if parsers.wants_cluster(flags):
            from gpumagic._ipython.cluster import show_snapshot

            show_snapshot(session, flags)
            return
        if flags.action in ("on", "off"):
            self._switch_tracking(flags)
            return
        if flags.action in TOOLS:
            TOOLS[flags.action](flags)
            return
        suspension = session.runtime.suspension
        needs_only_rows = not flags.store and (question or not flags.action)
        if suspension and suspension.ledgers and not suspension.is_data_lost and needs_only_rows:
            from gpumagic._ipython.parked_answers import answer

            subject = question[2] if question else None
            with plain_errors():
                show([] if flags.quiet else answer(suspension, subject, top))
            return
        if flags.action == "why":
            from gpumagic._ipython.why import explain

            if not question:
                parsers.LINE.error("say what to explain, as in '%gpumem why model'")
            with plain_errors():
                result = explain(session.shell, session.runtime, session.namespace, question[2], session.last_rows)
            is_empty = not result.size_bytes
            result = replace(result, top=top)
        elif flags.action == "history":
            result = session.runtime.log.read()
            if flags.top is not None:
                result = replace(result, top=top)
        else:
            raw_snapshot = take_raw_snapshot(session.runtime, session.namespace)
            session.remember(raw_snapshot)
            result = snapshot_of(session.runtime, raw_snapshot, top)
            is_empty = not raw_snapshot.ledgers
        deliver(session.shell, flags, result)
        if is_empty and not flags.quiet:
            hint_at_cluster()

    def _switch_tracking(self, flags: Any) -> None:
        from gpumagic._render.ledger import no_gpu_section
        from gpumagic._snapshot.counters import read_counters

        if flags.store or flags.top is not None:
            parsers.LINE.error(f"'{flags.action}' has no result for -o or --top")
        self.session.prints_lines = flags.action == "on"
        if self.session.prints_lines and not flags.quiet:
            runtime = self.session.runtime
            reason = "" if runtime.suspension else read_counters(runtime).no_gpu_reason
            if reason:
                show([no_gpu_section(reason)])
            else:
                say("Each cell that changes GPU memory now gets one line; `%gpumem off` ends that.")

    @line_magic
    @_documented_by(parsers.RESET)
    def gpureset(self, line: str) -> None:
        from gpumagic._freeing.plan import Request
        from gpumagic._reset.run import run_reset, select_gpus

        session = self.session
        flags = parsers.RESET.parse(line)
        words = " ".join(flags.names).replace(",", " ").split()
        names = tuple(dict.fromkeys(words))
        request = Request(names, flags.dry_run, flags.keep_traceback, flags.keep_outputs, flags.stack)
        request = replace(request, compact=flags.compact, context=flags.context, force=flags.force)
        if parsers.wants_cluster(flags):
            from gpumagic._ipython.cluster import show_reset

            show_reset(session, flags, request)
            return
        with plain_errors(if_interrupted="no array is lost"), progress_in(session.shell) as progress:
            uuids = None if flags.device is None else select_gpus(session.runtime, flags.device)
            report = run_reset(session.runtime, session.namespace, replace(request, uuids=uuids), progress)
        cell = session.cells.current
        if cell:
            cell.reported = not flags.dry_run
        show(view(report))
        if not report.gpus:
            hint_at_cluster()

    @no_var_expand
    @line_magic
    @_documented_by(parsers.OFFLOAD)
    def gpuoffload(self, line: str) -> None:
        from gpumagic._ipython.offload import offload

        offload(self.session, line)

    @line_magic
    @_documented_by(parsers.PARK)
    def gpupark(self, line: str) -> None:
        from gpumagic._moving.parking.park import check_parking

        session = self.session
        flags = parsers.PARK.parse(line)
        if flags.idle is not None:
            self._park_when_idle(flags)
            return
        with plain_errors():
            if not session.runtime.suspension:
                check_parking(session.runtime, session.namespace, offload=flags.offload)
            session.auto_resume.park_after_cell(offload=flags.offload, force=flags.force)

    def _park_when_idle(self, flags: Namespace) -> None:
        from gpumagic._render.idle import plan

        if flags.force:
            parsers.PARK.error("--force does not go with --idle, since an idle kernel never risks a value")
        if not self.session.can_idle:
            parsers.PARK.error("--idle needs a Jupyter kernel, since nothing can run while this shell waits for input")
        # As %config does. Otherwise that, or %reload_ext, would bring the profile's values back.
        change = Config(GpuMagics={"idle_park": flags.idle, "idle_offload": flags.offload})
        self.session.shell.config.merge(change)
        self.update_config(change)
        say(plan(self._idle_settings()))

    @cell_magic("gpupark")  # type: ignore[arg-type]
    @_documented_by(parsers.PARK)
    def run_cell_parked(self, line: str, body: str) -> None:
        session = self.session
        flags = parsers.PARK.parse(line)
        if flags.idle is not None:
            parsers.PARK.error("--idle runs no cell, so write it with one percent sign")
        with plain_errors():
            session.auto_resume.park_for_cell(offload=flags.offload, force=flags.force)
        # After a rewritten header, the body follows as plain code.
        if not is_header_call(body):
            session.shell.ex(session.shell.transform_cell(body))

    @line_magic
    @_documented_by(parsers.RESUME)
    def gpuresume(self, line: str) -> None:
        flags = parsers.RESUME.parse(line)
        with plain_errors(if_interrupted="nothing is lost"), progress_in(self.session.shell) as progress:
            report = self.session.auto_resume.resume(progress, wait=flags.wait)
        show(view(report))


def _watch(flags: Namespace) -> None:
    from gpumagic._ipython.widget.monitor import watch

    if flags.store or flags.quiet:
        parsers.LINE.error("'watch' takes only --top; to keep the widget in a variable, use gpumagic.Monitor()")
    with plain_errors():
        watch(flags.top)


def _doctor(flags: Namespace) -> None:
    from gpumagic._doctor import diagnose

    if flags.store or flags.quiet or flags.top is not None:
        parsers.LINE.error("'doctor' takes no flags")
    if this_runtime().suspension:
        parsers.LINE.error("a parked kernel cannot ask the driver, so run '!gpumagic doctor' instead")
    show(view(diagnose()))


TOOLS = {"watch": _watch, "doctor": _doctor}
