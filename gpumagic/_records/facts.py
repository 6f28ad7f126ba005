"""What is known about some work that needs too much GPU memory. The diagnosis reads nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._records.ledger import Row
from gpumagic._records.messages import NOTHING, Message

LARGE_VOCABULARY = 8000
HALF_TYPES = ("float16", "bfloat16")
OF_A_PASS = (PeakRole.ACTIVATIONS, PeakRole.TEMPORARIES, PeakRole.KV_CACHE)


class ArrayInfo(NamedTuple):
    """An array's type and shape."""

    dtype: str
    shape: tuple[int, ...]
    item_bytes: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class Use(Enum):
    """What an allocation is for, where that is known more closely than its role."""

    NONE = auto()
    SCORES = auto()  # attention's matrix of length × length
    LOGITS = auto()  # with their copies in the loss
    NORM = auto()  # the input of a norm that is written out, which models compute in float32
    WEIGHT_COPY = auto()  # in a narrower type, made by autocast
    ALL_WEIGHTS = auto()  # an optimiser's temporary for updating all weights at once
    CONVOLUTION = auto()  # cuDNN's workspace
    COMPILED = auto()  # the temporaries of a compiled function
    LEFTOVER = auto()  # from earlier cells; a reset frees it
    OLD_VALUE = auto()  # of the variable that was being assigned
    SECOND_WEIGHTS = auto()
    KEPT_GRAPH = auto()  # an autograd graph that a variable keeps
    GROWING = auto()
    MOVABLE = auto()  # a variable's, which can be offloaded


UNBOUNDED = (Use.GROWING, Use.KEPT_GRAPH)  # a loop may go on adding to these


class Allocation(NamedTuple):
    """Some memory, and when the work has it. Times only give an order, and the end is included."""

    start: int
    end: int
    size: int
    role: PeakRole
    use: Use = Use.NONE
    holder: str = ""
    array: ArrayInfo | None = None
    is_new: bool = False  # the work makes it
    is_guess: bool = False  # it only serves to choose remedies, and is in no figure that is shown
    layer: int | None = None  # the call of a repeated block that makes it
    is_layer_output: bool = False
    is_for_backward: bool = False  # a backward pass reads it
    is_needless: bool = False  # that pass is only for weights that no optimiser has
    end_without_graph: int | None = None  # set where autograd may be what keeps it
    autocast_share: float | None = None  # what mixed precision would make of its size


@dataclass(frozen=True)
class Blocks:
    """A model's repeated blocks."""

    paths: tuple[str, ...]  # of their containers within the model, such as ".model.layers"
    class_name: str
    count: int
    is_uniform: bool  # each keeps about as much as the others
    segments: int = 0  # where they are the plain layers of one `Sequential`: into how many runs to cut it
    has_repeats: bool = False  # one layer is in it twice
    changes_input: bool = False  # a block begins with a layer that works in place


@dataclass(frozen=True)
class Model:
    name: str
    dtype: str
    weights_bytes: int
    trainable_bytes: int
    is_global: bool = True  # its name is an expression that a cell can use
    blocks: Blocks | None = None
    is_in_eval_mode: bool = False
    has_checkpointing: bool = False  # it is switched on, whether or not it takes effect
    recomputes: bool = False  # it does take effect, or the user's own code does it
    has_sequence_first: bool = False  # some layer's batch is its second dimension
    has_batch_norm: bool = False
    has_convolutions: bool = False
    cast_bytes: int = 0  # of the weights, what autocast copies
    vocabulary: int = 0
    takes_tokens: bool = False
    # For a model of the transformers package.
    can_enable_checkpointing: bool = False
    can_switch_attention: bool = False
    is_causal_lm: bool = False


@dataclass(frozen=True)
class Optimiser:
    name: str
    class_name: str
    weights_bytes: int
    state_bytes: int | None  # once it has all of it
    temporary_bytes: int = 0  # what its step takes
    is_global: bool = True
    can_fuse: bool = False
    is_half_made: bool = False


class Framework(Enum):
    NONE = auto()
    TRAINER = auto()
    LIGHTNING = auto()


@dataclass(frozen=True)
class Loop:
    """What runs the model."""

    framework: Framework = Framework.NONE
    batch_size: int | None = None
    accumulation: int = 1
    has_backward: bool = False
    builds_graph: bool = False
    is_recomputing: bool = False
    is_evaluating: bool = False  # in the framework's own loop for that
    is_generating: bool = False
    is_loading: bool = False  # a checkpoint
    tries_convolutions: bool = False  # `cudnn.benchmark`
    has_bfloat16: bool = True
    caller: str = ""  # the user's function that runs the model


@dataclass(frozen=True)
class Request:
    """The allocation that failed."""

    size: int | None
    array: ArrayInfo | None = None  # what it probably was
    layer: int | None = None  # counted from 1
    stuck_bytes: int = 0  # free, but in partly used blocks
    would_fit: bool = False  # beside what was alive then, had those bytes been in one piece
    pinned_by: Message = NOTHING
    can_expand: bool = False
    can_compact: bool = False


@dataclass(frozen=True)
class Facts:
    library: str
    allocations: Sequence[Allocation]
    room_bytes: int | None  # the most that the work can have in use
    is_complete: bool = True  # False if the work may need more than the allocations that are no guesses
    is_measured: bool = False  # the allocations were traced, and not worked out
    phase: Phase = Phase.NONE
    request: Request | None = None
    model: Model | None = None
    optimiser: Optimiser | None = None
    loop: Loop = Loop()
    others_bytes: int = 0  # what other processes hold of what the work could use
    children_bytes: int = 0
    is_others_certain: bool = True
    other_cache: Row | None = None  # another library's largest, with the size that the work could use
    old_value_advice: Message = NOTHING
    can_offload: bool = True
    has_smallest_batch: bool = False
    used_positions: int | None = None  # of a KV cache
