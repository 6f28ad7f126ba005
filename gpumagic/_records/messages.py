"""What a record says in words: a code with its arguments. `_render/messages.py` has the wording."""

from enum import Enum, auto
from functools import partial
from typing import Any, Self


class Code(Enum):
    NOTHING = auto()
    NAME = auto()  # just a name or a label, as `text`
    ON_A_CLUSTER = auto()  # another `message`, about a Dask worker

    # What a row is.
    HOLDER = auto()
    ARRAYS = auto()
    CONTAINER = auto()
    LOCALS = auto()
    STILL_HELD_BY = auto()
    IN_A_CYCLE = auto()
    GRADIENT_CYCLE = auto()
    HELD_BY_COMPILED_CODE = auto()
    IN_A_CLOSURE = auto()
    DEFAULT_ARGUMENT = auto()
    HOOK = auto()
    FUNCTION_CACHE = auto()
    STORED_EXCEPTION = auto()
    SUSPENDED_FRAME = auto()
    CLASS_ATTRIBUTE = auto()
    KEPT_FOR_A_THREAD = auto()
    CONTEXT_VARIABLE = auto()
    MODULE_GLOBAL = auto()
    RUNNING_LOCAL = auto()
    SAVED_FOR_BACKWARD = auto()
    AND_MORE = auto()
    BLOCK_ROUNDING = auto()
    REMADE_WHEN_NEEDED = auto()
    HOLDER_NOT_FOUND = auto()
    SET_ASIDE_FOR_GRAPHS = auto()
    SET_ASIDE_PRIVATELY = auto()
    POOL_IN_USE = auto()
    PINNED_BY = auto()
    NOT_IN_THE_DRIVERS_FIGURE = auto()
    STACK_PER_THREAD = auto()
    OUTSIDE_THE_POOLS = auto()
    FREE_OR_UNNAMED = auto()
    TENSORS_UNKNOWN = auto()
    TASK_RESULTS = auto()
    UNHELD_TASK_RESULTS = auto()
    KEPT_FOR_REUSE = auto()
    NATIVE_ALLOCATIONS = auto()

    # Advice.
    RESET_FREES = auto()
    RESET_DROPS = auto()
    RESET_KEEPS_SMALL_OUTPUTS = auto()
    RESET_FREES_STACK = auto()
    COMPACT = auto()
    ONLY_REUSABLE = auto()
    DELETE_GRAPHS = auto()
    DELETE_POOL = auto()
    RESET_COMPILER = auto()
    SEARCH_FURTHER = auto()
    TRACE_LINES = auto()
    WAIT_FOR_THREADS = auto()
    DETACH = auto()
    NO_GRAD = auto()
    COPY_VIEW = auto()
    DELETE_DERIVED = auto()
    REMOVE_HOOK = auto()
    CLEAR_FUNCTION_CACHE = auto()
    FREED_WITH = auto()
    KEEP_ERROR_TEXT = auto()
    CLOSE_GENERATOR = auto()
    CLEAR_ATTRIBUTE = auto()
    CLEAR_GLOBAL = auto()
    SET_CONTEXT_VARIABLE = auto()
    FREED_WITH_THREAD = auto()
    FREED_ON_RETURN = auto()
    JAX_PREALLOCATES = auto()
    JAX_NEVER_SHRINKS = auto()
    RMM_NEVER_SHRINKS = auto()
    FREED_WITH_TASKS = auto()
    DELETE_OUTPUT = auto()
    FREED_BY_NEXT_ERROR = auto()

    # Why a reset skipped something.
    GRAPH_MAY_USE = auto()
    THREADS_MAY_USE = auto()
    TASK_MAY_USE = auto()
    STACK_MAY_BE_CHOSEN = auto()
    HELD_ELSEWHERE = auto()
    CANNOT_MOVE = auto()
    POINTER_IS_HELD = auto()
    MEMORY_IS_HELD = auto()
    ADDRESS_IS_HELD = auto()
    ADDRESS_IS_WRAPPED = auto()
    EXPORTED = auto()
    READ_BY_TEXTURE = auto()
    SHARED_WITH_LIBRARY = auto()
    SHARED_OR_BORROWED = auto()
    IN_A_PRIVATE_POOL = auto()
    USED_BY_COMPILED_CODE = auto()
    ON_AN_EXTERNAL_STREAM = auto()
    COMPILED_INTO_A_KERNEL = auto()
    MAY_HOLD_ANY_ADDRESS = auto()
    NOT_MOVABLE = auto()
    NO_ROOM = auto()
    POOL_IS_KEPT = auto()

    # Notes.
    FATAL_ERROR = auto()
    FIGURES_UNKNOWN = auto()
    NO_PROCESS_FIGURE = auto()
    NO_DEVICE_FIGURE = auto()
    DRIVER_COUNTS_LESS = auto()
    SEARCH_LIMIT = auto()
    MORE_HOLDERS_POSSIBLE = auto()
    UNSEEN_REFERENCE = auto()
    GRAPHS_UNREAD = auto()
    NOT_READ_BESIDE_THREADS = auto()
    UNCOUNTED = auto()
    TENSORFLOW_POOL = auto()
    RMM_POOL_UNKNOWN = auto()
    ROW_SUMMARY = auto()
    TEMPORARY_RESULT = auto()
    BY_OLD_ADDRESSES = auto()
    ALREADY_FREED = auto()
    IS_OFFLOADED = auto()
    LINES_INCOMPLETE = auto()
    NATIVE_UNAVAILABLE = auto()
    NATIVE_LIMIT = auto()
    NATIVE_MAY_LIST_POOLS = auto()
    ABOUT_WORKERS = auto()
    TASKS_RUNNING = auto()
    NOT_COMPUTED_YET = auto()
    ERRORS_WERE_CAUGHT = auto()
    NOT_TRACED = auto()
    COMPILED_CODE = auto()

    # What would lower a peak.
    FIT_THE_BATCH = auto()
    CHECKPOINT_ACTIVATIONS = auto()
    CLEAR_GRADIENTS_FIRST = auto()
    FUSE_THE_OPTIMISER = auto()
    USE_NO_GRAD = auto()
    PASSES_PILE_UP = auto()
    WORK_IN_PIECES = auto()
    OFFLOAD_THE_STATE = auto()

    # Why an allocation failed.
    OTHERS_FILL_THE_GPU = auto()
    LARGER_THAN_THE_GPU = auto()
    POOL_LIMIT = auto()
    OTHER_PROCESSES = auto()
    OLD_VALUE_ALIVE = auto()
    WORK_IN_PLACE = auto()
    DELETE_FIRST = auto()
    RESET_FIRST = auto()
    LEFTOVERS = auto()
    FRAGMENTATION = auto()
    OTHER_LIBRARYS_CACHE = auto()
    USED_OUTSIDE_OUR_POOLS = auto()
    TWO_STEPS = auto()
    GRAPHS_ARE_KEPT = auto()
    ENOUGH_FOR_THE_REQUEST = auto()
    DOES_NOT_FIT = auto()
    PASS_DOES_NOT_FIT = auto()
    OFFLOADING_IS_ENOUGH = auto()


class Message(str):
    """Code reads its `code` and `arguments`. To users it is its English text, in which commands are in backticks."""

    code: Code
    arguments: dict[str, Any]

    def __new__(cls, code: Code, /, **arguments: Any) -> Self:
        text = ""
        if code is not Code.NOTHING:
            from gpumagic._render.messages import word

            text = word(code, arguments)
        message = super().__new__(cls, text)
        message.code = code
        message.arguments = arguments
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Message, self.code, **self.arguments), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


NOTHING = Message(Code.NOTHING)
