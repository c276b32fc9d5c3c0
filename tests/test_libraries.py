"""Each private name in trainer/libraries still does what it is used for. A library that drops one fails here first."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm.optim
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from processes import on_ranks
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import ChainDataset, DataLoader, get_worker_info
from toys import fit

from trainer import UsageError
from trainer.libraries import (
    accelerate_internals,
    compiler_internals,
    datasets_internals,
    numpy_internals,
    safetensors_internals,
    timm_internals,
    torch_internals,
    torchmetrics_internals,
    transformers_internals,
)


def test_tensors():
    tensor = torch.zeros(2)
    changes = torch_internals.count_changes(tensor)
    tensor += 1
    assert torch_internals.count_changes(tensor) > changes
    assert torch_internals.is_view(tensor[:1]) and not torch_internals.is_view(tensor)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [each.tolist() for each in torch_internals.indices_and_values(sparse)] == [[[1, 1]], [2, 3]]


def test_dispatch_modes():
    class Recording(torch_internals.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            written = torch_internals.written_arguments(operation, args, kwargs or {})
            seen.append((torch_internals.is_foreach(operation), torch_internals.tree_leaves(written)))
            return operation(*args, **kwargs or {})

    seen, first, second = [], torch.zeros(()), torch.ones(())
    with Recording():
        torch_internals.foreach_add_([first], [second])
        torch.add(first, first, out=second)
        with torch_internals.without_dispatch_modes():
            first.zero_()
    assert seen == [(True, [first]), (False, [second])]


def test_autograd():
    weight = torch.zeros(2, 2, requires_grad=True)
    assert not any(torch_internals.gradient_hooks(weight))
    weight.register_hook(abs)
    weight.register_post_accumulate_grad_hook(print)
    assert [list(hooks.values()) for hooks in torch_internals.gradient_hooks(weight)] == [[abs], [print]]
    places = torch.tensor([[0]])
    for sparse in False, True:
        for result in F.embedding(places, weight, sparse=sparse), weight.gather(0, places, sparse_grad=sparse):
            assert torch_internals.gives_sparse_gradient(result.grad_fn) == sparse


def test_modules():
    layer = nn.BatchNorm1d(1)
    layer.register_buffer("unsaved", torch.zeros(1), persistent=False)
    layer.register_forward_hook(print)
    assert isinstance(layer, torch_internals.BatchNorm) and issubclass(nn.SyncBatchNorm, torch_internals.BatchNorm)
    assert torch_internals.own_parameters(layer)["weight"] is layer.weight
    assert torch_internals.own_buffers(layer)["unsaved"] is layer.unsaved
    assert torch_internals.unsaved_buffers(layer) == {"unsaved"}
    assert list(torch_internals.forward_hooks(layer).values()) == [print]
    assert torch_internals.convert_tensors(layer, lambda tensor: tensor + 1).weight == 2

    state = layer.state_dict()
    assert torch_internals.layer_versions(state)[""] == {"version": 2}
    del state["num_batches_tracked"]
    torch_internals.set_layer_versions(state, {"": {"version": 1}})  # which had no such buffer
    assert not layer.load_state_dict(state, strict=False).missing_keys

    convolution = nn.Conv2d(1, 1, 1)
    setattr(convolution, torch_internals.CONVOLVE, lambda input, weight, bias: weight)
    assert convolution(None) is convolution.weight


def test_optimizers():
    optimizer = SGD(nn.Linear(1, 1).parameters())
    assert not torch_internals.has_scheduler(optimizer)
    before = torch_internals.count_step_hooks(optimizer)
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    assert torch_internals.has_scheduler(optimizer)
    for whole in lr_scheduler.ChainedScheduler(parts), lr_scheduler.SequentialLR(optimizer, parts, [1]):
        assert list(torch_internals.parts_of_scheduler(whole)) == parts
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(print):
        assert torch_internals.count_step_hooks(optimizer) == before + 4
    assert timm_internals.without_lookahead(timm.optim.Lookahead(optimizer)) is optimizer


def test_workers():
    assert torch_internals.is_sampler_of_iterable(DataLoader(ChainDataset([])).batch_sampler.sampler)
    assert not torch_internals.is_sampler_of_iterable(DataLoader([0]).batch_sampler.sampler)
    with torch_internals.as_worker(SimpleNamespace(id=3)):
        assert get_worker_info().id == 3
    assert get_worker_info() is None
    info = torch.utils.data._utils.worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=None)
    with torch_internals.as_worker(info):
        torch_internals.set_dataset_of_worker("own")
        assert get_worker_info().dataset == "own"


def test_the_compiler():
    layer = nn.Identity()
    assert compiler_internals.without_compile_wrapper(torch.compile(layer, backend="eager")) is layer
    with compiler_internals.compiler_options(suppress_errors=True):
        assert torch.compile(lambda tensor: tensor + 3, backend=lambda *_: 1 / 0)(torch.zeros(1)) == 3
    graphs = compiler_internals.count_compiled_graphs()
    torch.compile(lambda tensor: tensor + 1, backend="eager")(torch.zeros(1))
    assert compiler_internals.count_compiled_graphs() == graphs + 1
    with pytest.raises(compiler_internals.compiler_errors()):
        torch.compile(lambda tensor: tensor + 2, backend=lambda *_: 1 / 0)(torch.zeros(1))


def shard_as_torch_changes():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    model = fit(shard=True, steps=1).model
    assert not any(hasattr(layer, "_is_fsdp_managed_module") for layer in model.modules())

    def bypass_wrappers(group, name):
        return getattr(FSDPParamGroup, name).__get__(group) if name == "reshard" else original(group, name)

    original = FSDPParamGroup.__getattribute__
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=r"--shard .* before freeing"):
        patch.setattr(FSDPParamGroup, "__getattribute__", bypass_wrappers)
        fit(shard=True, output="bypassed")
    del FSDPParamGroup.pre_backward
    with pytest.raises(UsageError, match=r"--shard .*pre_backward"):
        fit(shard=True, output="dropped")


def test_fsdp_has_what_is_needed_and_shard_is_refused_if_it_does_not():
    on_ranks(2, shard_as_torch_changes)


def test_torchmetrics():
    metric = pytest.importorskip("torchmetrics").SumMetric(distributed_available_fn=lambda: True)
    assert torchmetrics_internals.reductions(metric)["sum_value"](torch.ones(3)) == 3
    metric.update(1)
    with torchmetrics_internals.refusing_to_sync(sys.exit):
        with pytest.raises(SystemExit):
            metric.compute()
        torchmetrics_internals.note_synced_state(metric)
        assert metric.compute() == 1
    metric.sum_value = torch.tensor(5.0)
    torchmetrics_internals.note_new_state(metric, 7)
    assert (metric.compute(), metric.update_count) == (5, 7)


def test_transformers():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    built = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4))
    built.save_pretrained("model")
    model = transformers.GPT2Model.from_pretrained("model", attn_implementation="eager")
    assert transformers_internals.was_read_by_from_pretrained(model.wte.weight)
    assert not transformers_internals.was_read_by_from_pretrained(built.wte.weight)
    assert "GPT2Block" in transformers_internals.unsplittable_classes(model)
    assert callable(transformers_internals.weight_initializer(model))
    assert transformers_internals.attention_implementation(model.config) == "eager"
    assert not transformers_internals.has_loaded_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    assert transformers_internals.has_loaded_adapter(model)


def test_datasets():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": [0, 1]}).to_iterable_dataset()
    mixed = datasets.interleave_datasets([stream.shuffle(seed=0, buffer_size=5), stream]).map(dict)
    operations = list(datasets_internals.operations_of(mixed))
    assert any(getattr(each, "stopping_strategy", None) == "first_exhausted" for each in operations)
    assert any(getattr(each, "buffer_size", None) == 5 for each in operations)


def test_accelerate_numpy_and_safetensors():
    fit(steps=1)
    assert vars(AcceleratorState()) is accelerate_internals.process_state()
    bits = np.random.PCG64()
    assert numpy_internals.bit_generator(np.random.RandomState(bits)) is bits
    assert safetensors_internals.DTYPES["BF16"] is torch.bfloat16
