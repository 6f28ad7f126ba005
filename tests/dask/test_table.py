"""Clusters too large to start, from made-up answers."""

import json
import re
from html import unescape

import pytest

pytest.importorskip("distributed")

from gpumagic._dask.cluster import Cluster
from gpumagic._dask.holders import ResultOwners
from gpumagic._dask.messages import Reply
from gpumagic._dask.transport import WorkerId
from gpumagic._records.devices import DeviceMemory, Gpu, Host
from gpumagic._records.ledger import Ledger, Row, Snapshot

GIB = 2**30


def answer_of(number, gib, variable="frame", prefix="read-parquet", per_gpu=1):
    card = number // per_gpu
    gpu = Gpu(card % 8, f"GPU-{card}", "NVIDIA H100", cuda_index=0)
    rows = (Row("variable", "variable", variable, gib * GIB), Row("outside", "outside", "outside the pools", GIB))
    memory = DeviceMemory(80 * GIB, (gib + 1) * GIB, (79 - gib) * GIB)
    result = Snapshot((Ledger(gpu, (gib + 1) * GIB, gib * GIB, rows, memory, ()),), Host(0, 0))
    return Reply("ok", "", result, str(number), number, prefixes={("variable", variable): frozenset([prefix])})


def snapshot_of(answers, top=10):
    class Answered(Cluster):
        def __init__(self):
            pass

        def ask(self, verb):
            return answers, ResultOwners({}, {}, ())

    return Answered().snapshot(top)


def large_cluster():
    answers = {
        WorkerId(f"tcp://{number}", str(number), f"10.0.0.{number // 8}"): answer_of(number, 10 + number % 3)
        for number in range(256)
    }
    members = list(answers)
    answers[members[77]] = answer_of(77, 60)
    answers[members[5]] = Reply("timed_out", "did not answer in 30 s")
    answers |= dict.fromkeys(members[216:], Reply("no_gpumagic", "has no gpumagic; install 0.1.0 there"))
    return answers


def test_256_workers_fit_on_a_screen_and_still_add_up():
    snapshot = snapshot_of(large_cluster())
    text = snapshot.to_text()
    lines = text.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 130
    assert "215 of 256 workers · 215 × NVIDIA H100 on 27 hosts" in lines[0]
    assert re.match(r" +10\.0\.0\.9 +5 +77 +61\.00 GiB .* stands out", lines[2])
    assert re.search(r"5 hosts +40 workers +has no gpumagic.* \(216, 217, 218 and 37 more\)", text)
    assert re.search(r"10\.0\.0\.0 +5 +did not answer", text)
    assert "205 more" in text
    assert "Most of the difference is frame." in text
    total = sum(worker.result.gpus[0].process_bytes for worker in snapshot.workers if worker.result)
    assert snapshot.usage.process_bytes == sum(host.usage.process_bytes for host in snapshot.hosts) == total
    assert sum(row.size_bytes for row in snapshot.rows) == total
    assert json.loads(json.dumps(snapshot.to_dict())) == snapshot.to_dict()


def test_html_folds_every_worker_away_and_top_lists_them():
    html = snapshot_of(large_cluster()).to_html()
    (folded,) = re.findall(r"All 256 workers</summary><pre[^>]*>(.*?)</pre>", html, re.DOTALL)
    assert (folded.count("GiB free"), folded.count("has no gpumagic")) == (215, 40)
    assert len(html) < 80_000
    assert snapshot_of(large_cluster(), top=215).to_text().count("GiB free") == 215


def test_workers_that_are_alike_have_no_standout_and_a_shared_gpu_has_one_total():
    snapshot = snapshot_of({WorkerId(str(n), str(n), "a"): answer_of(n, 10 + n % 2, per_gpu=2) for n in range(4)})
    assert snapshot.standout is None
    assert [gpu.usage.process_bytes // GIB for gpu in snapshot.hosts[0].gpus] == [23, 23]
    assert snapshot.to_text().count("GiB free") == 2


def test_names_stay_text():
    nasty = "<img src=x>\x1b\n"
    answers = {WorkerId(str(n), f"{nasty}{n}", nasty): answer_of(n, 50 if n else 1, nasty, nasty) for n in range(20)}
    answers[WorkerId("x", nasty, nasty)] = Reply("failed", nasty)
    snapshot = snapshot_of(answers)
    assert "<img" not in snapshot.to_html()
    assert "<img src=x>" in unescape(snapshot.to_html())
    assert "\x1b" not in snapshot.to_text()
