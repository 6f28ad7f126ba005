"""The PyTorch adapter on real CPU tensors, which it is told to take for the GPU's."""

import types
import warnings
from pathlib import Path

import pytest

import gpumagic
from gpumagic._libraries.torch import Adapter
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.references import held_by_others
from tests.support.ledgers import holders, paths, sizes

torch = pytest.importorskip("torch")
FLOATS_PER_MIB = 2**18
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")
needs_saved_tensors = pytest.mark.skipif(not SHOWS_SAVED, reason="this PyTorch hides what its graphs keep")


class CpuAdapter(Adapter):
    def devices_of(self, tensors):
        return [0] * len(tensors)

    def pools(self, ordinal):
        return ()


@pytest.fixture(autouse=True)
def _cpu_as_gpu(cp, monkeypatch):
    cp.empty(1)
    monkeypatch.setattr(this_runtime(), "libraries", lambda: [CpuAdapter(torch)])
    monkeypatch.setattr("gpumagic._snapshot.allocations._ALIGNED_BITS", 6)  # PyTorch aligns CPU tensors to 64 bytes


@pytest.fixture
def _always_search(monkeypatch):
    """CPU tensors have no pool whose unexplained bytes would start the search."""
    monkeypatch.setattr("gpumagic._snapshot.search._is_unexplained", lambda _: True)
    monkeypatch.setattr("gpumagic._snapshot.search._search_heap", lambda _: None)


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False))
    model.register_buffer("scale", torch.ones(2 * FLOATS_PER_MIB))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_module_owns_its_weights_even_if_the_optimiser_came_first():
    model, opt = trained()
    rows = holders({"opt": opt, "model": model})
    assert rows["model"].detail == "Sequential: weights 1 MiB, gradients 1 MiB, buffers 2 MiB"
    assert rows["model"].also_held_by == ("opt",)
    assert rows["opt"].detail == "Adam: state 2 MiB; 2 MiB more is counted under model"
    assert paths({"model": model}) == {"model[0].weight", "model[0].weight.grad", "model.scale"}


def test_an_optimiser_keeps_a_deleted_model():
    assert holders({"opt": trained()[1]})["opt"].detail == "Adam: weights 1 MiB, gradients 1 MiB, state 2 MiB"


def test_outputs_kept_on_a_module_are_not_called_buffers():
    model = trained()[0]
    model[0].seen = [torch.ones(FLOATS_PER_MIB) for _ in range(5)]
    expected = "Sequential: weights 1 MiB, gradients 1 MiB, buffers 2 MiB, other 5 MiB, the largest in model[0].seen"
    assert holders({"model": model})["model"].detail == expected


def test_why_groups_a_trainer_by_role(shell):
    model, optimizer = trained()
    model.append(torch.nn.Linear(512, 1024, bias=False).requires_grad_(False))
    shell.push({"trainer": types.SimpleNamespace(optimizer=optimizer, wrapped=[[model]])})
    del model, optimizer
    shell.run("%gpumem why trainer -o answer")
    answer = shell.user_ns["answer"]
    assert {(part.path, part.role): round(part.size_bytes / 2**20) for part in answer.parts} == {
        ("trainer.optimizer", "state"): 2,
        ("trainer.wrapped[0][0]", "weights"): 1,
        ("trainer.wrapped[0][0]", "gradients"): 1,
        ("trainer.wrapped[0][0]", "frozen weights"): 2,
        ("trainer.wrapped[0][0]", "buffers"): 2,
    }
    assert sum(part.size_bytes for part in answer.parts) == answer.size_bytes
    assert "optimizer.param_groups[0]['params'][0]" in shell.run("%gpumem why trainer.wrapped[0][0][0].weight")


@pytest.mark.usefixtures("_always_search")
@needs_saved_tensors
def test_a_models_output_that_keeps_a_graph_is_told_of_no_grad():
    w = torch.ones(FLOATS_PER_MIB, requires_grad=True)
    assert "no_grad" in holders({"w": w, "out": w.tanh().tanh().tanh() + 1})["out"].advice


def test_a_view():
    rows = holders({"head": torch.ones(4 * FLOATS_PER_MIB)[:1]})
    assert (rows["head"].size_bytes >> 20, rows["head"].advice) == (4, "use `.clone()`")


def test_sparse_tensors():
    count = FLOATS_PER_MIB
    with warnings.catch_warnings(action="ignore"):
        coo = torch.sparse_coo_tensor(torch.arange(count)[None], torch.ones(count))
        csr = torch.sparse_csr_tensor(torch.tensor([0, count]), torch.arange(count), torch.ones(count))
    assert sizes({"pair": [coo, csr], "dense": torch.ones(count)}) == {"pair": pytest.approx(6, 1e-3), "dense": 1}
    assert paths({"coo": coo}) == {"coo._indices()", "coo._values()"}


def test_a_subclass_and_modes_see_nothing():
    calls = []

    class Spy(torch.Tensor):
        grad = shape = property(calls.append)

        @classmethod
        def __torch_function__(cls, function, *_, **__):
            calls.append(function)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, *_, **__):
            calls.append(function)

    spy = torch.ones(FLOATS_PER_MIB).as_subclass(Spy)
    spy.extra = torch.ones(FLOATS_PER_MIB)
    inner = torch.ones(FLOATS_PER_MIB, requires_grad=True) * 2
    with Mode(), warnings.catch_warnings(action="error"):
        assert sizes({"spy": spy, "inner": inner}) == {"spy": 2, "inner": 1}
    assert calls == []


@pytest.mark.usefixtures("_always_search")
@needs_saved_tensors
def test_an_autograd_graph_is_charged_to_the_tensor_that_keeps_it():
    w = torch.ones(FLOATS_PER_MIB, requires_grad=True)
    rows = holders({"losses": [w.tanh().mean() for _ in range(8)], "w": w})
    assert {name: row.size_bytes >> 20 for name, row in rows.items()} == {"losses": 8, "w": 1}
    assert ".item()" in rows["losses"].advice
    assert rows["losses"].items[0].path.endswith(".grad_fn.<TanhBackward0>.saved_result")


@pytest.mark.usefixtures("_always_search")
@needs_saved_tensors
def test_custom_functions_and_checkpoints_are_read_without_recomputing():
    from torch.utils.checkpoint import checkpoint

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x * 2)
            context.extra = x * 3
            return x.sum()

    runs = []
    w = torch.ones(FLOATS_PER_MIB, requires_grad=True)
    variables = {
        "w": w,
        "custom": Custom.apply(w),
        "checkpointed": checkpoint(lambda x: runs.append(1) or x.exp().exp().sum(), w + 1, use_reentrant=False),
    }
    found = sizes(variables)
    assert (round(found["custom"]), round(found["checkpointed"])) == (2, 1)
    assert runs == [1]


@pytest.mark.usefixtures("_always_search")
def test_a_hook_that_keeps_activations():
    def attach(layer):
        seen = []
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))

    model = torch.nn.Sequential(torch.nn.ReLU())
    attach(model[0])
    model(torch.ones(2 * FLOATS_PER_MIB))
    row = holders({"model": model})["model"]
    assert (row.kind, row.size_bytes >> 20) == ("hook", 2)
    assert "a hook in model[0]._forward_hooks" in row.detail


CYCLE = """
import torch, warnings, weakref
w = torch.ones(2**20, requires_grad=True); alive = weakref.ref(w.untyped_storage())
with warnings.catch_warnings(action="ignore"): w.tanh().sum().backward(create_graph=True)
"""


@needs_saved_tensors
def test_a_reset_breaks_the_cycle_of_a_gradient_with_a_graph(shell):
    shell.run(CYCLE)
    assert "backward(create_graph=True)" in shell.run("%gpureset --dry-run w")
    assert shell.user_ns["w"].grad is not None
    shell.run("%gpureset w")
    assert shell.user_ns["alive"]() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("holder", "tensor"),
    [
        ("other = [w]", "other[0]"),
        ("other = w.sum()", "other.grad_fn.next_functions[0][0].variable"),
        ("import atexit; other = weakref.ref(atexit.register(lambda w=w: w))", "other()()"),
    ],
)
def test_a_gradient_that_something_else_reaches_is_left_alone(shell, holder, tensor):
    shell.run(f"{CYCLE}{holder}\n%gpureset w")
    assert shell.ev(f"{tensor}.grad is not None")
    shell.run(f"{tensor}.grad = None\nimport atexit\nif callable(other): atexit.unregister(other())")


@needs_saved_tensors
@pytest.mark.slow
@pytest.mark.usefixtures("_always_search")
@pytest.mark.parametrize("holder", ["other", "torch.kept"])
def test_no_memory_is_promised_that_another_tensors_graph_keeps(shell, monkeypatch, holder):
    monkeypatch.setattr(torch, "kept", None, raising=False)
    shell.run(f"import torch; out = torch.ones(2**20, requires_grad=True).tanh() + 1; {holder} = out.sum()")
    assert "would give back about 4 MiB" in shell.run("%gpureset --dry-run out")


@pytest.mark.slow
def test_why_promises_nothing_of_an_exported_tensor(shell):
    shell.run("import torch; a = torch.ones(2**20); capsule = a.__dlpack__()")
    shown = shell.run("%gpumem why a")
    assert ("4 MiB may stay" in shown, "freed" in shown, "%gpureset" in shown) == (True, False, False)
    shell.run("del capsule")
    assert "4 MiB is freed when a goes" in shell.run("%gpumem why a")


@needs_saved_tensors
@pytest.mark.slow
@pytest.mark.usefixtures("_always_search")
@pytest.mark.parametrize(
    "value", ["torch.ones(2**20).to_sparse()", "checkpoint(torch.exp, w * 3, use_reentrant=False)"]
)
def test_why_is_sure_of_what_only_pytorch_holds_for_a_tensor(shell, value):
    shell.run("import torch; from torch.utils.checkpoint import checkpoint; w = torch.ones(2**20, requires_grad=True)")
    shown = shell.run(f"a = {value}\n%gpumem why a")
    assert ("is freed when a goes" in shown, "may stay" in shown) == (True, False)


def test_a_release_that_hides_saved_tensors_is_said_to():
    assert bool(Adapter(torch).naming.why_unnamed()) == (not SHOWS_SAVED)


@pytest.mark.usefixtures("_always_search")
def test_no_unpack_hook_runs():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], unpacked.append):
        loss = torch.ones(FLOATS_PER_MIB, requires_grad=True).tanh().sum()
    assert (round(sizes({"loss": loss})["loss"]), unpacked) == (2 if SHOWS_SAVED else 1, [])


def test_tensors_off_the_gpu_are_left_out(monkeypatch):
    monkeypatch.setattr(this_runtime(), "libraries", lambda: [Adapter(torch)])
    assert sizes({"host": torch.ones(FLOATS_PER_MIB), "meta": torch.ones(8, device="meta")}) == {}


@pytest.mark.newest_only
def test_the_private_names_that_the_adapter_uses_exist():
    # The CPU build lacks the CUDA functions, but declares them.
    declared = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    for name in (
        "_cuda_clearCublasWorkspaces",
        "_cuda_isHistoryEnabled",
        "_cuda_record_memory_history",
        "_cuda_record_memory_history_legacy",
        "_host_emptyCache",
    ):
        assert f"def {name}(" in declared
    assert all(map(callable, [torch.cuda._lazy_call, torch.cuda.memory._snapshot, torch.Tensor._use_count]))


@pytest.mark.newest_only
def test_the_count_of_a_storages_users():
    whole = torch.ones(8)
    view = whole[2:]
    assert Adapter(torch).references.are_all_users([whole, view])
    assert not Adapter(torch).references.are_all_users([whole])


def test_fake_tensors_hold_nothing_and_do_not_warn():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        fake = torch.empty(FLOATS_PER_MIB)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert sizes({"both": [fake, torch.ones(FLOATS_PER_MIB)]}) == {"both": 1}
    assert caught == []


def test_a_reset_drops_a_traceback_that_would_keep_gradients_alive(shell):
    shell.push({"model": trained()[0]})
    shell.run("def step(held): 1 / 0")
    shell.run("step([model.scale])")
    assert not gpumagic.reset().dropped_traceback
    shell.run("step([model[0].weight.grad])")
    assert gpumagic.reset().dropped_traceback


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
F = torch.nn.functional


def with_rows_set(x, indices):
    copy = x.clone()
    copy[indices] = 1.5
    return copy


# Each takes a matrix of 4 by 4 and two indices. Some also take negative ones.
INDEXING = [
    (lambda x, i: x[i], True),
    (lambda x, i: x[i.tolist()], True),
    (lambda x, i: x[None, :, i.int()], True),
    (lambda x, i: x.expand(2, 3, 4, 4)[x[:2, :3] > -1, i[1:]], True),
    (lambda x, i: x.clone().index_put_((i,), x[0]), True),
    (with_rows_set, True),
    (lambda x, i: x.index_fill(-1, i, 0), True),
    (lambda x, i: x[0].take(i), True),
    (lambda x, i: x.index_select(1, i), False),
    (lambda x, i: x.gather(0, i[:, None].expand(2, 4)), False),
    (lambda x, i: x.scatter(0, i[:, None], 1.0), False),
    (lambda x, i: x.clone().scatter_add_(0, i[:, None], x[:2, :1]), False),
    (lambda x, i: x.index_add(0, i, x[:2], alpha=2), False),
    (lambda x, i: x.index_copy(0, i, x[:2]), False),
    (lambda x, i: F.embedding(i, x), False),
    (lambda x, i: F.embedding(i, x.clone(), max_norm=1), False),
    (lambda x, i: F.embedding_bag(i[None], x), False),
    (lambda x, i: F.cross_entropy(x[:3], F.pad(i, (0, 1), value=-100)), False),
    (lambda x, i: F.cross_entropy(x[:2, :, None, None], i[:, None, None]), False),
    (lambda x, i: torch.vmap(lambda row: row[i])(x), True),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("operation", "counts_from_end"), INDEXING)
def test_a_trial_refuses_only_the_indices_that_are_out_of_range(operation, counts_from_end, device):
    x = torch.arange(16.0, device=device).reshape(4, 4).requires_grad_()

    def run(index):
        result = operation(x, torch.tensor([1, index], device=device))
        return result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist()

    good = [0, 3, -4] if counts_from_end else [0, 3]
    expected = list(map(run, good))
    with Adapter(torch).fitting.guard(print):
        assert list(map(run, good)) == expected
        for index in (4, -5 if counts_from_end else -1):
            with pytest.raises(IndexError, match=f"index {index} is out of range for a dimension of size 4"):
                run(index)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::gather", "BackendSelect")


@pytest.mark.newest_only
def test_a_trial_leaves_compiled_code_and_other_kinds_of_tensor_alone():
    graphs = []
    compiled = torch.compile(
        lambda x, i: x[i] + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    index = torch.tensor([1, 2])
    with Adapter(torch).fitting.guard(print), warnings.catch_warnings(action="ignore"):
        assert (compiled(torch.arange(3), index).tolist(), len(graphs)) == ([2, 3], 1)
        assert torch.empty(3, device="meta")[index.to("meta")].shape == (2,)
        assert torch.eye(3).to_sparse().index_select(0, index).to_dense().sum() == 2
        assert F.embedding(torch.nested.nested_tensor([index, index[:1]]), torch.eye(3)).is_nested
        assert torch.ones(3)[index[:0]].numel() == 0


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this build does not count a storage's users")
def test_a_storage_that_was_looked_at_is_held_only_if_an_unknown_tensor_uses_it():
    adapter = CpuAdapter(torch)
    objects = [torch.ones(8), torch.ones(8)]
    objects += [tensor.untyped_storage() for tensor in objects]
    export = torch._C._to_dlpack(objects[1].detach())
    assert list(map(id, held_by_others([adapter], objects))) == [id(objects[3])]
    del export
    assert held_by_others([adapter], objects) == []
