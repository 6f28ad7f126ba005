"""The settings that `%config GpuMagics` and IPython's configuration files give, and their check."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from traitlets import Bool, Float, HasTraits, Int, TraitError, TraitType

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import checked_reserve, means_off, parse_duration
from gpumagic._process.runtime import Settings

SECTION = "GpuMagics"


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


class Reserve(TraitType):  # type: ignore[type-arg]
    """Takes "on", "off", a size such as "8GiB", or a bool. Its value is one of the first three."""

    default_value = "off"
    info_text = "'on', 'off' or a size such as '8GiB'"

    def validate(self, owner: Any, value: object) -> str:
        if not value or means_off(value):
            return "off"
        try:
            size = checked_reserve(value)
        except BadArgument as error:
            raise TraitError(f"GpuMagics.{self.name}: {error}") from None
        if size is None:
            return "on"
        return value if isinstance(value, str) else f"{size}B"


class Options(HasTraits):
    """The settings, as traits of the magics."""

    top = Int(Settings.top, min=0, help="How many holders a report lists.").tag(config=True)
    walk_limit = Int(Settings.walk_limit, min=1, help="How many objects a search for holders may look at.").tag(
        config=True
    )
    sample_interval = Float(
        Settings.sample_interval, min=0.001, max=3600, help="Seconds between samples for a peak."
    ).tag(config=True)
    history_length = Int(Settings.history_length, min=0, help="How many cells the history keeps.").tag(config=True)
    explain_oom = Bool(Settings.explain_oom, help="Whether a note follows an out-of-memory error.").tag(config=True)
    spill = Reserve(help="Whether a full GPU spills to host RAM: 'on', 'off' or a size.").tag(config=True)
    idle_reclaim = Duration(help="Empty the caches once the kernel has been idle this long, as in '10m'.").tag(
        config=True
    )
    idle_park = Duration(help="Park once the kernel has been idle this long, as in '1h'.").tag(config=True)
    idle_offload = Bool(False, help="Whether an idle kernel offloads its arrays before it parks.").tag(config=True)
    idle_above_percent = Int(0, min=0, max=99, help="An idle kernel acts only while its GPU is fuller.").tag(
        config=True
    )


def problems_in(section: Mapping[str, Any]) -> dict[str, str]:
    """Says what is wrong with each setting of a configuration's section that cannot be used, by its name."""
    options = Options()
    traits = options.traits(config=True)
    problems = {}
    for name, value in section.items():
        if name not in traits:
            near = get_close_matches(name, traits, n=1)
            hint = f" (did you mean {near[0]}?)" if near else ""
            problems[name] = f"{SECTION}.{name} is no setting{hint}"
            continue
        try:
            # What comes from the command line is text until a trait reads it.
            is_text = type(value).__name__ == "DeferredConfigString"
            setattr(options, name, traits[name].from_string(str(value)) if is_text else value)
        except (TraitError, ValueError) as error:
            problems[name] = str(error).replace("an Options instance", SECTION).removesuffix(".")
    return problems


def file_that_sets(name: str, files: Iterable[str]) -> str:
    """Gives the last of the loaded configuration files that mentions a setting, or nothing."""
    mentioning = [file for file in files if name.encode() in Path(file).read_bytes()]
    return mentioning[-1] if mentioning else ""
