"""What would fail only on a GPU, held on a CPU by looking for its cause."""

import json
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset
from torchvision.tv_tensors import Mask
from toys import fit, last_checkpoint, mlp, points

from trainer import Trainer, UsageError
from trainer.core.distributed import rank_group
from trainer.data.loader import Loader
from trainer.data.order import Job


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("loss_fn", [None, nn.CrossEntropyLoss(), F.cross_entropy])
@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (5,)), (nn.Conv2d, (4, 5))])
def test_a_label_on_each_token_or_pixel_needs_no_kernel_that_a_deterministic_gpu_lacks(layer, shape, loss_fn):
    inputs, labels = torch.randn(8, 2, *shape), torch.randint(3, (8, *shape))
    labels[0] = -100
    data, model = TensorDataset(inputs, labels), layer(2, 3, 1)
    trainer = Trainer(Trainer.Config(batch_size=8), model=model, val_data=data, loss_fn=loss_fn)
    with Operators() as ours:
        losses = [trainer.evaluate()["val/loss"], trainer.compute_loss([inputs, labels]).value.item()]
    with Operators() as plain:
        expected = F.cross_entropy(model(inputs), labels).item()
    assert losses == pytest.approx([expected, expected])
    assert "nll_loss2d_forward" in plain.names - ours.names


def with_expanded_tensors(samples):
    return {"places": torch.arange(3).expand(len(samples), 3), "mask": Mask(torch.ones(1, 2).expand(2, 2))}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_tensor_is_copied_before_it_would_be_pinned(workers):
    loader = Loader(range(2), torch.device("cpu"), workers=workers, collate_fn=with_expanded_tensors)
    if workers:
        loader._to_device = lambda batch: batch  # DataLoader pins it before this is called.
    ((batch, *_),) = loader.load([Job(0, [0, 1])])
    for tensor in batch.values():
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)  # as pinning does
    assert batch["places"].tolist() == [[0, 1, 2]] * 2 and type(batch["mask"]) is Mask


def refusal_with_sync_batchnorm(micro_batch_size):
    with pytest.raises(UsageError) as error:
        fit(model=nn.SyncBatchNorm.convert_sync_batchnorm(mlp(norm=True)), micro_batch_size=micro_batch_size)
    return str(error.value)


@pytest.mark.parametrize(("size", "cause"), [(4, "2 ranks do not divide 3"), ("auto", "each rank alone")])
def test_a_models_own_sync_batchnorm_is_refused_where_the_ranks_would_call_it_unequally(size, cause):
    for message in on_ranks(2, refusal_with_sync_batchnorm, size):
        assert "SyncBatchNorm" in message and cause in message


def timeouts_of_groups():
    config = Trainer.Config(shard=True, shard_group=2, hang_timeout="77m", validation_batch_size=4)
    trainer = Trainer(config, model=mlp(), val_data=points(16))
    earlier = rank_group(trainer.accelerator, 2)  # as --sync-bn-group makes it, which a CPU cannot train with
    trainer.evaluate()
    groups = [earlier, rank_group(trainer.accelerator, 2), *trainer.model[0].weight.device_mesh.get_all_groups()]
    return [group._get_backend(torch.device("cpu")).options._timeout for group in groups]


def test_every_group_of_ranks_waits_for_as_long_as_the_hang_timeout():
    assert on_ranks(4, timeouts_of_groups) == [[timedelta(minutes=77)] * 4] * 4


class LimitedKernel(nn.Linear):
    def __init__(self, most, message):
        super().__init__(4, 3)
        self.most, self.message = most, message

    def forward(self, inputs):
        if len(inputs) > self.most:
            raise RuntimeError(self.message)
        return super().forward(inputs)


NOT_SUPPORTED = "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."


@pytest.mark.parametrize(
    "message",
    [
        NOT_SUPPORTED,
        "GET was unable to find an engine to execute this computation",
        "input tensor must fit into 32-bit index math",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_auto_takes_a_batch_that_a_kernel_refuses_for_too_large(message, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It is slow, and nothing here is large.
    fit(model=LimitedKernel(6, message), micro_batch_size="auto", steps=1)
    assert json.loads((last_checkpoint() / "state.json").read_text())["settings"]["micro_batch_size"] == 6


def test_a_kernels_refusal_is_shown_if_the_size_is_given_or_none_helps():
    with pytest.raises(UsageError, match=f"Lower --micro-batch-size.*{NOT_SUPPORTED}"):
        fit(model=LimitedKernel(6, NOT_SUPPORTED))
    with pytest.raises(RuntimeError, match=NOT_SUPPORTED):
        fit(model=LimitedKernel(0, NOT_SUPPORTED), micro_batch_size="auto", output="auto")
