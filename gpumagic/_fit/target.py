"""The variable, attribute or item that `--fit` varies."""

import ast
from collections.abc import Iterator, MutableMapping
from enum import Enum
from numbers import Integral
from operator import getitem, setitem
from sys import modules
from typing import Any

from gpumagic._core.errors import BadArgument
from gpumagic._snapshot.paths import type_name

_HIGHEST = 999_999_999
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)


def _steps_to(text: str) -> list[ast.expr]:
    """Gives the expressions from the name up to the whole, as `a`, `a.b` and `a.b[0]`."""
    problem = BadArgument(f"--fit takes a name, such as bs, args.batch_size or cfg['batch'], and not {text}")
    try:
        steps = [ast.parse(text, mode="eval").body]
    except (SyntaxError, RecursionError, ValueError):
        raise problem from None
    while isinstance(steps[0], ast.Attribute | ast.Subscript):
        steps.insert(0, steps[0].value)
    has_calls = any(isinstance(node, ast.Call) for node in ast.walk(steps[-1]))
    if has_calls or not isinstance(steps[0], ast.Name):
        raise problem
    return steps


def _assigned_in(cell: ast.Module) -> Iterator[str]:
    # Without recursion, which a sum of a few hundred terms would exhaust.
    pending: list[ast.AST] = [cell]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node)
        if not isinstance(node, _OWN_SCOPES):
            pending += ast.iter_child_nodes(node)


class Target:
    """A place that holds a whole number."""

    def __init__(self, text: str, variables: MutableMapping[str, Any], cell: ast.Module) -> None:
        """Raises `BadArgument` unless the place can be set, and the cell leaves it alone."""
        self.name = text
        steps = _steps_to(text)
        name = ast.unparse(steps[0])
        self.variable = name
        for step in set(map(ast.unparse, steps)).intersection(_assigned_in(cell)):
            raise BadArgument(f"--fit cannot vary {text}, since this cell sets {step}; set that in an earlier cell")
        if name not in variables:
            raise BadArgument(f"--fit varies a variable that the cell reads, but there is none named {name}")
        self._holder: Any = variables
        self._key: Any = name
        self._is_attribute = False
        try:
            for step_node in steps[1:]:
                self._descend(step_node, variables)
            self._original = self._get()
            self._require_whole_number()
            self.put_back()
        except BadArgument:
            raise
        except Exception as error:
            raise BadArgument(f"--fit cannot vary {text}: {type(error).__name__}: {error}") from None
        self.original_value = int(self._original)

    def _descend(self, step: ast.expr, variables: MutableMapping[str, Any]) -> None:
        self._holder = self._get()
        self._is_attribute = isinstance(step, ast.Attribute)
        if isinstance(step, ast.Attribute):
            self._key = step.attr
        elif isinstance(step, ast.Subscript):
            self._key = eval(ast.unparse(step.slice), {}, variables)

    def _require_whole_number(self) -> None:
        if not isinstance(self._original, Integral) or isinstance(self._original, bool | Enum):
            raise BadArgument(f"--fit tries whole numbers, but {self.name} is of type {type_name(self._original)}")

    def _get(self) -> Any:
        get: Any = getattr if self._is_attribute else getitem
        return get(self._holder, self._key)

    def _set(self, value: object) -> None:
        set_value: Any = setattr if self._is_attribute else setitem
        set_value(self._holder, self._key, value)

    def _is_numpys(self) -> bool:
        return type(self._original).__module__ == "numpy"

    def values(self, lowest: int | None, highest: int | None, step: int) -> range:
        """Gives the multiples of `step` that are within these bounds, and within those of the number's type."""
        lowest = lowest or 1
        highest = highest or _HIGHEST
        if self._is_numpys():
            highest = min(highest, modules["numpy"].iinfo(self._original).max)
        values = range(lowest + -lowest % step, highest + 1, step)
        if not values:
            kind = f"multiple of {step:,}" if step > 1 else "number"
            raise BadArgument(f"--fit has nothing to try, since there is no {kind} from {lowest:,} to {highest:,}")
        return values

    def set(self, value: int) -> None:
        self._set(type(self._original)(value) if self._is_numpys() else value)

    def put_back(self) -> None:
        self._set(self._original)
