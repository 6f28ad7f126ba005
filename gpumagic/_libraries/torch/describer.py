"""The `Describer` for PyTorch: its readers of models and calls, with what is read while the code runs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.introspection import class_name, mro_of
from gpumagic._core.patching import around_calls
from gpumagic._libraries.describing import Describer, SavedGraph
from gpumagic._libraries.torch.allocator import has_counters, has_started, statistics
from gpumagic._libraries.torch.failed_call import CallReader
from gpumagic._libraries.torch.modules import attributes_of, forward_lines
from gpumagic._libraries.torch.saved import read_graph
from gpumagic._libraries.tracing import Stack
from gpumagic._records.facts import Framework, Loop

_TRAINER = "transformers/trainer.py"
_LIGHTNING = ("lightning/pytorch/trainer/trainer.py", "pytorch_lightning/trainer/trainer.py")
_EVALUATING = ("evaluation_loop", "prediction_loop", "_evaluation_step", "_predict_step")
_NEW_HIGH = 1.02
_FIRST_WITH_BFLOAT16 = 8


class TorchDescriber(CallReader, Describer):
    def line_in_block(self, model: Any) -> Callable[[Stack], int | None] | None:
        found = self.blocks_of(model)
        if not found or found[0].segments or type(found[1][0]) is self._torch.nn.Sequential:
            return None
        lines = frozenset(forward_lines(type(found[1][0])))
        return lambda stack: next((frame[1] for frame in reversed(stack) if frame[:2] in lines), None)

    def read_graph(self, values: Iterable[Any], trained: Collection[int]) -> SavedGraph:
        tensors = [value for value in values if issubclass(type(value), self._torch.Tensor)]
        return read_graph(self._reader, tensors, trained) if self._reader.graphs.shows_saved else SavedGraph()

    @contextmanager
    def watching_graphs(self, trained: Collection[int], read: Callable[[SavedGraph], None]) -> Iterator[None]:
        torch = self._torch
        highest = 0

        def before_backward(tensors: Any = (), *_: object, **__: object) -> AbstractContextManager[None]:
            nonlocal highest
            # Checkpointing starts backward passes inside another, whose engine is freeing what this would read.
            is_outermost = torch._C._current_graph_task_id() < 0
            if is_outermost and not torch.compiler.is_compiling() and has_started(torch) and has_counters(torch):
                with warn_on_fault("read the autograd graph"):
                    counters = (statistics(torch, ordinal) for ordinal in range(torch.cuda.device_count()))
                    level = sum(device["allocated_bytes"]["all"]["current"] for device in counters)
                    if level > highest * _NEW_HIGH:
                        highest = level
                        read(self.read_graph(tensors, trained))
            return nullcontext()

        with around_calls(torch.autograd, "_engine_run_backward", before_backward):
            yield

    def node_count(self) -> int:
        return int(self._torch._C._autograd._get_sequence_nr())

    def loop_of(self, stack: Stack, values: Iterable[Any]) -> Loop:
        places = [(filename.replace("\\", "/"), function) for filename, _, function in stack]
        framework = Framework.NONE
        if any(filename.endswith(_TRAINER) for filename, _ in places):
            framework = Framework.TRAINER
        elif any(filename.endswith(_LIGHTNING) for filename, _ in places):
            framework = Framework.LIGHTNING
        is_in_framework = framework is not Framework.NONE
        return Loop(
            framework,
            accumulation=max(map(_accumulation_of, values), default=1) if is_in_framework else 1,
            is_recomputing=any(filename.endswith("torch/utils/checkpoint.py") for filename, _ in places),
            is_evaluating=is_in_framework and any(function in _EVALUATING for _, function in places),
            is_generating=any(filename.endswith("transformers/generation/utils.py") for filename, _ in places),
            is_loading=any(filename.endswith("torch/serialization.py") for filename, _ in places),
            tries_convolutions=self._torch.backends.cudnn.benchmark,
            has_bfloat16=self._has_bfloat16(),
        )

    def _has_bfloat16(self) -> bool:
        cuda = self._torch.cuda
        return has_started(self._torch) and cuda.get_device_capability(0)[0] >= _FIRST_WITH_BFLOAT16


def _accumulation_of(value: object) -> int:
    if "Trainer" not in map(class_name, mro_of(type(value))):
        return 1
    fields = attributes_of(value)
    arguments = attributes_of(fields.get("args"))
    count = arguments.get("gradient_accumulation_steps") or fields.get("accumulate_grad_batches")
    return count if type(count) is int else 1
