"""Random graphs of objects around arrays and views. It is imported inside kernels."""

import collections
import functools
import gc
import random
import sys
import types

import numpy

NAMES = [f"v{number}" for number in range(5)]
UNIT = 2**17  # large enough for the search for hidden holders to start


class Box:
    def method(self):
        return self


class Slotted:
    __slots__ = ("content",)


def _attribute(cls, content):
    holder = cls()
    holder.content = content
    return holder


def _object_array(content):
    array = numpy.empty(2, object)
    array[1] = content
    return array


def _suspended(content):
    yield content


# Each makes a holder of a list, which is filled later, so that there can be cycles. The collector cannot free
# one that passes through a NumPy array, so those hold only arrays.
HOLDERS = [
    lambda content: content,
    lambda content: (0, content),
    lambda content: {"key": content},
    lambda content: collections.deque([content]),
    lambda content: {_attribute(Box, content)},
    lambda content: _attribute(Slotted, content),
    lambda content: _attribute(Box, content).method,
    lambda content: functools.partial(print, content),
    lambda content: lambda: content,
    lambda content: lambda kept=content: kept,
    lambda content: type("Kind", (), {"content": content, "__module__": "__main__"}),
    _suspended,
    ValueError,
]


def build(seed, cp, variables):
    """Puts a graph under `NAMES`, and sometimes a part of it into a module and a part into garbage."""
    chance = random.Random(seed)
    arrays = [cp.empty(chance.randint(1, 8) * UNIT, "u1") for _ in range(chance.randint(1, 7))]

    def piece():
        array = chance.choice(arrays)
        start = chance.randrange(array.size)
        view = chance.choice([array, array, array[start:], array[start : start + 1], array[::-3], array[2:][:4]])
        return {"cells": _object_array(view)} if chance.random() < 0.1 else view

    contents = [[] for _ in range(8)]
    holders = [chance.choice(HOLDERS)(content) for content in contents]
    for content in contents:
        content += [chance.choice(holders) if chance.random() < 0.4 else piece() for _ in range(chance.randint(0, 3))]
    for name in NAMES:
        variables[name] = chance.choice(holders) if chance.random() < 0.7 else piece()
    library = sys.modules["graph_library"] = types.ModuleType("graph_library")
    if chance.random() < 0.3:
        library.kept = chance.choice(holders)


def clear(variables):
    for name in NAMES:
        variables.pop(name, None)
    sys.modules.pop("graph_library", None)
    gc.collect()
