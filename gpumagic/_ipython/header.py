"""Turns a %%gpumem or %%gpupark cell into a plain cell whose first line calls the magic.

Any way of running the body from inside a magic changes its errors, its `await` or its last expression.
"""

import re
from typing import Any

_HEADER = re.compile(r"%%(gpumem|gpupark)(\s.*)?", re.DOTALL)
# Passed as the body. Not an empty one, which Colab's shell replaces by a space.
REST_OF_CELL = "# the rest of this cell"


def is_header_call(body: str | None) -> bool:
    """Whether the magic was called by a rewritten header. Scripts that were saved from old histories pass None."""
    return body in (REST_OF_CELL, None)


class HeaderRewriter:
    """The input transformer that turns a cell magic's first line into a call."""

    # Keeps the terminal from using it to decide whether the input is complete.
    has_side_effects = True

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        header = _HEADER.fullmatch(lines[0]) if lines else None
        blanks = next((index for index, line in enumerate(lines[1:]) if line.strip()), None)
        if header is None or blanks is None:
            return lines
        # IPython strips leading blank lines, but the line numbers must stay those of the editor.
        body = self._shell.input_transformer_manager.transform_cell("".join(lines[1 + blanks :]))
        if len(body.splitlines()) == 1:
            with self._shell.builtin_trap:
                body = self._shell.prefilter_manager.prefilter_lines(body) + "\n"
        call = f"get_ipython().run_cell_magic({header[1]!r}, {(header[2] or '').strip()!r}, {REST_OF_CELL!r})\n"
        return [call, *["\n"] * blanks, *body.splitlines(keepends=True)]
