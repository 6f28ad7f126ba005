"""Objects that misbehave, and containers that change while they are walked."""

import collections
import gc
import itertools
import sys
import types
import weakref
from unittest import mock

import numpy
import pytest

import gpumagic
from gpumagic._libraries.imported import ADAPTERS, ImportedLibraries
from gpumagic._snapshot.walk import Reach, Walker
from tests.support.steps import at_each_step

HOSTILE = """
calls = []
def note(*_, **__):
    calls.append(__import__("traceback").format_stack(limit=3))
    raise RuntimeError("do not touch")
SPECIAL = "getattribute getattr repr str format len iter bool eq lt getitem contains dir index sizeof reversed"
def methods(): return {f"__{name}__": note for name in SPECIAL.split()}
class Meta(type): pass
def hostile(base, **more):
    return Meta("Hostile", (base,), {**methods(), "__hash__": object.__hash__, "__class__": property(note), **more})
def arm():
    for name, method in {**methods(), "__hash__": note, "__instancecheck__": note, "__subclasscheck__": note}.items():
        setattr(Meta, name, method)
"""
HOLDERS = [
    "x = hostile(object)(); x.kept = a",
    "x = hostile(object, __slots__=('kept',))(); x.kept = a",
    "x = hostile(object, kept=a)",
    "x = hostile(list)([a])",
    "x = hostile(list)([a] * 6000)",
    "x = hostile(tuple, _fields=hostile(tuple)(['kept']))([a])",
    "x = hostile(dict, keys=note, values=note, items=note, get=note)(kept=a)",
    "x = hostile(collections.deque)([a])",
    "x = hostile(frozenset)([functools.partial(print, a)])",
    "x = {hostile(str)('key'): a}",
    "x = {10**5000: a}",
    "x = hostile(Exception, args=property(note), __traceback__=property(note))(a)",
    "x = lambda kept=a: kept; x.__module__ = hostile(str)()",
    "x = numpy.empty(1, object); x[0] = a; x = x.view(hostile(numpy.ndarray)); type(x).__array_finalize__ = note",
    "x = sys.modules['hostile'] = hostile(types.ModuleType)('hostile'); x.kept = a",
    "x = mock.MagicMock(spec=cp.ndarray, kept=a)",
    "x = [a, weakref.proxy(set()), weakref.proxy(lambda: 0), weakref.ref(set()), cp.ndarray.__new__(cp.ndarray)]",
]


def test_hostile_holders_are_named_and_none_of_their_code_runs(shell):
    shell.run(f"import collections, functools, numpy, sys, types, weakref\nfrom unittest import mock\n{HOSTILE}")
    for number, holder in enumerate(HOLDERS):
        shell.run(f"a = mib(2); {holder}; x{number} = x; del a, x")
        assert shell.last_execution_succeeded, holder
    # With this array out of sight, every stage of the search runs.
    shell.run("sys.test_kept = mib(1); calls.clear(); arm()\n%gpumem on")
    names = [f"x{number}" for number in range(len(HOLDERS))]
    try:
        commands = ["b = mib(1)", "%%gpumem\npass", f"%gpumem why [{', '.join(names)}]"]
        for command in (*commands, f"%gpureset --dry-run {' '.join(names)}"):
            assert "could not" not in shell.run(command)
            assert shell.last_execution_succeeded, command
        rows = {row.name: row.size_bytes >> 20 for row in gpumagic.snapshot().gpus[0].rows}
    finally:
        del sys.test_kept, sys.modules["hostile"]
        meta = shell.user_ns["Meta"]
        for name in list(vars(meta)):
            if vars(meta)[name] is shell.user_ns["note"]:
                delattr(meta, name)
    assert shell.user_ns["calls"] == []
    assert [name for name in names if rows.get(name) != 2] == ["x14"]
    assert rows["hostile.kept"] == 2


def test_hostile_subclasses_of_cupys_array(cupy_kernel):
    cupy_kernel.run(HOSTILE)
    cupy_kernel.run("""
        plain = type("Plain", (cp.ndarray,), {})((MIB,), "u1")
        slotted = type("Slotted", (cp.ndarray,), {"__slots__": ("kept",)})((MIB,), "u1")
        plain.kept, slotted.kept = cp.empty(MIB, "u1"), cp.empty(3 * MIB, "u1")
        for name, method in {**methods(), "data": property(note), "nbytes": property(note)}.items():
            setattr(type(plain), name, method), setattr(type(slotted), name, method)
    """)
    assert (cupy_kernel.mib("plain"), cupy_kernel.mib("slotted")) == (2, 4)
    assert {item["path"] for item in cupy_kernel.rows()["plain"]["items"]} == {"plain", "plain.kept"}
    assert cupy_kernel.value("calls") == []


@pytest.mark.parametrize(
    "make",
    [mock.MagicMock, lambda: None, lambda: types.ModuleType("empty"), lambda: weakref.proxy(set())],
    ids=["a mock", "a blocked import", "an empty module", "a dead proxy"],
)
def test_a_stand_in_for_a_library_is_not_taken_for_it(mib, make):
    variables = {"f": (lambda kept: lambda: kept)(mib(2))}
    with mock.patch.dict(sys.modules, dict.fromkeys([*ADAPTERS, "numpy"], make())):
        assert ImportedLibraries()() == []
        assert Walker([], Reach.USER_CODE, 1000).walk([variables]).seen >= {id(variables["f"].__closure__[0])}


class Box:
    pass


def test_containers_that_change_at_every_step(shell, mib):
    """Another thread can run between any two steps, so this is the worst that one could do."""
    tables = {n: n for n in range(6_000)}, {"kept": mib(1)}, collections.OrderedDict(kept=mib(1))
    queues = collections.deque(range(6_000)), collections.deque([mib(1)]), [mib(1)]
    members, box, cells = set(range(6_000)), Box(), numpy.empty(2, object)
    box.kept, cells[0], turns = mib(1), mib(1), itertools.count()
    names = shell.user_ns
    names["busy"] = [tables, queues, members, box, cells]

    def change(_):
        is_growing = next(turns) % 4 < 2
        for table in (*tables, vars(box), names, names["Out"]):
            key = 10**6 if table is names["Out"] else "extra"
            table.pop(key) if key in table else table.update({key: []})
        for queue in queues:
            queue.append([]) if is_growing else queue.pop()
        members.symmetric_difference_update({-1})

    for command, words in [("%gpumem", "6 MiB  busy"), ("%gpumem why busy", "busy · 6 MiB")]:
        with at_each_step(change):
            shown = shell.run(command)
        assert words in shown


@pytest.mark.slow
@pytest.mark.parametrize("command", ["%gpumem", "%gpumem why moving", "%%gpumem\npass", "%gpureset --dry-run moving"])
def test_an_array_that_moves_at_every_step(shell, mib, command):
    """Every chain is cut as soon as it has been walked."""
    moving = shell.user_ns["moving"] = [{"slot": Box()}]
    moving[0]["slot"].kept = mib(2)
    shell.run("1")
    turns = itertools.count()

    def move(_):
        if next(turns) % 7 == 0:
            box, old = Box(), moving[0].pop("slot")
            box.kept = vars(old).pop("kept")
            moving[0] = {"slot": box}

    gc.collect()
    with at_each_step(move):
        shown = shell.run(command)
    assert shell.last_execution_succeeded, shown
    assert "could not" not in shown
    (ledger,) = gpumagic.snapshot().gpus
    assert (ledger.rows[0].name, ledger.live_bytes) == ("moving", 2 * 2**20)
