"""What is said about spilling."""

from gpumagic._core.units import format_size
from gpumagic._records.messages import Message

_WHAT = "When the GPU is full, allocations go there instead of failing, and work on them is much slower."
WHAT_IT_DOES = Message(f"{_WHAT} `%gpuspill off` ends that.", in_a_program=_WHAT)
HOW_TO_TURN_ON = Message(
    "After `%gpuspill on`, a cell that runs out of GPU memory goes on in host RAM.",
    in_a_program="Inside `with gpumagic.spill():`, code that runs out of GPU memory goes on in host RAM.",
)
STAYS_AFTER_OFF = Message(
    "It still works from there, more slowly. `%gpuoffload --undo` brings it back once there is room.",
    in_a_program="It still works from there, more slowly. `gpumagic.offload(undo=True)` brings it back.",
)
_TO_FIT = "under `%%gpumem --peak` to see what would fit."
_TO_FIT_A_PROGRAM = "under `gpumagic run --spill on --peak` to see what would fit."


def steadily(size: int, step_seconds: float | None) -> Message:
    fact = f"About {format_size(size)} keeps spilling to host RAM, which can be 10 to 40 times as slow."
    if step_seconds is not None:
        fact = f"Every step is spilling about {format_size(size)} to host RAM, and takes {step_seconds:.2g} s."
    return Message(f"{fact} Interrupt, and run it {_TO_FIT}", in_a_program=f"{fact} Run it {_TO_FIT_A_PROGRAM}")


def was_steady(step_seconds: float | None) -> Message:
    fact = "It kept spilling" if step_seconds is None else "Every step at the end was spilling"
    fact += ", which can be 10 to 40 times as slow. Run it"
    return Message(f"{fact} {_TO_FIT}", in_a_program=f"{fact} {_TO_FIT_A_PROGRAM}")


def stays(size: int, reason: str) -> Message:
    fact = f"{format_size(size)} stays in host RAM, and works from there"
    fact += f"; {reason}." if reason else "."
    return Message(f"{fact} `%gpumem` lists it.", in_a_program=fact)
