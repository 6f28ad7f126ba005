"""The private parts of IPython and ipykernel that the extension relies on, and a check that they are there.

A name that is added to the code here belongs in the check too.
"""

import ast
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, islice, repeat
from operator import is_not
from traceback import walk_stack
from types import CodeType, FrameType, TracebackType
from typing import Any

import IPython
from IPython.core.interactiveshell import InteractiveShell

from gpumagic._heap.roots import frame_locals

# The shell's methods whose frames are looked for on the stack, each with the local variables that are read there.
_FRAMES = {"run_cell_async": ("silent", "result"), "run_code": (), "safe_execfile_ipy": ()}
_SHELL_ATTRIBUTES = (
    "user_ns_hidden",
    "history_manager.output_hist",
    "history_manager.input_hist_raw",
    "displayhook._",
    "displayhook.__",
    "displayhook.___",
    "last_execution_result",
    "last_execution_succeeded",
    "InteractiveTB.pdb",
    "InteractiveTB.call_pdb",
    "InteractiveTB.debugger_cls",
    "SyntaxTB.last_syntax_error",
    "events.callbacks",
)
_KERNEL_ATTRIBUTES = ("shell_handlers", "comm_manager.comms")

_DEBUG_READS = ("inspectVariables", "richInspectVariables", "variables")
_MOST_FRAMES_TO_CALLER = 8  # with room for a kernel's own `run_cell` and `run_cell_async`
_UNDERSCORES = ("_", "__", "___")
_SYS_NAMES = ("last_exc", "last_value", "last_traceback", "last_type")
_ABSENT = object()
_traceback_of = vars(BaseException)["__traceback__"].__get__


# The check


def warn_if_missing(shell: Any) -> None:
    """Gives one warning that names all that this IPython and its kernel lack."""
    versions = f"IPython {IPython.__version__}"
    missing = [*_missing_frames(), *_missing_in_shell(shell)]
    missing_in_kernel = _missing_in_kernel(getattr(shell, "kernel", None))
    if missing_in_kernel:
        versions += f" with ipykernel {sys.modules['ipykernel'].__version__}"
        missing += missing_in_kernel
    if not missing:
        return
    message = (
        f"gpumagic relies on private parts that {versions} does not have: {', '.join(missing)}. "
        "It loads anyway, but its magics may fail or report wrongly. A newer gpumagic may know this version."
    )
    with warnings.catch_warnings():
        # Under "-W error" the warning would stop the loading.
        warnings.simplefilter("always")
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _missing_frames() -> Iterator[str]:
    for name, variables in _FRAMES.items():
        full_name = f"InteractiveShell.{name}"
        method = getattr(InteractiveShell, name, None)
        if _is_replaced(method):
            continue
        code = _code_of(method)
        # A frame has the name of its code, which an alias of a renamed method does not keep.
        if code is None or code.co_name != name or code.co_qualname != full_name:
            yield full_name
            continue
        for variable in variables:
            if variable not in (*code.co_varnames, *code.co_cellvars):
                yield f"the variable {variable} of {full_name}"


def _missing_in_shell(shell: Any) -> list[str]:
    missing = [f"shell.{path}" for path in _SHELL_ATTRIBUTES if not _has_path(shell, path)]
    # It is set only by the first error, so it is looked for in code that reads it.
    debugger = getattr(getattr(shell, "InteractiveTB", None), "debugger", None)
    if not _uses_name(debugger, "tb"):
        missing.append("shell.InteractiveTB.tb")
    return missing


def _missing_in_kernel(kernel: Any) -> list[str]:
    """Lists what a kernel of ipykernel lacks. Nothing is expected of other kinds of kernel."""
    if not any(base.__module__.startswith("ipykernel.") for base in type(kernel).__mro__):
        return []
    missing = [f"kernel.{path}" for path in _KERNEL_ATTRIBUTES if not _has_path(kernel, path)]
    comm_class = getattr(sys.modules.get("ipykernel.comm"), "Comm", None)
    if comm_class and not _uses_name(getattr(comm_class, "on_msg", None), "_msg_callback"):
        missing.append("Comm._msg_callback")
    return missing


def _has_path(owner: object, path: str) -> bool:
    *steps, name = path.split(".")
    for step in steps:
        owner = getattr(owner, step, None)
    # Without reading it where possible: `debugger_cls` is a property that imports pdb.
    return inspect.getattr_static(owner, name, _ABSENT) is not _ABSENT or hasattr(owner, name)


def _uses_name(function: Any, name: str) -> bool:
    if _is_replaced(function):
        return True
    code = _code_of(function)
    return code is not None and name in code.co_names


def _is_replaced(function: Any) -> bool:
    """Says whether another package has put its own function there, which tells nothing about the original."""
    if function is None:
        return False
    module = getattr(inspect.unwrap(function), "__module__", None) or ""
    return module.partition(".")[0] not in ("IPython", "ipykernel", "comm")


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


# The frames of running cells


def cell_frames() -> list[FrameType]:
    """Lists IPython's frame for each cell that it is running on this thread, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    frames = []
    while frame:
        if frame.f_code.co_name == "run_cell_async":
            frames.append(frame)
        frame = frame.f_back
    return frames


def result_if_silent(cell_frame: FrameType) -> Any:
    """Gives the result object of the frame's cell, or None unless that cell is silent."""
    variables = frame_locals(cell_frame)
    return variables["result"] if variables["silent"] else None


def is_cell_of_a_file() -> bool:
    """Says whether `%run` or the command line is running the innermost cell, which both do silently."""
    frames = cell_frames()
    if not frames:
        return False
    callers = islice(walk_stack(frames[0]), _MOST_FRAMES_TO_CALLER)
    return any(frame.f_code.co_name == "safe_execfile_ipy" for frame, _ in callers)


def cell_depths_by_thread() -> Counter[int]:
    """Counts how deep each thread is in cells that are not silent."""
    # Without a variable for the frames: this function's own is among them, and would then be in a cycle.
    return Counter({thread: _cells_below(top) for thread, top in sys._current_frames().items()})


def _cells_below(top: FrameType) -> int:
    return sum(
        frame.f_code.co_qualname == "InteractiveShell.run_cell_async" and not frame.f_locals.get("silent")
        for frame, _ in walk_stack(top)
    )


# Variables and the output cache


def users_variables(shell: Any) -> dict[str, object]:
    # A name that IPython set becomes the user's when they assign to it. IPython sets one for every cell.
    names = shell.user_ns.copy()
    ipythons_values = map(shell.user_ns_hidden.get, names, repeat(_ABSENT))
    is_users = map(is_not, ipythons_values, names.values())
    return dict(compress(names.items(), is_users))


def delete_variable(shell: Any, name: str) -> None:
    del shell.user_ns[name]
    # IPython stops updating the underscores while the user's value is in one of them.
    if name in _UNDERSCORES:
        shell.push({name: getattr(shell.displayhook, name)}, interactive=False)


def cell_sources(shell: Any) -> Any:
    return shell.history_manager.input_hist_raw


def bookkeeping(shell: Any) -> list[object]:
    """Lists the containers in which IPython keeps variables, outputs and errors."""
    return [
        shell.user_ns,
        shell.user_ns_hidden,
        shell.history_manager.output_hist,
        shell.displayhook,
        shell.last_execution_result,
        shell.InteractiveTB,
        shell.SyntaxTB,
    ]


def numbered_output(shell: Any, number: int) -> object:
    return shell.history_manager.output_hist.get(number)


def outputs(shell: Any) -> dict[str, object]:
    """Gives the old outputs that IPython keeps, by name. Strings are left out."""
    named = {f"Out[{number}]": value for number, value in list(shell.history_manager.output_hist.items())}
    # With `cache_size = 0`, or after `Out.clear()`, only IPython's other references are left.
    hidden = shell.user_ns_hidden.copy()
    is_no_string = map(is_not, map(type, hidden.values()), repeat(str))
    objects = compress(hidden.items(), is_no_string)
    others = {name: value for name, value in objects if _is_output_name(name)}
    others |= {f"{name} (displayed)": getattr(shell.displayhook, name, None) for name in _UNDERSCORES}
    others["last result"] = getattr(shell.last_execution_result, "result", None)
    seen = set(map(id, named.values()))
    numbered_first = sorted(others.items(), key=lambda entry: not entry[0][1:].isdigit())
    for name, value in numbered_first:
        if id(value) not in seen:
            seen.add(id(value))
            named[name] = value
    return {name: value for name, value in named.items() if value is not None and type(value) is not str}


def drop_outputs(shell: Any, ids: set[int]) -> None:
    """Drops all of IPython's references to the outputs with these ids."""
    cache = shell.history_manager.output_hist
    numbers = [number for number, value in list(cache.items()) if id(value) in ids]
    for number in numbers:
        del cache[number]
    for name, value in list(shell.user_ns_hidden.items()):
        if _is_output_name(name) and id(value) in ids:
            is_shown = shell.user_ns.get(name, _ABSENT) is value
            namespaces = (shell.user_ns, shell.user_ns_hidden) if is_shown else (shell.user_ns_hidden,)
            for names in namespaces:
                # An underscore goes back to its first value. All its copies must agree, or IPython
                # takes it for the user's own and stops updating it.
                if name in _UNDERSCORES:
                    names[name] = ""
                else:
                    del names[name]
    for name in _UNDERSCORES:
        if id(getattr(shell.displayhook, name, None)) in ids:
            setattr(shell.displayhook, name, "")
    if id(getattr(shell.last_execution_result, "result", None)) in ids:
        shell.last_execution_result.result = None


def _is_output_name(name: str) -> bool:
    return name in _UNDERSCORES or (name.startswith("_") and name[1:].isdigit())


# The last error


def error_holders(shell: Any) -> list[object]:
    """Lists the exceptions, tracebacks and debugger that keep the last error's frames alive."""
    holders = [
        *(getattr(sys, name, None) for name in _SYS_NAMES[:-1]),
        getattr(shell.InteractiveTB, "tb", None),
        getattr(shell.InteractiveTB, "pdb", None),
        getattr(shell.SyntaxTB, "last_syntax_error", None),
        getattr(shell.last_execution_result, "error_in_exec", None),
    ]
    return list({id(holder): holder for holder in holders if holder is not None}.values())


def first_frames(errors: list[Any]) -> Iterator[FrameType]:
    """Gives the frames of IPython's own in which the tracebacks start. All of the kernel can be reached from them."""
    for error in errors:
        traceback = _traceback_of(error) if issubclass(type(error), BaseException) else error
        if type(traceback) is TracebackType and traceback.tb_frame.f_code.co_name == "run_code":
            yield traceback.tb_frame


def drop_errors(shell: Any) -> None:
    for name in _SYS_NAMES:
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    shell.SyntaxTB.last_syntax_error = None
    if shell.InteractiveTB.pdb is not None:
        # With %pdb on, IPython expects a debugger to be there already.
        shell.InteractiveTB.pdb = shell.InteractiveTB.debugger_cls() if shell.InteractiveTB.call_pdb else None
    if getattr(shell.last_execution_result, "error_in_exec", None) is not None:
        shell.last_execution_result = None


def mark_failed(shell: Any, result: Any, error: BaseException) -> None:
    result.error_in_exec = error
    shell.last_execution_succeeded = False


@contextmanager
def last_error_kept(shell: Any) -> Iterator[None]:
    """Puts the last error back afterwards. A request that was refused has not run, and must not take its place."""
    errors = {name: vars(sys)[name] for name in _SYS_NAMES if name in vars(sys)}
    result = shell.last_execution_result
    has_succeeded = shell.last_execution_succeeded
    try:
        yield
    finally:
        for name in _SYS_NAMES:
            vars(sys).pop(name, None)
        vars(sys).update(errors)
        shell.last_execution_result = result
        shell.last_execution_succeeded = has_succeeded


# Hooks and the kernel's messages


def register_first(shell: Any, event: str, hook: Callable[..., None]) -> None:
    shell.events.callbacks[event].insert(0, hook)


def has_message_handlers(shell: Any) -> bool:
    """Says whether the shell runs in a kernel that handles messages as ipykernel does."""
    return hasattr(getattr(shell, "kernel", None), "shell_handlers")


@contextmanager
def comm_messages_through(kernel: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has each comm message handled by `wrapper(handler, stream, identity, message)`, for the length of a block."""
    handlers = kernel.shell_handlers
    handler = handlers["comm_msg"]
    handlers["comm_msg"] = partial(wrapper, handler)
    try:
        yield
    finally:
        handlers["comm_msg"] = handler


def starts_debugger(cell: ast.Module) -> bool:
    """Says whether this is the silent request by which ipykernel starts its debugger."""
    if len(cell.body) != 2 or not isinstance(cell.body[0], ast.Import):
        return False
    return ast.unparse(cell).startswith("import debugpy\ndebugpy.listen(")


@contextmanager
def debug_requests_answered_by(shell: Any, body_for: Callable[[str], dict[str, Any] | None]) -> Iterator[None]:
    """Answers the debugger's requests for variables with `body_for(command)`, unless that gives None."""

    async def answer(handler: Any, request: dict[str, Any]) -> Any:
        command = request["command"]
        body = body_for(command)
        if body is None:
            return await handler(request)
        reply = {"type": "response", "seq": request["seq"], "request_seq": request["seq"], "command": command}
        return {**reply, "success": True, "body": body}

    debugger = getattr(getattr(shell, "kernel", None), "debugger", None)
    tables = [getattr(debugger, name, {}) for name in ("static_debug_handlers", "started_debug_handlers")]
    originals = [(table, command, table[command]) for table in tables for command in _DEBUG_READS if command in table]
    for table, command, handler in originals:
        table[command] = partial(answer, handler)
    try:
        yield
    finally:
        for table, command, handler in originals:
            table[command] = handler


def comms_of(kernel: Any) -> Any:
    """Gives the kernel's own dict of comms by id, or a new dict if it has none."""
    return getattr(getattr(kernel, "comm_manager", None), "comms", {})


def comm_callback(kernel: Any, comm_id: str) -> Any:
    """Gives the function that a message to this comm would call, or None."""
    comm = kernel.comm_manager.comms.get(comm_id)
    return getattr(comm, "_msg_callback", None)
