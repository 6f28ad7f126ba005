"""Which cells leave a parked kernel parked, and what they show."""

import re

import pytest

from gpumagic._ipython.parked_cells import runs_while_parked
from gpumagic._setup.runtime import this_runtime

LOOKS = [
    "%gpumem",
    "# first\n%gpumem --top 3\n\n%gpumem history",
    "%gpumem why a",
    "%gpureset?",
    "?%gpumem",
    "!true",
    "!echo $HOME {name} \\\n    $name | awk '{print $1}'\n!{sys.executable} -V",
    "!echo {folder} {folder.name}",
    "%%bash\na=1; echo $a",
]
WORK = ["!echo {a.size}", "!echo $a", "!true\na.size", "%gpumem -o kept", "%gpumem doctor", "%gpureset", "a?"]


def test_only_a_cell_that_may_use_the_gpu_resumes(shell):
    shell.run("import pathlib, sys; a, name, folder = mib(8), 'text', pathlib.Path('runs')\n%gpupark")
    assert [cell for cell in WORK if runs_while_parked(cell, shell)] == []
    for cell in (*LOOKS, WORK[0]):
        shown = shell.run(cell)
        assert (shell.last_execution_succeeded, bool(this_runtime().suspension)) == (True, cell in LOOKS), shown


@pytest.mark.newest_only
def test_it_shows_what_waits_in_host_ram(any_kernel):
    kernel = any_kernel
    kernel.run("box = {'x': cp.empty(64 * MIB, 'u1'), 'y': cp.empty(32 * MIB, 'u1')}")
    kernel.run("%%gpumem\nb = cp.empty(MIB, 'u1'); cp.empty(256 * MIB, 'u1');")
    kernel.run("%gpupark")
    text = kernel.run("%gpumem").text
    assert re.search(r"waits in host RAM\n +96 MiB +box ", text), text
    assert "cache" not in text
    assert re.search(r"64 MiB +box\['x'\]", kernel.run("%gpumem why box").text)
    assert "%gpuresume" in kernel.attempt("%gpumem why box['x'] + 1").text
    assert "b = cp.empty" in kernel.run("%gpumem history").text
    assert kernel.process_bytes() == 0
    assert kernel.mib("box") == 96
