"""The kinds and roles that records name. Code that only needs these need not load the records, which is slow."""

from enum import StrEnum, auto
from typing import Literal

Part = Literal["variable", "hidden", "unnamed", "cache", "outside"]
Method = Literal["exact", "sampled"]


class Kind(StrEnum):
    """What a row of the ledger is, or a step of a reset acts on. It is finer than the row's part."""

    VARIABLE = auto()
    OUTPUT = auto()
    TRACEBACK = auto()
    GARBAGE = auto()
    FFT_PLANS = auto()
    WORKSPACES = auto()
    CLOSURE = auto()
    DEFAULT_ARGUMENT = auto()
    GENERATOR = auto()
    FUNCTION_CACHE = auto()
    CLASS_ATTRIBUTE = auto()
    HOOK = auto()
    EXCEPTION = auto()
    MODULE = auto()
    THREAD = auto()
    NATIVE = auto()
    ROUNDING = auto()
    LIBRARY = auto()
    TASK = auto()
    UNNAMED = auto()
    CACHE = auto()
    STUCK = auto()
    GRAPH_POOL = auto()
    OUTSIDE = auto()
    STACK = auto()
    HEADROOM = auto()
    MANAGED = auto()
    REST = auto()  # the panel's sum of the rows that it leaves out
    # Only in a reset.
    BUSY = auto()
    COMPACT = auto()
    CONTEXT = auto()

    __repr__ = str.__repr__


class Role(StrEnum):
    """What a holder keeps an array for."""

    NONE = ""
    WEIGHTS = auto()
    FROZEN_WEIGHTS = "frozen weights"  # only `why` tells them from the others
    GRADIENTS = auto()
    BUFFERS = auto()
    AUTOGRAD_GRAPH = "autograd graph"
    BASE = auto()  # it is only there because a view was taken of it
    # For the rest of an optimiser, an array with attributes, and any other holder.
    STATE = auto()
    ITSELF = auto()
    OTHER = auto()

    __repr__ = str.__repr__


class Phase(StrEnum):
    """The part of a training step."""

    NONE = ""
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMISER = auto()

    __repr__ = str.__repr__


class PeakRole(StrEnum):
    """What a part of the peak is for. A timeline stacks them in this order, the longest lived first."""

    WEIGHTS = auto()
    OPTIMISER_STATE = "optimiser state"
    WORKSPACES = auto()
    UNNAMED = auto()
    VARIABLES = "other variables"
    KV_CACHE = "KV cache"
    GRADIENTS = auto()
    ACTIVATIONS = auto()
    TEMPORARIES = auto()

    __repr__ = str.__repr__
