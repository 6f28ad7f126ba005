"""What the source of a failed cell and of its functions does with their variables."""

import ast
import linecache
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_ADDING = ("add", "append", "appendleft", "extend", "insert", "setdefault", "update")
_JOINING = ("append", "cat", "concat", "concatenate", "hstack", "vstack")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Writes:
    """The names that some code changes, and what follows one of its lines."""

    assigned: set[str] = field(default_factory=set)
    added_to: set[str] = field(default_factory=set)  # in any loop
    growing: set[str] = field(default_factory=set)  # added to, in a loop around the line
    joined: set[str] = field(default_factory=set)  # replaced by a longer array, in such a loop
    carried: set[str] = field(default_factory=set)  # from pass to pass of such a loop, which retains its graph
    trained_on: set[str] = field(default_factory=set)  # a backward pass starts from them
    returned: set[str] = field(default_factory=set)
    mentions_backward: bool = False
    leads_to_backward: bool = False  # one follows the line, in the same pass of its loop


@lru_cache(maxsize=8)
def parsed(source: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Module([], [])


def _tree_of(code: CodeType) -> ast.AST:
    """Gives a function's definition, or else its whole cell or file."""
    tree = parsed("".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS) and node.name == code.co_name:
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            if first_line == code.co_firstlineno:
                return node
    return tree


def _own_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Gives the nodes below one, without those of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield child
            yield from _own_nodes(child)


def _root_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _added_to(node: ast.AST) -> set[str]:
    if isinstance(node, ast.AugAssign):
        return {_root_name(node.target)}
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return {_root_name(node)}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _method_of(node.value) in _ADDING:
        return {_root_name(node.value.func)}
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
        # A name that comes twice, as in `x = x + block(x)`, is no sum.
        counts = Counter(part.id for part in ast.walk(node.value) if isinstance(part, ast.Name))
        return {name for name in _names_in(node.targets) if counts[name] == 1}
    return set()


def _joined(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Assign) and _method_of(node.value) in _JOINING:
        return _names_in(node.targets) & _names_in(ast.walk(node.value))
    return set()


def _method_of(node: ast.AST) -> str:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def _backward_calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [node for node in nodes if isinstance(node, ast.Call) and _method_of(node) == "backward"]


def _trained_on(nodes: Sequence[ast.AST]) -> set[str]:
    """Gives the names in the calls of `backward`, and those from which these are computed."""
    names = _names_in(part for call in _backward_calls(nodes) for part in ast.walk(call))
    sources = (node.value for node in nodes if isinstance(node, ast.Assign) and names & _names_in(node.targets))
    return names | _names_in(part for source in sources for part in ast.walk(source))


def _has_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _carried(nodes: Sequence[ast.AST]) -> set[str]:
    """Gives the names that a loop's nodes only ever compute from their last values, if the loop retains its graph."""
    if not any(isinstance(node, ast.keyword) and node.arg == "retain_graph" for node in nodes):
        return set()
    continued: set[str] = set()
    renewed: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Assign):
            targets = _names_in(part for target in node.targets for part in ast.walk(target))
            is_detached = "detach" in ast.unparse(node.value)
            own = set() if is_detached else targets & _names_in(ast.walk(node.value))
            continued |= own
            renewed |= targets - own
        elif isinstance(node, ast.For):
            renewed |= _names_in(ast.walk(node.target))
    return continued - renewed


def _read(nodes: Sequence[ast.AST], line: int) -> Writes:
    writes = Writes()
    writes.assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    writes.trained_on = _trained_on(nodes)
    writes.returned = _names_in(part for node in nodes if isinstance(node, ast.Return) for part in ast.walk(node))
    calls = _backward_calls(nodes)
    writes.mentions_backward = bool(calls)
    following = {call for call in calls if (call.end_lineno or 0) >= line}
    for loop in (node for node in nodes if isinstance(node, ast.For | ast.While)):
        inside = list(_own_nodes(loop))
        added_to = set[str]().union(*map(_added_to, inside))
        writes.added_to |= added_to
        if _has_line(loop, line):
            writes.growing |= added_to
            writes.joined.update(*map(_joined, inside))
            writes.carried |= _carried([loop, *inside])
        else:
            following.difference_update(inside)
    writes.leads_to_backward = bool(following)
    return writes


def writes_of(code: CodeType, line: int = 0) -> Writes:
    with suppress(RecursionError):
        return _read(list(_own_nodes(_tree_of(code))), line)
    return Writes()
