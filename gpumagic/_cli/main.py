"""Parses the command line. Each command is imported late, so that `doctor` runs where the others cannot."""

import argparse
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from gpumagic._core.errors import GpuMagicError

_SIZE_AND_UNIT = re.compile(r"--(budget|spill)[ =][\d.]+ ([kmgtpe]i?b?|b|bytes?)\Z", re.IGNORECASE)


def _parser() -> argparse.ArgumentParser:
    description = "See what holds your GPU memory. In a notebook, start with %load_ext gpumagic."
    parser = argparse.ArgumentParser("gpumagic", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpumagic {sys.modules['gpumagic'].__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")

    def add(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    demo = add("demo", "open a tour in JupyterLab", "Other arguments go to JupyterLab, as in --no-browser --port 8899.")
    demo.add_argument("--simulate", action="store_true", help="use the simulated GPU even if there is a real one")
    ps = add("ps", "show who holds each GPU")
    ps.add_argument("--json", action="store_true", help="print the same fields as the server's status route")
    run = add("run", "run a script as python would, and report on its GPU memory")
    run.usage = "%(prog)s [FLAGS] (script.py | -m module) [ARGUMENTS]"
    run.add_argument("--peak", action="store_true", help="show what was alive at the highest moment")
    run.add_argument(
        "--budget",
        metavar="SIZE",
        help="exit with 1 if memory in use peaks above SIZE, such as 2GiB, and with 3 if that is unknown",
    )
    run.add_argument(
        "--spill", metavar="SIZE", nargs="?", const="on", help="when the GPU is full, allocate in host RAM"
    )
    run.add_argument("--top", type=int, metavar="N", help="list the N largest holders")
    run.add_argument("--html", metavar="FILE", help="also write the report as a web page")
    run.add_argument("--json", metavar="FILE", help="also write the report as data")
    run.add_argument("-m", dest="module", action="store_true", help="run a module instead of a script")
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("doctor", "check the set-up, and say how to mend it")
    return parser


def _run(parser: argparse.ArgumentParser, flags: argparse.Namespace, others: list[str]) -> int:
    if flags.command == "demo":
        from gpumagic._cli.demo import run_demo

        run_demo(flags.simulate, others)
        return 0
    if flags.command == "ps":
        from gpumagic._cli.ps import read_status

        status = read_status()
        print(json.dumps(status.to_dict(), indent=2) if flags.json else status.to_text())
        return 0 if status.gpus else 1
    if flags.command == "doctor":
        from gpumagic._doctor import diagnose

        diagnosis = diagnose()
        print(diagnosis.to_text())
        return 1 if diagnosis.faults else 0
    parser.print_help()
    return 0


def _is_program(name: str) -> bool:
    return name.endswith(".py") or Path(name).is_file() or Path(name, "__main__.py").is_file()


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parses the words, and again if argparse has misjudged where the program begins."""
    flags, others = parser.parse_known_args(words)
    if flags.command != "run":
        return flags, others
    if ("--spill", flags.spill) in pairwise(words) and _is_program(flags.spill):
        # The size was left out, and the program was taken for it.
        place = words.index("--spill")
        return _parse(parser, [*words[:place], "--spill=on", *words[place + 1 :]])
    start = len(words) - len(flags.program)
    if flags.program and _SIZE_AND_UNIT.search(" ".join(words[: start + 1])) and not _is_program(words[start]):
        # The unit of a size, as in `2 GiB`, was taken for the program.
        return _parse(parser, [*words[: start - 1], words[start - 1] + words[start], *words[start + 1 :]])
    return flags, others


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags, others = _parse(parser, list(sys.argv[1:] if arguments is None else arguments))
    if others and flags.command != "demo":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if flags.command == "run":
        from gpumagic._cli.run import Program

        # The program's streams, errors and interrupts are its own.
        try:
            program = Program(flags)
        except GpuMagicError as error:
            parser.exit(2, f"gpumagic run: {str(error).replace('`', '')}\n")
        return program.run()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        return _run(parser, flags, others)
    except GpuMagicError as error:
        print(f"gpumagic: {str(error).replace('`', '')}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
