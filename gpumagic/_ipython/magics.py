"""The magics and their settings. They parse their flags, and leave the rest to `Commands`."""

import re
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets import observe
from traitlets.config import Application, Config
from traitlets.log import get_logger

from gpumagic._ipython import parsers
from gpumagic._ipython.header import ONE_RUN, is_header_call
from gpumagic._ipython.hooks import Hooks
from gpumagic._process.runtime import Settings
from gpumagic._records.idle import IdleSettings
from gpumagic._setup.settings import SECTION, Options, file_that_sets, problems_in

if TYPE_CHECKING:
    from gpumagic._ipython.commands import Commands

_FLAGS = r"(?:\s+(?:-q|-o\s+\S+|--top[\s=]+\S+))*"
_WHY = re.compile(rf"((?:\S+\s+)*?why{_FLAGS})\s+(\S.*?)({_FLAGS})\s*", re.IGNORECASE)
_CLUSTER_FLAG = re.compile(r"\s--(dask|client)\b", re.IGNORECASE)
_IDLE_SETTINGS = ("idle_reclaim", "idle_park", "idle_offload", "idle_above_percent")

Function = TypeVar("Function", bound=Callable[..., Any])


def _drop_bad_settings(shell: Any) -> None:
    """Leaves out each setting that cannot be used, with a warning. The magics must load all the same."""
    section = shell.config[SECTION]
    # No one gets what a kernel prints before its first request, but its log reaches Jupyter's.
    is_starting = hasattr(shell, "kernel") and not getattr(shell, "parent_header", None)
    for name, problem in problems_in(section).items():
        del section[name]
        warning = f"{problem}. gpumagic goes on without that setting."
        if is_starting:
            get_logger().warning(warning)
        else:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)


def _documented_by(parser: parsers.Parser) -> Callable[[Function], Function]:
    def document(function: Function) -> Function:
        function.__doc__ = parser.format_help()
        return function

    return document


@magics_class
class GpuMagics(Magics, Options):
    """%%gpumem, %gpumem, %gpureset, %gpuoffload, %gpuspill, %gpupark and %gpuresume."""

    def __init__(self, shell: Any, hooks: Hooks) -> None:
        self.hooks = hooks
        _drop_bad_settings(shell)
        super().__init__(shell)
        self._is_offload_from_flag = False
        self._configured_park = self.idle_park
        self._idle_source = self._source_of_idle_parking() if self.idle_park else ""
        self.observe(self._note_idle_change, _IDLE_SETTINGS)
        if self.idle_reclaim or self.idle_park:
            self._commands().set_idle_timer(self._idle_settings())
        self.observe(self._note_spill_change, "spill")
        if self.spill != "off":
            self._commands().configure_spilling(self.spill)

    def _note_spill_change(self, change: Any) -> None:
        self._commands().configure_spilling(change["new"])

    def _source_of_idle_parking(self) -> str:
        files = Application.instance().loaded_config_files if Application.initialized() else []
        with suppress(OSError):
            return file_that_sets("idle_park", files)
        return ""

    def _commands(self) -> "Commands":
        # Late, to keep %load_ext quick.
        from gpumagic._ipython.commands import Commands

        return Commands(self.hooks.session)

    def _idle_settings(self) -> IdleSettings:
        settings = IdleSettings(self.idle_reclaim, self.idle_park, self.idle_offload, self.idle_above_percent)
        if not self._idle_source or self.idle_park not in (0, self._configured_park):
            return settings
        source = Path(self._idle_source)
        profile = Path(self.hooks.shell.profile_dir.location)
        # The profile's file of the same name is read after the system's.
        own_file = source if source.parent == profile else profile / source.with_suffix(".py").name
        return replace(settings, source=str(source), own_file=str(own_file))

    def _note_idle_change(self, change: Any) -> None:
        if change["name"] == "idle_offload":
            self._is_offload_from_flag = False
        self._commands().set_idle_timer(self._idle_settings())

    def set_idle_parking(self, seconds: float, *, offload: bool = False) -> IdleSettings:
        """Sets the idle time, with 0 for off. Without `offload`, a configured `idle_offload` stays."""
        is_configured = self.idle_offload and not self._is_offload_from_flag
        # As %config does. Otherwise that, or %reload_ext, would bring the profile's values back.
        change = Config(GpuMagics={"idle_park": seconds, "idle_offload": offload or is_configured})
        self.hooks.shell.config.merge(change)
        self.update_config(change)
        self._is_offload_from_flag = offload and not is_configured
        return self._idle_settings()

    @observe(*Settings.__dataclass_fields__)
    def _pass_on(self, change: Any) -> None:
        setattr(self.hooks.runtime.settings, change["name"], change["new"])

    @cell_magic("gpumem")  # type: ignore[arg-type]
    @_documented_by(parsers.CELL)
    def measure_cell(self, line: str, body: str) -> object:
        if body == ONE_RUN:
            cell = self.hooks.running_cell()
            return cell.fit if cell else None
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
    @_documented_by(parsers.SPILL)
    def gpuspill(self, line: str) -> None:
        flags = parsers.SPILL.parse(line)
        self._commands().spill(" ".join(flags.size))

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
        settings = self.set_idle_parking(flags.idle, offload=flags.offload)
        self._commands().show_idle_plan(settings)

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
