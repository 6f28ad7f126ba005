"""Finds the variables whose old value was still alive while a failed statement built their new one."""

import ast
import linecache
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import NamedTuple

from gpumagic._heap.roots import frame_locals
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import readable_libraries
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger
from gpumagic._records.messages import Message
from gpumagic._snapshot.walk import Reach, Walker
from gpumagic._wording import oom_causes

_FRAMES_READ = 6


class Replaced(NamedTuple):
    """A variable whose old value was alive while a failed statement built its new one."""

    name: str
    size: int
    advice: Message


def _failed_assignment(traceback: TracebackType) -> ast.Assign | ast.AnnAssign | None:
    code = traceback.tb_frame.f_code
    positions = islice(code.co_positions(), traceback.tb_lasti // 2, None)
    line, _, column, _ = next(positions, (None,) * 4)
    with suppress(SyntaxError, ValueError):
        source = "".join(linecache.getlines(code.co_filename))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assign | ast.AnnAssign) and line is not None and column is not None:
                start = (node.lineno, node.col_offset)
                end = (node.end_lineno or 0, node.end_col_offset or 0)
                if start <= (line, column) < end:
                    return node
    return None


def _local_bytes(runtime: Runtime, traceback: TracebackType, ledger: Ledger, name: str) -> int:
    other_locals = frame_locals(traceback.tb_frame)
    value = other_locals.pop(name, None)
    walker = Walker(readable_libraries(runtime).libraries, Reach.DATA, runtime.settings.walk_limit)
    if id(value) in walker.walk([*other_locals.values()]).seen:
        return 0
    path = f"{name} in {traceback.tb_frame.f_code.co_name}"
    size = 0
    for row in ledger.rows:
        if row.kind == Kind.TRACEBACK:
            size += sum(item.size_bytes for item in row.items if item.path == path)
    return size


def _in_frame(runtime: Runtime, traceback: TracebackType, ledger: Ledger) -> Iterator[Replaced]:
    statement = _failed_assignment(traceback)
    if statement is None:
        return
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    assigned = dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store))
    for name in assigned:
        advice = oom_causes.WORK_IN_PLACE if name in read else oom_causes.delete_first(name=name)
        if not traceback.tb_frame.f_code.co_name.startswith("<"):
            yield Replaced(name, _local_bytes(runtime, traceback, ledger, name), advice)
            continue
        for row in ledger.rows:
            # Deleting a name frees nothing while another holds the same memory.
            only_outputs = all(holder.startswith("Out[") for holder in row.also_held_by)
            if row.part == "variable" and row.name == name and only_outputs:
                if row.also_held_by and name not in read:
                    advice = oom_causes.reset_first(name=name)
                yield Replaced(name, row.size_bytes or 0, advice)


def replaced_values(
    runtime: Runtime, error: BaseException, ledger: Ledger, users_modules: Collection[str]
) -> Iterator[Replaced]:
    traceback = error.__traceback__
    for _ in range(_FRAMES_READ):
        if traceback is None:
            break
        if str(traceback.tb_frame.f_globals.get("__name__")) in users_modules:
            yield from _in_frame(runtime, traceback, ledger)
        traceback = traceback.tb_next
