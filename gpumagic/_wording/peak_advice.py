"""What would lower a peak."""

from gpumagic._core.units import format_size
from gpumagic._records.messages import Message

CHECKPOINT_ACTIVATIONS = Message(
    "Gradient checkpointing (`torch.utils.checkpoint`) keeps fewer activations, at the cost of time."
)


def fit_the_batch(size: int) -> Message:
    fact = f"{format_size(size)} of this is made anew in each pass."
    advice = "`%%gpumem --fit batch_size`, with the name of your own variable, finds the size that fits."
    return Message(f"{fact} {advice}", in_a_program=fact)


def clear_gradients_first(size: int) -> Message:
    return Message(
        f"{format_size(size)} of gradients is left from an earlier step. "
        "Unless you accumulate them, call `zero_grad()` before the forward pass."
    )


def fuse_the_optimiser(size: int) -> Message:
    return Message(
        f"The optimiser takes {format_size(size)} to update all weights at once. "
        "`foreach=False` avoids that, as does `fused=True` where the optimiser has it."
    )


def use_no_grad(size: int) -> Message:
    return Message(
        f"{format_size(size)} is kept for a backward pass that this cell never ran. "
        "If none follows, use `with torch.no_grad():`."
    )


def passes_pile_up(size: int) -> Message:
    return Message(
        f"{format_size(size)} is left from forward passes that no backward pass used. "
        "Evaluate under `torch.no_grad()`, and keep `.item()` of each loss."
    )


def work_in_pieces(size: int) -> Message:
    # It would be wrong for a program, where the local variables of the main function count as temporary too.
    return Message(
        f"{format_size(size)} of this is temporary. Working in pieces or in place needs less at once.", in_a_program=""
    )


def offload_the_state(name: str, size: int) -> Message:
    effect = (
        f"takes {format_size(size)} off this peak, by keeping the optimiser's state in host RAM. Steps are then slower."
    )
    return Message(f"`%gpuoffload {name}` {effect}", in_a_program=f"`gpumagic.offload({name})` {effect}")
