"""What the source around a failed line shows. The line is the one that calls `here`."""

import linecache
from itertools import count
from textwrap import dedent

import pytest

from gpumagic._oom.source import writes_of

NUMBERS = count()


def read(source):
    source = dedent(source)
    filename = f"<cell {next(NUMBERS)}>"
    lines = source.splitlines(keepends=True)
    linecache.cache[filename] = len(source), None, lines, filename
    line = next(number for number, text in enumerate(lines, 1) if "here(" in text)
    return writes_of(compile(source, filename, "exec"), line)


@pytest.mark.parametrize(
    ("source", "growing"),
    [
        ("for x in xs: kept.append(here(x))", {"kept"}),
        ("while True:\n total += here()\n table[key] = 1", {"total", "table"}),
        ("for x in xs: total = total + here(x)", {"total"}),
        ("for block in blocks: x = x + here(x)", set()),
        ("for x in xs: kept.append(x)\nhere()", set()),
        ("kept = [here(x) for x in xs]", set()),
    ],
)
def test_only_a_running_loop_makes_something_grow(source, growing):
    assert read(source).growing == growing


@pytest.mark.parametrize(
    ("source", "follows"),
    [
        ("here().backward()", True),
        ("for x in xs:\n loss = here(x)\n loss.backward()", True),
        ("for x in xs: loss += here(x)\nloss.backward()", True),
        ("for epoch in epochs:\n for x in xs: loss.backward()\n here()", False),
        ("here()\nfor x in xs: loss.backward()", False),
    ],
)
def test_a_backward_pass_follows_only_in_the_same_pass(source, follows):
    assert read(source).leads_to_backward is follows


@pytest.mark.parametrize(
    ("body", "carried"),
    [
        ("out, state = here(x, state); out.backward(retain_graph=True)", {"state"}),
        ("state = state.detach(); out, state = here(x, state); out.backward(retain_graph=True)", set()),
        ("x = x.cuda(); here(x).backward(retain_graph=True)", set()),
        ("out, state = here(x, repackage(state)); out.backward()", set()),
    ],
)
def test_a_state_that_is_never_detached(body, carried):
    assert read(f"for x in xs: {body}").carried == carried
