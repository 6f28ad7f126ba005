"""Rules for what a model's forward pass makes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpumagic._core.units import format_list, format_size
from gpumagic._diagnosis.advice import Advice, Cost, Rule, fits
from gpumagic._diagnosis.timeline import (
    Change,
    Test,
    at_peak,
    largest_array,
    largest_holder,
    most_of,
    peak_of,
    removing,
    scaling,
    used_for,
)
from gpumagic._records.facts import LARGE_VOCABULARY, OF_A_PASS, Allocation, Blocks, Facts, Framework, Model, Use
from gpumagic._records.kinds import PeakRole
from gpumagic._records.messages import NOTHING, Message

_NOT_PER_SAMPLE = (Use.WEIGHT_COPY, Use.ALL_WEIGHTS, Use.GROWING)
_NO_GRAD_IN_EVAL_MODE = """\
import torch
def forward_without_graph(*args, _model={model}, _forward={model}.forward, **kwargs):
    with torch.set_grad_enabled(_model.training and torch.is_grad_enabled()):
        return _forward(*args, **kwargs)
{model}.forward = forward_without_graph"""
_CHUNKS = 16
_CHUNKED_LOSS = """\
import torch
from torch.utils.checkpoint import checkpoint
def chunked_loss(logits, labels, num_items_in_batch=None, **_):
    labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100).flatten()
    loss_of = lambda x, y: torch.nn.functional.cross_entropy(x.float(), y, reduction="sum")
    chunks = zip(logits.flatten(0, -2).chunk({chunks}), labels.chunk({chunks}))
    total = sum(checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks)
    return total / (num_items_in_batch or (labels != -100).sum())
{model}.loss_function = chunked_loss"""


def code_for(model: Model, code: str) -> str:
    """Gives code that names a model, unless no cell can reach the model."""
    return code if model.is_global else ""


def _without_graph(test: Test) -> Change:
    def change(allocations: Sequence[Allocation]) -> list[Allocation]:
        return [
            allocation._replace(end=allocation.end_without_graph, is_for_backward=False)
            if test(allocation) and allocation.end_without_graph is not None
            else allocation
            for allocation in allocations
        ]

    return change


def no_backward_pass(facts: Facts) -> Advice | None:
    def is_kept_in_vain(allocation: Allocation) -> bool:
        return allocation.end_without_graph is not None and not allocation.is_for_backward

    model = facts.model
    if not (model and facts.loop.builds_graph):
        return None
    change = _without_graph(is_kept_in_vain)
    size = most_of(facts.allocations, is_kept_in_vain)
    if not size or peak_of(filter(is_kept_in_vain, change(facts.allocations))) * 2 > size:
        return None
    place = f" in {facts.loop.caller}()" if facts.loop.caller else ""
    action = Message(f"`with torch.no_grad():` around the forward pass{place}")
    cause = Message(f"{format_size(size)} of activations is kept for a backward pass, and none follows here.")
    return Advice("no_grad", Cost.NOTHING, action, "same results", change, _no_grad_code(facts, model), cause=cause)


def _no_grad_code(facts: Facts, model: Model) -> str:
    """Gives nothing for a cell that also trains, where only the user can tell the passes apart."""
    if facts.loop.has_backward:
        return ""
    if model.is_in_eval_mode:
        return code_for(model, _NO_GRAD_IN_EVAL_MODE.format(model=model.name))
    return code_for(model, f"import torch; {model.name}.forward = torch.no_grad()({model.name}.forward)")


def _backward_pass_of(allocations: Sequence[Allocation], test: Test) -> tuple[int, int]:
    """Gives the first and the last moment of the backward pass that frees the saved arrays which pass a test."""
    ends = [allocation.end for allocation in filter(test, allocations) if allocation.is_for_backward]
    first = min(ends, default=0)
    last = max(ends, default=0)
    # Its first layer still reads the gradient that was made as the last of them went.
    inside = (allocation for allocation in allocations if first < allocation.start <= last)
    last = max((allocation.end for allocation in inside if allocation.role is PeakRole.TEMPORARIES), default=last)
    return first - 1, max(last, *ends, 0)


def frozen_module(facts: Facts) -> Advice | None:
    def is_needless(allocation: Allocation) -> bool:
        return allocation.is_needless

    name = largest_holder(facts.allocations, lambda allocation: allocation.is_needless and bool(allocation.holder))
    if not name:
        return None

    def change(allocations: Sequence[Allocation]) -> list[Allocation]:
        first, last = _backward_pass_of(allocations, is_needless)

        def goes(allocation: Allocation) -> bool:
            """Says whether it belongs to the module's backward pass, which no longer runs."""
            if allocation.role is PeakRole.TEMPORARIES and facts.is_measured:
                return first <= allocation.end <= last
            return allocation.is_needless and allocation.role is PeakRole.GRADIENTS

        return _without_graph(is_needless)(removing(goes)(allocations))

    size = format_size(most_of(facts.allocations, is_needless))
    names = name.split(", ")
    cause = Message(f"No optimiser updates {format_list(names)}, but autograd keeps {size} for a backward pass there.")
    code = f"{name}.requires_grad_(False)"
    action = Message(f"`{code}`")
    if len(names) > 1:
        code = f"for _module in ({name}): _module.requires_grad_(False)"
        action = Message("`requires_grad_(False)` on each of them")
    return Advice("no_grad", Cost.NOTHING, action, "same results", change, code, cause=cause, needs_code=len(names) > 1)


def _checkpointed(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Drops what each block keeps as if there were no graph, and makes it again for that block's backward pass."""

    def is_dropped(allocation: Allocation) -> bool:
        return allocation.layer is not None and allocation.is_for_backward and not allocation.is_layer_output

    starts: dict[int | None, int] = {}
    for allocation in filter(is_dropped, allocations):
        starts[allocation.layer] = min(allocation.end, starts.get(allocation.layer, allocation.end))
    changed = []
    for allocation in allocations:
        start = starts.get(allocation.layer)
        if start is None:
            changed.append(allocation)
        elif is_dropped(allocation):
            changed.append(allocation._replace(end=min(start - 1, allocation.end_without_graph or allocation.start)))
            changed.append(allocation._replace(start=start))
        elif allocation.is_layer_output:
            # It is the next block's input, which is all that a checkpoint keeps.
            changed.append(allocation._replace(end=max(allocation.end, start - 1)))
        else:
            changed.append(allocation)
    return changed


def _checkpointing_code(model: Model, blocks: Blocks) -> str:
    containers = [model.name + path for path in blocks.paths]
    imports = "import functools, torch.utils.checkpoint"
    if blocks.segments:
        # Of a `Sequential`, PyTorch would run each layer only once.
        layers = f"list({containers[0]})" if blocks.has_repeats else containers[0]
        function = f"torch.utils.checkpoint.checkpoint_sequential, {layers}, {blocks.segments}"
        return f"{imports}\n{containers[0]}.forward = functools.partial({function}, use_reentrant=False)"
    listed = containers[0] if len(containers) == 1 else "[" + ", ".join(f"*{name}" for name in containers) + "]"
    forward = "lambda x, forward=_block.forward: forward(x.clone())" if blocks.changes_input else "_block.forward"
    patch = f"_block.forward = functools.partial(torch.utils.checkpoint.checkpoint, {forward}, use_reentrant=False)"
    return f"{imports}\nfor _block in {listed}:\n    {patch}"


def checkpointing(facts: Facts) -> Advice | None:
    model = facts.model
    has_layers = any(allocation.layer is not None and allocation.is_for_backward for allocation in facts.allocations)
    if not (model and model.blocks and has_layers) or facts.loop.is_recomputing:
        return None
    name = model.name
    advice = Advice("checkpointing", Cost.TIME, NOTHING, "same results, slower", _checkpointed)
    if model.has_batch_norm:
        advice = replace(advice, effect="slower, BatchNorm's statistics are updated twice", changes_results=True)
    if not (model.can_enable_checkpointing or model.has_checkpointing):
        what = f"each {model.blocks.class_name} of {name}"
        if model.blocks.segments:
            what = f"the layers of {name}{model.blocks.paths[0]}"
        action = Message(f"checkpoint {what} with `torch.utils.checkpoint`")
        return replace(
            advice, action=action, code=code_for(model, _checkpointing_code(model, model.blocks)), needs_code=True
        )
    steps = [] if model.has_checkpointing else [f"{name}.gradient_checkpointing_enable()"]
    if model.is_in_eval_mode:
        steps.append(f"{name}.train()")
        advice = replace(advice, effect="slower, any dropout is on", changes_results=True)
    if model.has_checkpointing:
        cause = Message(f"Checkpointing is enabled, but does nothing while {name} is in eval mode.")
        advice = replace(advice, cost=Cost.NOTHING, cause=cause)
    code = "; ".join(steps)
    is_argument = facts.loop.framework is Framework.TRAINER
    action = Message("`TrainingArguments(gradient_checkpointing=True)`" if is_argument else f"`{code}`")
    return replace(advice, action=action, code=code_for(model, code))


def score_matrix(facts: Facts) -> Advice | None:
    is_scores = used_for(Use.SCORES)
    size = most_of(facts.allocations, is_scores)
    if not size:
        return None
    model = facts.model
    code = ""
    action = "`torch.nn.functional.scaled_dot_product_attention`, or `need_weights=False` in `MultiheadAttention`"
    if model and model.can_switch_attention:
        code = code_for(model, f'{model.name}.set_attn_implementation("sdpa")')
        action = f'`{model.name}.set_attn_implementation("sdpa")`'
    example = largest_array(facts.allocations, is_scores)
    cause = Message(f"Attention makes the whole matrix of scores{example}: {format_size(size)} in all.")
    return Advice("attention", Cost.NOTHING, Message(action), "same results", removing(is_scores), code, cause=cause)


_is_logits = used_for(Use.LOGITS)


def _with_chunked_loss(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Keeps the logits and their gradient whole, in the model's own type, and the loss's copies in chunks."""
    logits = sorted(filter(_is_logits, allocations), key=lambda allocation: (allocation.start, allocation.end))
    changed = scaling(_is_logits, 1 / _CHUNKS)(allocations)
    while logits:
        first = logits[0]
        end = first.end
        while logits and logits[0].start <= end:
            end = max(end, logits.pop(0).end)
        # The chunks' gradients are joined once the logits have gone, unless the model's output keeps those.
        copies = 2 if first.end < end else 3
        changed.append(first._replace(end=end, size=first.size * copies - first.size // _CHUNKS))
    return changed


def large_vocabulary(facts: Facts) -> Advice | None:
    model = facts.model
    size = most_of(facts.allocations, _is_logits)
    widths = [allocation.array.shape[-1:] for allocation in filter(_is_logits, facts.allocations) if allocation.array]
    (vocabulary,) = max([*widths, (model.vocabulary if model else 0,)])
    if not (model and size and vocabulary >= LARGE_VOCABULARY):
        return None
    cause = Message(f"The logits and the loss over a vocabulary of {vocabulary:,} take {format_size(size)}.")
    if model.is_causal_lm and model.dtype != "float32" and facts.loop.has_backward:
        code = code_for(model, _CHUNKED_LOSS.format(model=model.name, chunks=_CHUNKS))
        action = Message("compute the loss in chunks of tokens")
        return Advice(
            "chunked_loss", Cost.TIME, action, "same results", _with_chunked_loss, code, cause=cause, needs_code=True
        )
    action = Message(f"run the output layer and the loss on {_CHUNKS} chunks of tokens, each under `checkpoint`")
    if not facts.loop.has_backward:
        action = Message("compute logits only for the tokens that you need (`logits_to_keep`), or in chunks")
    return Advice("chunked_loss", Cost.TIME, action, "same results", scaling(_is_logits, 1 / _CHUNKS), cause=cause)


def kv_cache(facts: Facts) -> Advice | None:
    def is_cache(allocation: Allocation) -> bool:
        return allocation.role is PeakRole.KV_CACHE

    model = facts.model
    size = most_of(facts.allocations, is_cache)
    if not (model and size):
        return None
    cause = Message(f"The KV cache takes {format_size(size)}{largest_array(facts.allocations, is_cache)}.")
    arrays = [allocation.array for allocation in filter(is_cache, facts.allocations) if allocation.array]
    slots = max((array.shape[-2] for array in arrays if len(array.shape) > 2), default=0)
    if facts.used_positions and slots >= 4 * facts.used_positions:
        action = Message(f"size the cache (`max_cache_len`) for the tokens that you need, not {slots:,}")
        return Advice("kv_cache", Cost.NOTHING, action, "same results", None, cause=cause)
    if not facts.loop.is_generating:
        return Advice(
            "kv_cache", Cost.NOTHING, Message("`use_cache=False`"), "same results", removing(is_cache), cause=cause
        )
    code = code_for(model, f'{model.name}.generation_config.cache_implementation = "offloaded"')
    action = Message('`generate(..., cache_implementation="offloaded")`')
    # The layer that runs and the next one stay on the GPU.
    change = scaling(is_cache, min(1, 3 / model.blocks.count) if model.blocks else 1)
    return Advice("kv_cache", Cost.HOST_RAM, action, "same results, slower", change, code, cause=cause)


def convolution_workspaces(facts: Facts) -> Advice | None:
    is_workspace = used_for(Use.CONVOLUTION)
    size = most_of(at_peak(facts.allocations), is_workspace)
    if not facts.loop.tries_convolutions or size * 10 < peak_of(facts.allocations):
        return None
    code = "torch.backends.cudnn.benchmark = False"
    cause = Message(f"`cudnn.benchmark` tries workspaces of up to {format_size(size)}, once for each new shape.")
    action = Message(f"`{code}`")
    # Which workspaces cuDNN would choose without trying is not known.
    return Advice("cudnn_benchmark", Cost.NOTHING, action, "may be slower", None, f"import torch; {code}", cause=cause)


def _split_batch(facts: Facts, share: float) -> Change:
    def is_per_sample(allocation: Allocation) -> bool:
        if not allocation.is_new or allocation.use in _NOT_PER_SAMPLE:
            return False
        if allocation.role is PeakRole.VARIABLES and allocation.array:
            return allocation.array.shape[:1] == (facts.loop.batch_size,)
        return allocation.role in OF_A_PASS

    def change(allocations: Sequence[Allocation]) -> list[Allocation]:
        changed = scaling(is_per_sample, share)(allocations)
        if not facts.loop.has_backward:
            return changed
        # Accumulated gradients are there throughout.
        gradients = [allocation for allocation in changed if allocation.role is PeakRole.GRADIENTS]
        start = min(allocation.start for allocation in changed)
        end = max(allocation.end for allocation in changed)
        others = [allocation for allocation in changed if allocation.role is not PeakRole.GRADIENTS]
        return [*others, Allocation(start, end, peak_of(gradients), PeakRole.GRADIENTS, is_new=True)]

    return change


def _smaller_sizes(batch_size: int) -> Iterator[int]:
    while batch_size > 1:
        batch_size = -(-batch_size // 2)
        yield batch_size


def smaller_batch(facts: Facts) -> Advice | None:
    loop = facts.loop
    if not (facts.model and loop.batch_size) or loop.batch_size == 1 or facts.has_smallest_batch:
        return None
    for size in _smaller_sizes(loop.batch_size):
        change = _split_batch(facts, size / loop.batch_size)
        if facts.room_bytes is None or fits(change(facts.allocations), facts.room_bytes):
            break
    steps = loop.accumulation * -(-loop.batch_size // size)
    action = f"a batch of {size:,} instead of {loop.batch_size:,}"
    if loop.framework is Framework.TRAINER and loop.is_evaluating:
        action = f"`per_device_eval_batch_size={size}`"
    elif loop.framework is Framework.TRAINER:
        action = f"`per_device_train_batch_size={size}, gradient_accumulation_steps={steps}`"
    elif loop.framework is Framework.LIGHTNING and loop.has_backward:
        action += f", with `Trainer(accumulate_grad_batches={steps})`"
    elif loop.has_backward:
        times = "twice" if steps == 2 else f"{steps} times"
        action += f", with `(loss / {steps}).backward()` on {times} as many before each `step()`"
    effect = "the same effective batch" if loop.has_backward else "same results"
    changes_results = loop.has_backward and facts.model.has_batch_norm
    if changes_results:
        effect += ", but not for BatchNorm"
    return Advice("smaller_batch", Cost.SMALLER_BATCH, Message(action), effect, change, "", changes_results)


RULES: list[Rule] = [
    no_backward_pass,
    frozen_module,
    checkpointing,
    score_matrix,
    large_vocabulary,
    kv_cache,
    convolution_workspaces,
    smaller_batch,
]
