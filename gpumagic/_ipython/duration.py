"""A setting that is a length of time."""

import math
from typing import Any

from traitlets import TraitError, TraitType

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import parse_duration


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
