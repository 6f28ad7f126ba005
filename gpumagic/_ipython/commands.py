"""What each magic does with its parsed flags: it calls the feature, and shows the result."""

from argparse import Namespace
from dataclasses import replace

from gpumagic._core.errors import BadArgument, Refused, warn_on_fault
from gpumagic._core.units import checked_reserve, means_off
from gpumagic._device.processes import facts_of
from gpumagic._doctor import diagnose
from gpumagic._freeing.plan import Request
from gpumagic._ipython import cluster, measured_cell
from gpumagic._ipython.cells import Cell
from gpumagic._ipython.errors import plain_errors
from gpumagic._ipython.idle_timer import set_timer
from gpumagic._ipython.output import deliver, hint_at_cluster, say, show
from gpumagic._ipython.parsers import LINE, OFFLOAD, wants_cluster
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.session import Session
from gpumagic._ipython.why import explain
from gpumagic._moving.offload import checked_request, run_offload
from gpumagic._moving.parking.park import check_parking
from gpumagic._moving.parking.parked import Parked
from gpumagic._moving.spilling.switch import state_of
from gpumagic._process.runtime import Suspension
from gpumagic._records.idle import IdleSettings
from gpumagic._render.idle import plan
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.moving import holder, waiting
from gpumagic._render.spill import return_notes
from gpumagic._render.view import Section, view
from gpumagic._reset.run import run_reset, select_gpus
from gpumagic._snapshot.children import children_now
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.take import snapshot_of, take_raw_snapshot


class Commands:
    """The magics' actions in one shell."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._shell = session.shell
        self._runtime = session.runtime
        self._namespace = session.namespace

    def measure_code(self, flags: Namespace, body: str) -> object:
        return measured_cell.measure_code(self._session, flags, body)

    def measure_running_cell(self, cell: Cell, line: str, flags: Namespace, body: str) -> object:
        return measured_cell.measure_running_cell(self._session, cell, line, flags, body)

    def gpumem(self, flags: Namespace, subject: str | None) -> None:
        """Carries out `%gpumem`. `subject` is what follows "why"."""
        top = self._runtime.settings.top_or_default(flags.top)
        suspension = self._runtime.suspension
        needs_only_rows = not flags.store and (subject or not flags.action)
        if wants_cluster(flags):
            cluster.show_snapshot(self._session, flags)
        elif flags.action in ("on", "off"):
            self._switch_tracking(flags)
        elif flags.action == "watch":
            _watch(flags)
        elif flags.action == "doctor":
            self._doctor(flags)
        elif suspension and suspension.ledgers and not suspension.is_data_lost and needs_only_rows:
            with plain_errors():
                show([] if flags.quiet else _parked_answer(suspension, subject, top))
        elif flags.action == "why":
            self._why(flags, subject, top)
        elif flags.action == "history":
            self._history(flags)
        else:
            self._snapshot(flags, top)

    def _snapshot(self, flags: Namespace, top: int) -> None:
        raw_snapshot = take_raw_snapshot(self._runtime, self._namespace)
        self._session.remember(raw_snapshot)
        children = children_now(self._runtime, self._namespace)
        deliver(self._shell, flags, snapshot_of(self._runtime, raw_snapshot, top, children))
        if not (raw_snapshot.ledgers or flags.quiet):
            hint_at_cluster()

    def _why(self, flags: Namespace, subject: str | None, top: int) -> None:
        if not subject:
            LINE.error("say what to explain, as in '%gpumem why model'")
        with plain_errors():
            explanation = explain(self._shell, self._runtime, self._namespace, subject, self._session.last_rows)
        deliver(self._shell, flags, replace(explanation, top=top))
        if not (explanation.size_bytes or flags.quiet):
            hint_at_cluster()

    def _history(self, flags: Namespace) -> None:
        history = self._runtime.log.read()
        if flags.top is not None:
            history = replace(history, top=flags.top)
        deliver(self._shell, flags, history)

    def _switch_tracking(self, flags: Namespace) -> None:
        if flags.store or flags.top is not None:
            LINE.error(f"'{flags.action}' has no result for -o or --top")
        self._session.prints_lines = flags.action == "on"
        if self._session.prints_lines and not flags.quiet:
            reason = "" if self._runtime.suspension else read_counters(self._runtime).no_gpu_reason
            if reason:
                show([no_gpu_section(reason)])
            else:
                say("Each cell that changes GPU memory now gets one line; `%gpumem off` ends that.")

    def _doctor(self, flags: Namespace) -> None:
        if flags.store or flags.quiet or flags.top is not None:
            LINE.error("'doctor' takes no flags")
        if self._runtime.suspension:
            LINE.error("a parked kernel cannot ask the driver, so run '!gpumagic doctor' instead")
        show(view(diagnose()))

    def reset(self, flags: Namespace) -> None:
        words = " ".join(flags.names).replace(",", " ").split()
        names = tuple(dict.fromkeys(words))
        request = Request(names, flags.dry_run, flags.keep_traceback, flags.keep_outputs, flags.stack)
        request = replace(request, compact=flags.compact, context=flags.context, force=flags.force)
        if wants_cluster(flags):
            cluster.show_reset(self._session, flags, request)
            return
        with plain_errors(if_interrupted="no array is lost"), progress_in(self._shell) as progress:
            uuids = None if flags.device is None else select_gpus(self._runtime, flags.device)
            report = run_reset(self._runtime, self._namespace, replace(request, uuids=uuids), progress)
        self._show_change(flags, report)
        if not report.gpus:
            hint_at_cluster()

    def offload(self, flags: Namespace, expressions: list[str]) -> None:
        with plain_errors(if_interrupted="every array is whole and usable"), progress_in(self._shell) as progress:
            targets = {expression: self._value_of(expression) for expression in expressions}
            try:
                request = checked_request(targets, flags.all, flags.undo, flags.dry_run)
                report = run_offload(self._runtime, self._namespace, request, progress)
            finally:
                # The traceback of an interrupt keeps this frame.
                targets.clear()
        self._show_change(flags, report)

    def _value_of(self, expression: str) -> object:
        flag = f"--{expression.lower()}"
        if OFFLOAD.has_flag(flag) and expression not in self._shell.user_ns:
            raise BadArgument(f"there is no variable {expression!r}; did you mean {flag}?")
        try:
            return eval(expression, self._shell.user_global_ns, self._shell.user_ns)
        except Exception as error:
            raise BadArgument(f"{expression!r} gives {type(error).__name__}: {error}. Nothing was moved") from None

    def _show_change(self, flags: Namespace, report: object) -> None:
        """Shows the report of a reset or an offload, to which tracking then adds no line."""
        cell = self._session.cells.current
        if cell:
            cell.reported = not flags.dry_run
        show(view(report))

    def spill(self, words: str) -> None:
        """Carries out `%gpuspill`."""
        spilling = self._session.spilling
        with plain_errors(if_interrupted="every array is whole and usable"):
            if not words:
                show(view(state_of(self._runtime)))
            elif means_off(words):
                state, moved = spilling.turn_off()
                notes = list(return_notes(moved, 0))
                show([*view(state), Section(notes=notes)] if notes else view(state))
            else:
                show(view(spilling.turn_on(checked_reserve(words))))

    def configure_spilling(self, setting: str) -> None:
        """Applies the setting `spill`. The magics must load even if its reserve does not fit."""
        with warn_on_fault("apply the setting GpuMagics.spill"):
            try:
                if setting == "off":
                    self._session.spilling.turn_off()
                else:
                    self._session.spilling.turn_on(checked_reserve(setting))
            except Refused as refusal:
                say(f"The setting GpuMagics.spill was not applied. {refusal}")

    def park_after_cell(self, flags: Namespace) -> None:
        with plain_errors():
            if not self._runtime.suspension:
                check_parking(self._runtime, self._namespace, offload=flags.offload)
            self._session.auto_resume.park_after_cell(offload=flags.offload, force=flags.force)

    def park_for_cell(self, flags: Namespace) -> None:
        with plain_errors():
            self._session.auto_resume.park_for_cell(offload=flags.offload, force=flags.force)

    def resume(self, flags: Namespace) -> None:
        with plain_errors(if_interrupted="nothing is lost"), progress_in(self._shell) as progress:
            report = self._session.auto_resume.resume(progress, wait=flags.wait)
        show(view(report))

    def set_idle_timer(self, settings: IdleSettings) -> None:
        has_steps = settings.reclaim_seconds or settings.park_seconds
        if self._session.idle_timer or (self._session.can_idle and has_steps):
            set_timer(self._session, settings)

    def show_idle_plan(self, settings: IdleSettings) -> None:
        say(plan(settings))


def _watch(flags: Namespace) -> None:
    # Importing ipywidgets registers its handlers with the kernel, so only the widget does it.
    from gpumagic._ipython.widget import watch

    if flags.store or flags.quiet:
        LINE.error("'watch' takes only --top; to keep the widget in a variable, use gpumagic.Monitor()")
    with plain_errors():
        watch(flags.top)


def _parked_answer(suspension: Suspension, subject: str | None, top: int) -> list[Section]:
    """Answers from the ledgers of before parking. The subject is never evaluated, since it may use the GPU."""
    if subject is None:
        children = [child for child in suspension.children if facts_of(child.pid)]
        return waiting(suspension.ledgers, children, top, has_left=isinstance(suspension, Parked))
    name = subject.strip("'\"")
    rows = []
    for ledger in suspension.ledgers:
        rows += [row for row in (*ledger.rows, *ledger.offloaded) if row.name == name]
    if not rows:
        raise Refused(
            f"While this kernel is parked, `why` knows only the rows of `%gpumem`, and {name!r} is not one. "
            "Run `%gpuresume` first."
        )
    return holder(name, rows, top)
