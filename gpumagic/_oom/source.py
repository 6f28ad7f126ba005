"""What the source of a failed cell and of its functions does with their variables."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_ADDING = ("add", "append", "appendleft", "extend", "insert", "setdefault", "update")
_JOINING = ("append", "cat", "concat", "concatenate", "hstack", "vstack")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Writes:
    """The names that some code changes."""

    assigned: set[str] = field(default_factory=set)
    added_to: set[str] = field(default_factory=set)  # in a loop
    joined: set[str] = field(default_factory=set)  # in a loop, replaced by a longer array
    mentions_backward: bool = False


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


def _note_growth(writes: Writes, node: ast.AST) -> None:
    if isinstance(node, ast.AugAssign):
        writes.added_to.add(_root_name(node.target))
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        writes.added_to.add(_root_name(node))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        method = node.value.func
        if isinstance(method, ast.Attribute) and method.attr in _ADDING:
            writes.added_to.add(_root_name(method))
    elif isinstance(node, ast.Assign):
        own = _names_in(node.targets) & _names_in(ast.walk(node.value))
        if isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
            writes.added_to |= own
        elif isinstance(node.value, ast.Call) and getattr(node.value.func, "attr", "") in _JOINING:
            writes.joined |= own


def writes_of(code: CodeType) -> Writes:
    writes = Writes()
    with suppress(RecursionError):
        nodes = list(_own_nodes(_tree_of(code)))
        writes.assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        writes.mentions_backward = any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)
        for loop in nodes:
            for node in _own_nodes(loop) if isinstance(loop, ast.For | ast.While) else ():
                _note_growth(writes, node)
    return writes
