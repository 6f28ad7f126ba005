"""Works out when a forward pass would free each of its results if no autograd graph kept them.

A trace shows only the call stack of each allocation. A result is taken to live while it is the argument of a running
function, or the value of a variable that the line which made it assigns, and until the next operation has used it.
"""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from gpumagic._libraries.tracing import Frame, Stack

_ASSIGNMENT = re.compile(r"\s*(\w+)[\w, ]*=[^=]")


@lru_cache(maxsize=4096)
def _assigned_name(filename: str, line: int) -> str:
    assignment = _ASSIGNMENT.match(linecache.getline(filename, line))
    return assignment[1] if assignment else ""


@dataclass
class _Call:
    """A running function, and the results that it holds, by their index."""

    frame: Frame
    held: dict[str, int] = field(default_factory=dict)

    def goes_on_at(self, frame: Frame) -> bool:
        """Says whether a frame is a later moment of this call. An earlier line is that of the next call."""
        filename, line, function = self.frame
        return (frame[0], frame[2]) == (filename, function) and frame[1] >= line


def _from_the_model_inwards(stack: Stack) -> list[Frame]:
    frames = list(reversed(stack))
    first = next((depth for depth, frame in enumerate(frames) if frame[2] == "forward"), 0)
    return frames[first:]


def last_readers(stacks: Sequence[Stack], takes_one_input: Sequence[bool]) -> list[int]:
    """Gives, for each result, the index of the last one that is made while it is alive."""
    count = len(stacks)
    ends = [min(count - 1, index + (1 if any(takes_one_input[index + 1 : index + 2]) else 2)) for index in range(count)]
    calls: list[_Call] = []

    def release(results: Sequence[int], now: int) -> None:
        for result in results:
            ends[result] = max(ends[result], now - 1)

    for index, stack in enumerate(stacks):
        frames = _from_the_model_inwards(stack)
        depth = 0
        while depth < min(len(calls), len(frames)) and calls[depth].frame == frames[depth]:
            depth += 1
        if depth < min(len(calls), len(frames)) and calls[depth].goes_on_at(frames[depth]):
            call = calls[depth]
            name = _assigned_name(*call.frame[:2])
            if name:
                release([call.held[name]] if name in call.held else [], index)
                call.held[name] = index - 1
            call.frame = frames[depth]
            depth += 1
        for call in calls[depth:]:
            release(list(call.held.values()), index)
        calls[depth:] = [_Call(frame, {"": index - 1} if index else {}) for frame in frames[depth:]]
    for call in calls:
        release(list(call.held.values()), count)
    return ends
