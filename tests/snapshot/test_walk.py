"""From variables to allocations, on the simulated GPU."""

import asyncio
import collections
import dataclasses
import functools
import gc
import sys
import threading
import types
import weakref
from unittest import mock

import numpy
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpumagic
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import all_objects
from gpumagic._heap.roots import ScriptNamespace
from gpumagic._reset.run import run_reset
from gpumagic._setup.runtime import this_runtime
from gpumagic._simulator.driver import this_pool
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker
from tests.support.ledgers import holders, ledger_of, paths, sizes

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Plain:
    value: object

    def method(self):
        return self.value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def object_array(value):
    array = numpy.empty(3, object)
    array[1] = value
    return array


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda a: [0, a], "x[1]"),
        (lambda a: {"w": (a,)}, "x['w'][0]"),
        (lambda a: {(1, "b"): a}, "x[(1, 'b')]"),
        (lambda a: {Plain: a}, "x[<type>]"),
        (lambda a: collections.deque([a]), "x[0]"),
        (lambda a: collections.OrderedDict(k=a), "x['k']"),
        (lambda a: collections.UserDict(k=a), "x.data['k']"),
        (lambda a: Pair(0, a), "x.right"),
        (lambda a: Plain(Slotted(a)), "x.value.value"),
        (lambda a: types.SimpleNamespace(field=a), "x.field"),
        (lambda a: {Slotted(a)}, "x.<member>.value"),
        (lambda a: Plain(a).method, "x.__self__.value"),
        (lambda a: functools.partial(print, a), "x.args[0]"),
        (object_array, "x.flat[1]"),
    ],
)
def test_any_holder_is_found_and_spelled(mib, wrap, path):
    variables = {"x": wrap(mib(4))}
    assert sizes(variables) == {"x": 4}
    assert paths(variables) == {path}


def test_views_and_aliases_count_once_under_the_nearest_name(mib):
    whole = mib(8)
    rows = holders({"head": whole[:4], "box": [whole], "whole": whole, "alias": whole})
    assert list(rows) == ["whole"]
    assert set(rows["whole"].also_held_by) == {"head", "box", "alias"}
    assert not rows["whole"].advice


def test_a_variable_inside_another_keeps_its_own_arrays(mib):
    inner = Plain(mib(4))
    rows = holders({"outer": {"inner": inner, "own": mib(2)}, "inner": inner, "outermost": None})
    assert {name: row.size_bytes >> 20 for name, row in rows.items()} == {"inner": 4, "outer": 2}
    assert rows["inner"].also_held_by == ("outer",)


def test_views_that_cover_their_base_get_no_advice(mib):
    whole = mib(8)
    variables = {"halves": [whole[: 2**22], whole[2**22 :]]}
    del whole
    assert not holders(variables)["halves"].advice


def test_looking_runs_none_of_the_users_code(mib):
    calls = []

    class Meta(type):
        def __hash__(cls):
            calls.append("class hash")
            return 1

        def __getattribute__(cls, name):
            calls.append(f"class {name}")
            return super().__getattribute__(name)

    class Spy(list, metaclass=Meta):
        def __getattribute__(self, name):
            calls.append(name)
            raise RuntimeError

        def note(self, *_):
            calls.append("a special method")
            raise RuntimeError

        __repr__ = __len__ = __iter__ = __bool__ = __eq__ = __getitem__ = note
        __hash__ = object.__hash__
        __class__ = __dict__ = property(note)

    spy = Spy([mib(2)])
    variables = {"spy": spy, "keyed": {spy: mib(4)}, "mock": mock.MagicMock(), "dead": weakref.proxy(Plain(0))}
    calls.clear()
    assert sizes(variables) == {"spy": 2, "keyed": 4}
    assert calls == []


def test_looking_keeps_no_reference_and_collects_nothing(mib):
    collections_seen = []

    def note(phase, info):
        collections_seen.append(info)

    gc.callbacks.append(note)
    gc.disable()
    try:
        box = Plain([mib(1) for _ in range(3)])
        gone = weakref.ref(box)
        with gpumagic.measure(lines=True) as measured:
            snapshot = gpumagic.snapshot()
            del box
            assert gone() is None
    finally:
        gc.enable()
        gc.callbacks.remove(note)
    assert collections_seen == []
    assert snapshot.gpus[0].rows[0].name == measured.report.gpus[0].changes[0].name == "box"


def test_arrays_behind_large_host_data_are_found(mib):
    numbers = [1.5] * 100_000
    numbers[50_000] = mib(2)
    deep = mib(4)
    for _ in range(2_000):
        deep = [deep]
    assert sizes({"numbers": numbers, "deep": deep}) == {"numbers": 2, "deep": 4}
    assert sizes({"numbers": numbers[40_000:60_000]}, quick=True) == {"numbers": 2, "unnamed in simulated": 4}


def test_a_container_of_arrays_does_not_count_against_the_limit(mib):
    this_runtime().settings.walk_limit = 1_000
    whole = mib(6)
    variables = {"views": [*(whole[n : n + 1] for n in range(6_000)), mib(2)]}
    assert sizes(variables, quick=True) == {"views": 8}


def test_a_pools_rounding_is_not_taken_for_a_view(cp, monkeypatch):
    monkeypatch.setattr("gpumagic._snapshot.holder_rows._WASTE_WORTH_TELLING", 0)
    assert not holders({"scalars": [cp.empty(1) for _ in range(8)]})["scalars"].advice


@pytest.mark.parametrize(("quick", "limit"), [(False, "10,000"), (True, "1,000")])
def test_past_the_limit_the_totals_stay_right(mib, quick, limit):
    this_runtime().settings.walk_limit = 10_000
    variables = {"numbers": [*[1.5] * 50_000, mib(2), *[1.5] * 50_000], "plain": mib(4)}
    ledger = ledger_of(variables, quick)
    assert [(row.part, row.size_bytes >> 20) for row in ledger.rows[:2]] == [("variable", 4), ("unnamed", 2)]
    assert f"limit of {limit} objects" in ledger.notes[0]


def test_a_container_that_another_thread_changes(mib):
    variables, done = {"busy": {"kept": [mib(2)]}}, threading.Event()

    def churn():
        while not done.is_set():
            variables["busy"].update((n, [n]) for n in range(100))
            for n in range(100):
                del variables["busy"][n]

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert all(sizes(variables) == {"busy": 2} for _ in range(10))
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    arrays=st.lists(st.integers(1, 8), min_size=1, max_size=6),
    edges=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 11), st.booleans()), max_size=14),
    doomed=st.sets(st.integers(0, 3), min_size=1),
)
def test_each_byte_counts_once_and_a_forecast_is_what_deleting_frees(cp, arrays, edges, doomed):
    def build():
        made, nodes = [cp.empty(size * 2**17, "u1") for size in arrays], [[] for _ in range(6)]
        for parent, child, as_view in edges:
            array = made[child % len(made)]
            nodes[parent].append(nodes[child - 6] if child >= 6 else array[3:9] if as_view else array)
        return {f"v{index}": node for index, node in enumerate(nodes[:4])}

    variables = build()
    gc.collect()
    live = this_pool().live_bytes
    assert sum(row.size_bytes for row in holders(variables).values() if row.part == "variable") == live
    names = tuple(f"v{index}" for index in doomed)
    (forecast,) = run_reset(this_runtime(), ScriptNamespace(variables), Request(names, dry_run=True)).gpus
    (result,) = run_reset(this_runtime(), ScriptNamespace(variables), Request(names)).gpus
    assert forecast.freed_bytes == result.freed_bytes == result.before_bytes - result.after_bytes
    assert forecast.still_held.live_bytes == this_pool().live_bytes


def test_the_whole_heap_can_be_read_after_asyncio_has_recycled_an_iterator():
    """Where Python has the fault, getting this wrong makes the collection loop for good."""
    loop = asyncio.new_event_loop()
    iter(loop.create_future())
    loop.close()
    objects = all_objects()
    assert not any(listed is sys.modules["_asyncio"] for listed in objects)
    gc.get_referents(*objects)
    del objects
    gc.collect()


@pytest.mark.parametrize("count", [500, 501, 1_201])
def test_every_array_of_a_long_list_is_counted(cp, count):
    variables = {"many": [cp.empty(2**10, "u1") for _ in range(count)]}
    assert holders(variables)["many"].size_bytes == count * 2**10


def test_an_object_array_shows_an_item_that_the_collector_does_not_track():
    objects = numpy.empty(2, object)
    objects[1] = wanted = bytearray(3)
    walked = Walker([TypeMatcher((bytearray,))], Reach.EVERYTHING, 1000).walk([objects])
    assert [span.array for span in walked.spans] == [wanted]


def test_a_backtick_in_a_key_is_spelled_so_that_it_begins_no_command(mib):
    variables = {"table": {"a`b": mib(1)}}
    (path,) = paths(variables)
    assert "`" not in path
    assert eval(path, variables) is variables["table"]["a`b"]
