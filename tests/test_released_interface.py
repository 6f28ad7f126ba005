"""What version 0.1.0 documented. Things may be added to the product, but nothing may be taken out of this file."""

import dataclasses
import inspect
import json
import pkgutil
import subprocess
import sys
import typing
from importlib import import_module

import pytest

import gpumagic
from gpumagic._ipython.panel import answer
from tests.kernels import MIB, kernel_environment

SIGNATURES = {
    "measure": "*, top=None, lines=False, native=False, budget=None, client=None",
    "snapshot": "*, top=None, client=None",
    "reset": (
        "*names, dry_run=False, keep_traceback=False, keep_outputs=False, stack=False, device=None, compact=False, "
        "context=False, force=False, client=None"
    ),
    "park": "",
    "resume": "",
    "history": "",
    "Monitor.__init__": "self, *, top=None, interval=0.5",
}
FLAGS = {
    "%%gpumem": "--top N; -o NAME; -q; --lines; --native; --repeat N; --budget SIZE; --dask; --client NAME",
    "%gpumem": "--top N; -o NAME; -q; --dask; --client NAME; on, off; why EXPR; history; watch; doctor",
    "%gpureset": (
        "NAME ...; --dry-run; --keep-traceback; --keep-outputs; --stack; --device N; --compact; --context; --force; "
        "--dask; --client NAME"
    ),
    "%gpupark": "%gpupark",
    "%%gpupark": "%%gpupark",
    "%gpuresume": "%gpuresume",
}
SETTINGS = {"top": 10, "walk_limit": 1_000_000, "sample_interval": 0.02, "history_length": 1000, "explain_oom": True}

ITEM = "path size_bytes detail"
GPU = "index uuid name mig_index cuda_index simulated"
MEMORY = "total_bytes used_bytes free_bytes"
HOST = "resident_bytes pinned_bytes"
HOLDER = "part kind name detail advice estimated also_held_by"
ROW = {f"{HOLDER} size_bytes": None, "items": ITEM}
CHANGE = {f"{HOLDER} status before_bytes after_bytes delta_bytes": None, "items": ITEM}
LEDGER = {
    "process_bytes live_bytes notes": None,
    "gpu": GPU,
    "rows": ROW,
    "memory": MEMORY,
    "other_processes": "pid name size_bytes",
}
BUDGET, STEP, SKIPPED = "budget_bytes exceeded exact", "kind name freed_bytes detail", "kind name reason"
USAGE = "process_bytes live_bytes cache_bytes delta_bytes peak_live_bytes peak_live_method freed_bytes"
CLUSTER = {
    "workers": "name address host state reason pid running_tasks result",
    "hosts": {
        "host": None,
        "usage": USAGE,
        "gpus": {"gpu usage memory other_processes": None, "shares": "worker usage"},
    },
    "usage": USAGE,
}
STANDOUT = "worker size_bytes median_bytes holder"
RECORDS = {
    "Snapshot": {"gpus": LEDGER, "host": HOST, "no_gpu_reason": None},
    "Report": {
        "gpus": {
            "gpu delta_bytes peak_live_bytes peak_live_method peak_process_bytes peak_process_method": None,
            "before after": LEDGER,
            "changes": CHANGE,
            "lines": {"number source allocated_bytes kept_bytes peak_bytes": None, "functions": ITEM},
        },
        "host_before host_after": HOST,
        "seconds notes no_gpu_reason": None,
        "native": "line source function count size_bytes unfreed_count unfreed_bytes",
        "repetition": {"runs warm_up_runs": None, "growth": {"place bytes_per_run": None, "holders": ITEM}},
        "budget": BUDGET,
    },
    "ResetReport": {
        "dry_run deleted_names dropped_outputs dropped_traceback pinned_freed_bytes seconds no_gpu_reason": None,
        "gpus": {
            "gpu before_bytes after_bytes freed_bytes": None,
            "steps": STEP,
            "skipped": SKIPPED,
            "still_held": LEDGER,
            "moved": ITEM,
            "restart": "kept_bytes native_bytes native_count lost_random_state copy_seconds forced_libraries cuda_lost",
        },
    },
    "ParkReport": {"parked host_bytes seconds no_gpu_reason": None, "gpus": "gpu before_bytes after_bytes"},
    "History": {
        "cells": (
            "execution_count source seconds host_bytes gpu process_bytes delta_bytes live_bytes growth_bytes "
            "peak_live_bytes peak_live_method growing_runs"
        )
    },
    "Explanation": {
        "subject size_bytes notes": None,
        "chains": "root kind path size_bytes detail advice",
        "conditions": "size_bytes roots",
    },
    "ClusterSnapshot": {**CLUSTER, "rows": {**ROW, "prefixes": None}, "standout": STANDOUT, "notes": None},
    "ClusterReport": {
        **CLUSTER,
        "changes": {**CHANGE, "prefixes": None},
        "budget": BUDGET,
        "seconds standout notes": None,
    },
    "ClusterReset": {
        **CLUSTER,
        "dry_run freed_bytes seconds": None,
        "steps": STEP,
        "skipped": f"{SKIPPED} workers",
        "still_held": ROW,
    },
    # The status route, and `gpumagic ps --json`.
    "Status": {
        "hostname driver_version age_seconds no_gpu_reason": None,
        "gpus": {
            "label": None,
            "gpu": GPU,
            "memory": MEMORY,
            "vitals": "utilization_percent temperature_celsius power_watts power_limit_watts",
            "processes": "pid size_bytes name user command kernel_id stopped orphaned end_command parked_bytes",
        },
        "kernels": "id execution_state notebooks idle_seconds is_local",
    },
}
KINDS = (
    "variable output traceback garbage fft_plans workspaces closure default_argument generator function_cache "
    "class_attribute hook exception module thread native rounding library unnamed cache stuck graph_pool outside stack "
    "managed task"
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_and_their_arguments(name):
    released = eval(f"lambda {SIGNATURES[name]}: None")
    now = inspect.signature(eval(name, {key: getattr(gpumagic, key) for key in gpumagic.__all__})).parameters
    for argument in inspect.signature(released).parameters.values():
        assert (now[argument.name].kind, now[argument.name].default) == (argument.kind, argument.default)
    added = now.keys() - inspect.signature(released).parameters.keys()
    assert all(now[one].default is not inspect.Parameter.empty for one in added)


def test_errors():
    assert issubclass(gpumagic.BudgetExceeded, gpumagic.GpuMagicError)
    assert issubclass(gpumagic.Refused, gpumagic.GpuMagicError)


def test_magics_flags_and_settings(shell):
    for magic, flags in FLAGS.items():
        function = shell.find_magic(magic.lstrip("%"), "cell" if magic.startswith("%%") else "line")
        assert [flag for flag in flags.split("; ") if flag not in function.__doc__] == [], magic
    magics = shell.magics_manager.registry["GpuMagics"]
    assert SETTINGS.items() <= {name: getattr(magics, name) for name in magics.traits(config=True)}.items()


def record_in(annotation):
    """The record class within a type such as `tuple[Row, ...] | None`."""
    if dataclasses.is_dataclass(cls := typing.get_origin(annotation) or annotation):
        return cls
    return next(filter(None, map(record_in, typing.get_args(annotation))), None)


def missing_fields(cls, released):
    types = typing.get_type_hints(cls)
    for names, inner in ({released: None} if isinstance(released, str) else released).items():
        for name in names.split():
            if name not in types:
                yield f"{cls.__name__}.{name}"
            elif inner:
                yield from missing_fields(record_in(types[name]), inner)


@pytest.mark.parametrize("name", RECORDS)
def test_record_fields(name):
    from gpumagic._records.base import Result

    for module in pkgutil.iter_modules(import_module("gpumagic._records").__path__):
        import_module(f"gpumagic._records.{module.name}")
    assert gpumagic.history().to_dict()["schema_version"] == 1
    assert gpumagic.history().to_text()
    (cls,) = (one for one in Result.__subclasses__() if one.__name__ == name)
    assert list(missing_fields(cls, RECORDS[name])) == []


def test_kinds():
    from gpumagic._records.kinds import Kind

    assert set(KINDS.split()) <= set(Kind)


def test_a_saved_tour_runs_on_the_simulated_gpu_and_gives_plain_data(tmp_path):
    program = (
        "from gpumagic._simulator import arrays as cp\n"
        "import gpumagic, json\n"
        "a = cp.ones(2**20, 'u1'); cp.empty(2**21, 'u1')\n"
        "data = gpumagic.snapshot().to_dict(); print(json.dumps([data, repr(data)]))"
    )
    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path)})
    data, spelled = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))
    assert spelled == repr(data)
    first, cache, _ = data["gpus"][0]["rows"]
    assert (first["name"], first["kind"], first["size_bytes"]) == ("a", "variable", MIB)
    assert (first["detail"], cache["advice"]) == ("simulated uint8 (1048576,)", "`%gpureset` gives this back")


def test_a_released_panel_is_answered(shell):
    def ask(action, **arguments):
        return json.loads(json.dumps(answer(shell, 1, action, arguments)))["value"]

    shell.run("a = mib(2)\nmib(4)")
    (ledger,) = ask("track")["ledgers"]
    assert ask("untrack") is None
    assert ledger.keys() >= {"uuid", "label", "process_bytes", "live_bytes", "rows", "notes"}
    assert ledger["rows"][0].keys() >= {*HOLDER.split(), "size_bytes"}
    preview = ask("preview")
    assert (preview["dry_run"], preview["losses"]["outputs"], preview["losses"]["traceback"]) == (
        True,
        ["Out[2]"],
        False,
    )
    (gpu,) = ask("reclaim", accepted=preview["losses"])["gpus"]
    assert (gpu["freed_bytes"], gpu["skipped"], gpu["steps"][0]["name"]) == (4 * MIB, [], "Out[2]")
    assert [ask(action)["no_gpu_reason"] for action in ("park", "resume")] == ["", ""]
    assert "another version" in answer(shell, 2, "track", {})["error"]
