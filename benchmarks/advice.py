"""Follows the advice: runs each failing workload, applies the first remedy of its note, and runs it again.

Needs a GPU, PyTorch, CuPy, JAX, transformers, torchvision and Lightning. Run it as `python -m benchmarks.advice`.
With `--notes` it also prints each note, and other arguments choose the workloads whose names contain them.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks.failing import DESIGNED, FROM_REPORTS, PRELUDE, Workload
from benchmarks.timing import describe_machine, kernel, value

AT_ONCE = 12
START = "%load_ext gpumagic\nimport torch; DEVICE, cuda, TOTAL = 'cuda', torch.cuda, torch.cuda.mem_get_info()[1]"
# The note is only shown, so its record is caught on the way.
KEEP_NOTES = """
import gpumagic._ipython.session as session
notes, diagnose = [], session.diagnose
session.diagnose = lambda *arguments: notes.append(diagnose(*arguments)) or notes[-1]
"""


class Result(NamedTuple):
    kind: str  # of the first remedy
    is_claimed: bool  # to be enough
    outcome: str
    note: str = ""


def _error_of(client: Any, source: str) -> str:
    reply = client.execute_interactive(source, output_hook=lambda _: None, timeout=120)["content"]
    return "" if reply["status"] == "ok" else f"{reply['ename']}: {reply['evalue'][:150]}"


def _fix(workload: Workload, remedy: dict[str, Any]) -> str | None:
    """Gives the code that follows a remedy, or None if its words do not apply to the workload."""
    if remedy["code"]:
        return str(remedy["code"])
    number = re.search(r"(?:batch of |batch_size=)([\d,]*\d)", remedy["text"])
    fixes = [workload.fixes.get(kind) for kind in remedy["kind"].split("+")]
    if None in fixes:
        return None
    return "\n".join(filter(None, fixes)).replace("{n}", number[1].replace(",", "") if number else "")


def follow(workload: Workload) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        cells = (f"%cd {folder}", START, PRELUDE, KEEP_NOTES, workload.set_up)
        with kernel(*cells, sockets=folder, environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as client:
            error = _error_of(client, workload.cell)
            if not value(client, "len(notes)"):
                return Result("", False, f"no note ({error or 'it did not fail'})")
            note = value(client, "notes[0].to_text()")
            remedies = [remedy for remedy in value(client, "notes[0].to_dict()['remedies']") if remedy["is_advised"]]
            if not remedies:
                return Result("", False, "no remedy", note)
            remedy = remedies[0]
            fix = _fix(workload, remedy)
            error = (
                "the remedy does not apply"
                if fix is None
                else _error_of(client, fix) or _error_of(client, workload.cell)
            )
            return Result(remedy["kind"], bool(remedy["is_enough"]), error or "fits", note)


def _attempt(workload: Workload) -> Result:
    try:
        return follow(workload)
    except (RuntimeError, TimeoutError) as error:
        return Result("", False, f"could not be run: {str(error)[-300:]}")


def main() -> None:
    words = [word for word in sys.argv[1:] if word != "--notes"]
    print(describe_machine(), end="\n\n")
    groups = {"designed with the rules": DESIGNED, "from public reports": FROM_REPORTS}
    chosen = {
        name: workload
        for workloads in groups.values()
        for name, workload in workloads.items()
        if not words or any(word in name for word in words)
    }
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = dict(zip(chosen, pool.map(_attempt, chosen.values()), strict=True))
    if "--notes" in sys.argv:
        print(*(f"=== {name}\n{result.note}\n" for name, result in results.items()), sep="\n")
    print("| workload | first remedy | said to be enough | then |\n| --- | --- | --- | --- |")
    for name, result in results.items():
        print(f"| {name} | {result.kind} | {'yes' if result.is_claimed else ''} | {result.outcome} |")
    for title, workloads in groups.items():
        own = [results[name] for name in workloads if name in results]
        print(f"\n{title}: {sum(result.outcome == 'fits' for result in own)} of {len(own)} fit", end="")
    broken = sum(result.is_claimed and result.outcome != "fits" for result in results.values())
    print(f"\nSaid to be enough, and failed: {broken}")


if __name__ == "__main__":
    main()
