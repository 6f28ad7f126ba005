"""The user's variables, and the places where IPython keeps old outputs and the last error."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from operator import is_not
from types import FrameType, TracebackType
from typing import Any

from gpumagic._heap.roots import Root, Roots, variables_of
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Code, Message

_UNDERSCORES = ("_", "__", "___")
_SYS_NAMES = ("last_exc", "last_value", "last_traceback", "last_type")
_TRACEBACK_NAME = "last traceback"
_ABSENT = object()
_traceback_of = vars(BaseException)["__traceback__"].__get__


class ShellNamespace:
    """The `Namespace` of an IPython shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def _variables(self) -> dict[str, object]:
        # A name that IPython set becomes the user's when they assign to it. IPython sets one for every cell.
        names = self._shell.user_ns.copy()
        ipythons_values = map(self._shell.user_ns_hidden.get, names, repeat(_ABSENT))
        is_users = map(is_not, ipythons_values, names.values())
        return dict(compress(names.items(), is_users))

    def _outputs(self) -> dict[str, object]:
        shell = self._shell
        outputs = {f"Out[{number}]": value for number, value in list(shell.history_manager.output_hist.items())}
        # With `cache_size = 0`, or after `Out.clear()`, only IPython's other references are left.
        hidden = shell.user_ns_hidden.copy()
        is_no_string = map(is_not, map(type, hidden.values()), repeat(str))
        objects = compress(hidden.items(), is_no_string)
        others = {name: value for name, value in objects if _is_output_name(name)}
        others |= {f"{name} (displayed)": getattr(shell.displayhook, name, None) for name in _UNDERSCORES}
        others["last result"] = getattr(shell.last_execution_result, "result", None)
        seen = set(map(id, outputs.values()))
        numbered_first = sorted(others.items(), key=lambda entry: not entry[0][1:].isdigit())
        for name, value in numbered_first:
            if id(value) not in seen:
                seen.add(id(value))
                outputs[name] = value
        return {name: value for name, value in outputs.items() if value is not None and type(value) is not str}

    def _errors(self) -> list[object]:
        shell = self._shell
        holders = [
            *(getattr(sys, name, None) for name in _SYS_NAMES[:-1]),
            getattr(shell.InteractiveTB, "tb", None),
            getattr(shell.InteractiveTB, "pdb", None),
            getattr(shell.SyntaxTB, "last_syntax_error", None),
            getattr(shell.last_execution_result, "error_in_exec", None),
        ]
        return list({id(holder): holder for holder in holders if holder is not None}.values())

    def roots(self) -> Roots:
        shell = self._shell
        errors = self._errors()
        advice = Message(Code.RESET_DROPS)
        entries = variables_of(self._variables())
        entries += [Root(name, (value,), Kind.OUTPUT, advice=advice) for name, value in self._outputs().items()]
        if errors:
            entries.append(Root(_TRACEBACK_NAME, errors, Kind.TRACEBACK, advice=advice))
        bookkeeping = [
            shell.user_ns,
            shell.user_ns_hidden,
            shell.history_manager.output_hist,
            shell.displayhook,
            shell.last_execution_result,
            shell.InteractiveTB,
            shell.SyntaxTB,
        ]
        hosts = [shell, getattr(shell, "kernel", None), *_ipythons_frames(errors)]
        return Roots(entries, bookkeeping, hosts, shell.history_manager.input_hist_raw)

    def bindings(self, names: Collection[str]) -> dict[str, int]:
        """Gives the id of each name's value. It differs between two calls if a name was deleted or bound anew."""
        return {name: id(self._value_of(name)) for name in names}

    def _value_of(self, name: str) -> object:
        if name == _TRACEBACK_NAME:
            return getattr(sys, "last_value", None)
        if name.startswith("Out["):
            number = name[4:-1]
            if number.isdecimal():
                return self._shell.history_manager.output_hist.get(int(number))
        return self._shell.user_ns.get(name)

    def can_delete(self, name: str) -> bool:
        return name in self._variables()

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        if kind == Kind.OUTPUT:
            self._drop_outputs({id(value) for name, value in self._outputs().items() if name in names})
        elif kind == Kind.TRACEBACK:
            self._drop_errors()
        else:
            for name in names:
                del self._shell.user_ns[name]
                # IPython stops updating the underscores while the user's value is in one of them.
                if name in _UNDERSCORES:
                    self._shell.push({name: getattr(self._shell.displayhook, name)}, interactive=False)

    def _drop_outputs(self, ids: set[int]) -> None:
        shell = self._shell
        outputs = shell.history_manager.output_hist
        numbers = [number for number, value in list(outputs.items()) if id(value) in ids]
        for number in numbers:
            del outputs[number]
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

    def _drop_errors(self) -> None:
        shell = self._shell
        for name in _SYS_NAMES:
            vars(sys).pop(name, None)
        shell.InteractiveTB.tb = None
        shell.SyntaxTB.last_syntax_error = None
        if shell.InteractiveTB.pdb is not None:
            # With %pdb on, IPython expects a debugger to be there already.
            shell.InteractiveTB.pdb = shell.InteractiveTB.debugger_cls() if shell.InteractiveTB.call_pdb else None
        if getattr(shell.last_execution_result, "error_in_exec", None) is not None:
            shell.last_execution_result = None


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


def _is_output_name(name: str) -> bool:
    return name in _UNDERSCORES or (name.startswith("_") and name[1:].isdigit())


def _ipythons_frames(errors: list[Any]) -> Iterator[FrameType]:
    """Gives the frames of IPython's own in which the tracebacks start. All of the kernel can be reached from them."""
    for error in errors:
        traceback = _traceback_of(error) if issubclass(type(error), BaseException) else error
        if type(traceback) is TracebackType and traceback.tb_frame.f_code.co_name == "run_code":
            yield traceback.tb_frame
