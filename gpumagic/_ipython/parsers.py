"""The magics' flags. The same parsers write the help that `?` shows."""

import argparse
import keyword
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, partial
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import parse_duration, parse_size

_SPACED_SIZE = re.compile(r"(--budget[ =]+[\d.]+) +([a-z]+)\b", re.IGNORECASE)
_ITEM_TO_FIT = re.compile(r"""(--fit[ =]+)([\w.]+(?:\[(?:'[^']*'|"[^"]*"|[^\]])*\][\w.]*)+)""", re.IGNORECASE)
_PIECES = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|.""", re.DOTALL)
_MOST_RUNS = 100_000
ACTIONS = ("on", "off", "why", "history", "watch", "doctor")


def split_expressions(line: str) -> Iterator[str]:
    """Splits the line at the spaces and commas outside brackets and strings, as far as a comment."""
    word = ""
    depth = 0
    for piece in _PIECES.findall(line):
        if piece == "#":
            break
        if piece in "([{":
            depth += 1
        elif piece in ")]}":
            depth -= 1
        if depth > 0 or not (piece.isspace() or piece == ","):
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        yield word


class Parser(argparse.ArgumentParser):
    """The parser of one magic's flags."""

    def __init__(self, prog: str, description: str, for_cells: "Parser | None" = None) -> None:
        """`for_cells` is the parser of the cell magic of this name, whose flags people give to the line magic."""
        self._for_cells = for_cells
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=100, max_help_position=22)
        # Without abbreviations, a new flag can never change what an old notebook means.
        super().__init__(prog, None, description, formatter_class=formatter, add_help=False, allow_abbrev=False)
        self.color = False
        # Parsing asks for it each time, and it takes longer than the parsing.
        vars(self)["format_usage"] = cache(super().format_usage)

    def has_flag(self, word: str) -> bool:
        return word.partition("=")[0] in self._option_string_actions

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. {self.prog}? lists what it takes.")

    def parse(self, line: str) -> argparse.Namespace:
        # The quotes in `cfg["batch"]` are Python's, and must outlive the splitting.
        line = _ITEM_TO_FIT.sub(lambda flag: flag[1] + shlex.quote(flag[2]), line)
        try:
            words = shlex.split(_SPACED_SIZE.sub(r"\1\2", line), comments=True)
        except ValueError as error:
            self.error(str(error).lower())
        flags, unknown = self.parse_known_intermixed_args([_lower_flag(word) for word in words])
        for word in unknown:
            if self._for_cells and self._for_cells.has_flag(word):
                self.error(f"{word} measures a cell, so start the cell with {self._for_cells.prog} {word}")
        if {"-h", "--help"} & set(unknown):
            raise UsageError(self.format_help())
        if unknown:
            near = get_close_matches(unknown[0], self._option_string_actions, n=1)
            hint = f" (did you mean {near[0]}?)" if near else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return flags

    def format_help(self) -> str:
        return super().format_help().removeprefix("usage: ")


def _lower_flag(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.lower() + equals + value if word.startswith("--") else word


def _whole_number(text: str, least: int, most: int = 999_999_999) -> int:
    # As Python writes large numbers, and as the reports do.
    digits = re.sub(r"[_,](?=\d{3}\b|\d{3}_)", "", text)
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10 and least <= int(digits) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(digits)


_count = partial(_whole_number, least=0)
_positive = partial(_whole_number, least=1)
_runs = partial(_whole_number, least=2, most=_MOST_RUNS)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except BadArgument as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class _Duration(argparse.Action):
    """Takes several words, as in `1 h 30 min`."""

    def __call__(self, parser: object, flags: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        try:
            setattr(flags, self.dest, parse_duration(" ".join(words)))
        except BadArgument as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        is_attribute_or_item = "." in text or "[" in text
        hint = "; use a plain name, and assign to or from it in the cell" if is_attribute_or_item else ""
        raise argparse.ArgumentTypeError(f"{text!r} cannot be the name of a variable{hint}")
    return text


def _action(text: str) -> str:
    if text.lower() not in ACTIONS:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(ACTIONS)}). To measure code, put %%gpumem above it"
        )
    return text.lower()


def _add_output_flags(parser: Parser) -> None:
    parser.add_argument("--top", type=_count, metavar="N", help="list the N largest holders")
    parser.add_argument("-o", dest="store", type=_variable, metavar="NAME", help="also store the result in NAME")
    parser.add_argument("-q", dest="quiet", action="store_true", help="print nothing")


def _add_cluster_flags(parser: Parser) -> None:
    parser.add_argument("--dask", action="store_true", help="on the workers of the default Dask client instead")
    parser.add_argument("--client", type=_variable, metavar="NAME", help="the same for the Dask client in NAME")


CELL = Parser(
    "%%gpumem",
    """Run this cell, then report what it did to GPU memory: before, after, peak, and what grew or shrank.

The cell behaves as it would without the magic, and gets its report even if it fails.""",
)
_add_output_flags(CELL)
CELL.add_argument("--peak", action="store_true", help="show what was alive at the highest moment, and a timeline")
CELL.add_argument("--lines", action="store_true", help="show kept and peak bytes beside each source line")
CELL.add_argument("--native", action="store_true", help="also trace allocations outside any pool; rules out %%gpupark")
CELL.add_argument("--repeat", type=_runs, metavar="N", help="run the cell N times, and say whether it leaks")
CELL.add_argument("--fit", metavar="NAME", help="find the largest NAME that fits, and put back what the trials change")
CELL.add_argument("--min", type=_positive, metavar="A", help="with --fit, try no value below A")
CELL.add_argument("--max", type=_positive, metavar="B", help="with --fit, try no value above B")
CELL.add_argument("--step", type=_positive, metavar="C", help="with --fit, try only multiples of C")
CELL.add_argument("--budget", type=_size, metavar="SIZE", help="fail the cell if memory in use peaks above SIZE")
_add_cluster_flags(CELL)

LINE = Parser(
    "%gpumem",
    """Show what holds GPU memory now.

  %gpumem on, off    print one line after each cell that changes GPU memory, or stop
  %gpumem why EXPR   every chain of references that keeps this memory, and what would free it;
                     EXPR can also be the name of a row
  %gpumem history    the cells measured so far, as a table and a chart
  %gpumem watch      show a live widget
  %gpumem doctor     check the set-up""",
    for_cells=CELL,
)
LINE.add_argument(
    "action",
    nargs="?",
    type=_action,
    choices=ACTIONS,
    help=argparse.SUPPRESS,
)
_add_output_flags(LINE)
_add_cluster_flags(LINE)

RESET = Parser(
    "%gpureset",
    """Give back all GPU memory that can safely go. No variable is deleted unless you name it.

It clears each Out[n] that frees 1 MiB or more, and the last traceback if that frees GPU memory. It also collects
garbage, clears FFT plans, workspaces and the libraries' caches, and lowers a stack limit that a CUDA kernel raised.""",
)
RESET.add_argument("names", nargs="*", metavar="NAME", help="also delete these variables")
RESET.add_argument("--dry-run", action="store_true", help="only say what would go")
RESET.add_argument("--keep-traceback", action="store_true", help="spare the last traceback, for the debugger")
RESET.add_argument("--keep-outputs", action="store_true", help="spare Out[n] and the underscores")
RESET.add_argument("--stack", action="store_true", help="lower the stack limit even if you may have chosen it")
RESET.add_argument("--device", metavar="N", help="one GPU only: nvidia-smi's number, cuda:N or a UUID")
RESET.add_argument(
    "--compact", action="store_true", help="also repack the arrays that pin partly used blocks, and drop JAX's pool"
)
RESET.add_argument("--context", action="store_true", help="also restart the CUDA context, keeping the CuPy arrays")
RESET.add_argument(
    "--force",
    action="store_true",
    help="with --context, go ahead despite an unknown CUDA library or after a fatal error",
)
_add_cluster_flags(RESET)

OFFLOAD = Parser(
    "%gpuoffload",
    """Keep arrays in host RAM, where the GPU can still use them, more slowly. It needs no free GPU memory.

EXPR is anything that holds PyTorch tensors or CuPy arrays, such as a model, trainer.optimizer or a dict.
An optimiser stands for its state, and not for the model's weights.""",
)
OFFLOAD.add_argument("expressions", nargs="*", metavar="EXPR", help="what to move")
OFFLOAD.add_argument("--all", action="store_true", help="move every array that can move")
OFFLOAD.add_argument("--undo", action="store_true", help="bring these back, or else all, as far as there is room")
OFFLOAD.add_argument("--dry-run", action="store_true", help="only say what would move")

SPILL = Parser(
    "%gpuspill",
    """When the GPU is full, allocate in a reserve of host RAM instead of failing. It is for PyTorch and CuPy.

  %gpuspill on       with a quarter of the free host RAM, and at most 16 GiB
  %gpuspill 8GiB     with a reserve of this size
  %gpuspill off      what cannot come back to the GPU stays usable in host RAM
  %gpuspill          show the state

The results are the same. It saves a run from a rare peak, but spilling in every step can be 30 times as slow.""",
)
SPILL.add_argument("size", nargs="*", metavar="on | SIZE | off", help=argparse.SUPPRESS)

PARK = Parser(
    "%gpupark",
    """Leave the GPU entirely at the end of this cell, keeping all state in host RAM. The next cell resumes.

A cell that starts with %%gpupark runs parked, so it can save results while the GPU has no room, or start
another program that needs the GPU.""",
)
PARK.add_argument("--offload", action="store_true", help="offload the arrays first, so that resuming needs less room")
PARK.add_argument("--force", action="store_true", help="park although some values have no safety copy")
PARK.add_argument(
    "--idle",
    nargs="+",
    action=_Duration,
    metavar="TIME",
    help="not now, but whenever this kernel has been idle that long: 90s, 30m, 2h or off",
)

RESUME = Parser(
    "%gpuresume",
    """Bring a parked kernel back to the GPU now, if there is room.

It also finishes a restart of the CUDA context whose arrays could not come back.""",
)
RESUME.add_argument("--wait", action="store_true", help="wait until there is room")


def wants_cluster(flags: argparse.Namespace) -> bool:
    return bool(flags.dask or flags.client)
