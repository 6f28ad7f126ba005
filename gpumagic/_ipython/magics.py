"""The magics and their settings. They parse their flags, and leave the rest to `Commands`."""

import math
import re
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets import Bool, Float, Int, TraitError, TraitType, observe
from traitlets.config import Config

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import parse_duration
from gpumagic._ipython import parsers
from gpumagic._ipython.header import is_header_call
from gpumagic._ipython.hooks import Hooks
from gpumagic._process.runtime import Settings
from gpumagic._records.idle import IdleSettings

if TYPE_CHECKING:
    from gpumagic._ipython.commands import Commands

_FLAGS = r"(?:\s+(?:-q|-o\s+\S+|--top[\s=]+\S+))*"
_WHY = re.compile(rf"((?:\S+\s+)*?why{_FLAGS})\s+(\S.*?)({_FLAGS})\s*", re.IGNORECASE)
_CLUSTER_FLAG = re.compile(r"\s--(dask|client)\b", re.IGNORECASE)
_IDLE_SETTINGS = ("idle_reclaim", "idle_park", "idle_offload", "idle_above_percent")

Function = TypeVar("Function", bound=Callable[..., Any])


class Duration(TraitType):  # type: ignore[type-arg]  # It is not generic in traitlets 5.7.
    """Takes text such as "30m", or seconds as Jupyter's own settings do. Its value is in seconds, and 0 for off."""

    default_value = 0.0
    info_text = "a time such as '30m', a number of seconds, or 'off'"

    def validate(self, owner: Any, value: object) -> float:
        if not value:
            return 0.0
        try:
            if isinstance(value, str):
                return parse_duration(value)
        except BadArgument as error:
            raise TraitError(f"GpuMagics.{self.name}: {error}") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < math.inf:
            raise TraitError(f"GpuMagics.{self.name} must be {self.info_text}, not {value!r}")
        return float(value)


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

    def __init__(self, shell: Any, hooks: Hooks) -> None:
        self.hooks = hooks
        super().__init__(shell)
        # Only now, since a bad setting must leave no timer behind.
        self.observe(self._set_idle_timer, _IDLE_SETTINGS)
        if self.idle_reclaim or self.idle_park:
            self._set_idle_timer()

    def _commands(self) -> "Commands":
        # Late, to keep %load_ext quick.
        from gpumagic._ipython.commands import Commands

        return Commands(self.hooks.session)

    def _idle_settings(self) -> IdleSettings:
        return IdleSettings(self.idle_reclaim, self.idle_park, self.idle_offload, self.idle_above_percent)

    def _set_idle_timer(self, change: Any = None) -> None:
        self._commands().set_idle_timer(self._idle_settings())

    @observe(*Settings.__dataclass_fields__)
    def _pass_on(self, change: Any) -> None:
        setattr(self.hooks.runtime.settings, change["name"], change["new"])

    @cell_magic("gpumem")  # type: ignore[arg-type]
    @_documented_by(parsers.CELL)
    def measure_cell(self, line: str, body: str) -> object:
        flags = parsers.CELL.parse(line)
        commands = self._commands()
        if not is_header_call(body):
            return commands.measure_code(flags, body)
        # Called by a rewritten header: the body follows as plain code.
        cell = self.hooks.running_cell()
        if cell and cell.measured not in (None, line):
            parsers.CELL.error("a cell takes one %%gpumem, with all of its flags")
        # Under %%timeit the same header runs many times.
        if cell and cell.measured is None:
            return commands.measure_running_cell(cell, line, flags, body)
        return None

    @no_var_expand
    @line_magic
    @_documented_by(parsers.LINE)
    def gpumem(self, line: str) -> None:
        # What follows "why" is Python, and must reach eval as it was typed.
        question = _WHY.fullmatch(line)
        text = question[1] + question[3] if question else line
        subject = question[2] if question else None
        flags = parsers.LINE.parse(self.hooks.shell.var_expand(text, depth=2))
        if subject and _CLUSTER_FLAG.search(subject):
            parsers.LINE.error("'why' works on this kernel only, so it takes no --dask or --client")
        self._commands().gpumem(flags, subject)

    @line_magic
    @_documented_by(parsers.RESET)
    def gpureset(self, line: str) -> None:
        flags = parsers.RESET.parse(line)
        self._commands().reset(flags)

    @no_var_expand
    @line_magic
    @_documented_by(parsers.OFFLOAD)
    def gpuoffload(self, line: str) -> None:
        words = list(parsers.split_expressions(line))
        flags = parsers.OFFLOAD.parse(" ".join(word for word in words if word.startswith("-")))
        expressions = [word for word in words if not word.startswith("-")]
        self._commands().offload(flags, expressions)

    @line_magic
    @_documented_by(parsers.PARK)
    def gpupark(self, line: str) -> None:
        flags = parsers.PARK.parse(line)
        if flags.idle is None:
            self._commands().park_after_cell(flags)
        else:
            self._park_when_idle(flags)

    def _park_when_idle(self, flags: Namespace) -> None:
        if flags.force:
            parsers.PARK.error("--force does not go with --idle, since an idle kernel never risks a value")
        if not self.hooks.session.can_idle:
            parsers.PARK.error("--idle needs a Jupyter kernel, since nothing can run while this shell waits for input")
        # As %config does. Otherwise that, or %reload_ext, would bring the profile's values back.
        change = Config(GpuMagics={"idle_park": flags.idle, "idle_offload": flags.offload})
        self.hooks.shell.config.merge(change)
        self.update_config(change)
        self._commands().show_idle_plan(self._idle_settings())

    @cell_magic("gpupark")  # type: ignore[arg-type]
    @_documented_by(parsers.PARK)
    def run_cell_parked(self, line: str, body: str) -> None:
        flags = parsers.PARK.parse(line)
        if flags.idle is not None:
            parsers.PARK.error("--idle runs no cell, so write it with one percent sign")
        self._commands().park_for_cell(flags)
        # After a rewritten header, the body follows as plain code.
        if not is_header_call(body):
            shell = self.hooks.shell
            shell.ex(shell.transform_cell(body))

    @line_magic
    @_documented_by(parsers.RESUME)
    def gpuresume(self, line: str) -> None:
        flags = parsers.RESUME.parse(line)
        self._commands().resume(flags)
