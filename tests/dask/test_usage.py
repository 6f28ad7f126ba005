"""What is refused before the cell runs."""

import asyncio
import subprocess
import sys

import pytest

import gpumagic
from tests.support.clusters import LOCAL

distributed = pytest.importorskip("distributed")
NO_WORKERS = {"n_workers": 0, **LOCAL}


@pytest.fixture
def client():
    with distributed.LocalCluster(**NO_WORKERS) as cluster, distributed.Client(cluster) as client:
        yield client


def test_dask_is_not_imported_until_there_is_a_client():
    code = """if True:
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in ("%load_ext gpumagic", "import gpumagic; gpumagic.snapshot();", "%gpumem --dask"):
            shell.run_cell(cell)
        print(sorted({"dask", "distributed"} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "there is no Dask client; start one" in done.stderr
    assert done.stdout.endswith("[]\n")


@pytest.mark.parametrize("magic", ["%%gpumem {}\nran = True", "%gpumem {}", "%gpureset {}"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dask", "there is no default Dask client"),
        ("--client nothing", "there is no variable 'nothing'"),
        ("--dask --client cp", "'cp' is of type module, not a Dask client"),
        ("--client a.b", "'a.b' cannot be the name of a variable"),
    ],
)
def test_without_a_client_nothing_runs(shell, magic, flags, cause):
    printed = shell.run(magic.format(flags))
    assert printed.startswith("UsageError: ")
    assert cause in printed
    assert "ran" not in shell.user_ns


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%%gpumem --dask --lines\nran = True", "--lines does not work on a Dask cluster"),
        ("%%gpumem --dask --native\nran = True", "--native does not work on a Dask cluster"),
        ("%%gpumem --dask --repeat 3\nran = True", "--repeat does not work on a Dask cluster"),
        ("%%gpumem --client cluster\nran = True", "`.get_client()` gives one"),
        ("%gpureset --dask kept", "never drops task results, so it takes no names. To let results go, `del`"),
        ("%gpureset --dask --force", "--force only goes with --context"),
        ("%gpumem why kept --dask", "this kernel only"),
        *((f"%gpumem --dask {action}", "this kernel only") for action in ("why kept", "on", "history", "watch")),
    ],
)
def test_flags_that_mean_nothing_on_a_cluster_are_refused(shell, client, cell, cause):
    shell.push({"kept": 1, "cluster": client.cluster})
    printed = shell.run(cell)
    assert printed.startswith("UsageError: ")
    assert cause in printed
    assert "ran" not in shell.user_ns
    assert "kept" in shell.user_ns


@pytest.mark.parametrize("flag", ["context", "compact"])
def test_moving_arrays_is_refused(shell, client, flag):
    assert f"Refused: --{flag} does not work on a Dask cluster" in shell.run(f"%gpureset --dask --{flag}")
    with pytest.raises(gpumagic.Refused):
        gpumagic.reset(client=client, **{flag: True})


def test_the_functions_refuse_the_same(cp, client):
    for function in (gpumagic.measure, gpumagic.snapshot, gpumagic.reset):
        with pytest.raises(gpumagic.GpuMagicError, match="client is of type str, not a Dask client"):
            function(client="tcp://scheduler")
    with pytest.raises(gpumagic.GpuMagicError, match="--lines does not work"):
        gpumagic.measure(client=client, lines=True)
    with pytest.raises(gpumagic.GpuMagicError, match="takes no names"):
        gpumagic.reset("client", client=client)


def test_an_asynchronous_client_is_refused(cp):
    async def ask():
        async with (
            distributed.LocalCluster(asynchronous=True, **NO_WORKERS) as cluster,
            distributed.Client(cluster, asynchronous=True) as client,
        ):
            gpumagic.snapshot(client=client)

    with pytest.raises(gpumagic.GpuMagicError, match="client is asynchronous"):
        asyncio.run(ask())


def test_a_cluster_with_no_workers_says_so(shell, client):
    for cell in ("%gpumem --dask", "%gpureset --dask", "%%gpumem --dask\npass"):
        assert shell.run(cell) == "Dask cluster · no workers\n"


@pytest.mark.parametrize("cell", ["%gpumem", "%gpureset", "%%gpumem\npass", "%gpumem why 1"])
def test_a_kernel_that_holds_nothing_points_to_the_cluster(shell, client, cell):
    assert "%gpumem --dask" in shell.run(cell)
    client.close()
    assert "--dask" not in shell.run(cell)
