"""Whatever is saved comes back as it was."""

import copy
import tempfile
from pathlib import Path

import pytest
import timm.optim
import torch
from accelerate import Accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trainer import Checkpoints, Trainer
from trainer.run.optimizer_state import NamedOptimizer
from trainer.run.tensors import Snapshot, load_nested
from trainer.step.optimizers import create_optimizer, prepare_optimizer

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
# Those of Apex and bitsandbytes need a GPU, and AdaHessian is refused.
OPTIMIZERS = [
    *timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian"]),
    *("lookahead_adamw", "lookahead_sgd"),
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (9 * torch.rand(shape, generator=generator)).to(draw(st.sampled_from(DTYPES)))
    views = [
        lambda: tensor,
        lambda: tensor.permute(draw(st.permutations(range(len(shape))))),
        lambda: tensor[None].expand(2, *shape),
        lambda: tensor.flatten()[1::2],
    ]
    return draw(st.sampled_from(views))()


keys = st.text("ab/'.0", max_size=3) | st.integers(0, 2) | st.just("__metadata__")
nests = st.recursive(
    tensors() | st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(DTYPES),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner) | inner.map(lambda x: [x, x])
    ),
    max_leaves=8,
)


def described(nest):
    if isinstance(nest, dict):
        return {key: described(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(map(described, nest))
    return repr((nest.dtype, nest.shape, nest.tolist()) if isinstance(nest, torch.Tensor) else nest)


@given(st.dictionaries(keys, nests), st.dictionaries(keys, nests))
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
def test_any_nest_of_tied_strided_empty_or_bf16_tensors_comes_back(earlier, nest):
    with tempfile.TemporaryDirectory() as folder:
        Snapshot("nest", nest, Snapshot("nest", earlier)).write(Path(folder, "nest"))
        assert described(load_nested(Path(folder, "nest"))) == described(nest)


def take_steps(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        model(torch.randn(4, 2, 3, 3).to(model[0].weight)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
@given(st.integers(0, 7), st.booleans(), st.sampled_from([0.0, 0.1]))
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
def test_every_timm_optimizer_goes_on_bit_for_bit(name, done, channels_last, decay):
    def build():
        model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
        model.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        config = Trainer.Config(opt=name, lr=0.01, weight_decay=decay)
        prepare_optimizer(optimizer := create_optimizer(model, config, torch.device("cpu")))
        return model, optimizer, {"model": model, "optimizer": NamedOptimizer(optimizer, {"model": model})}

    *unbroken, saved = build()
    *resumed, restored = build()
    take_steps(*unbroken, range(done))
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Accelerator(cpu=True), folder)
        checkpoints.load(checkpoints.save(done, saved), restored)
    before = copy.deepcopy(unbroken[0].state_dict())
    for model, optimizer in unbroken, resumed:
        take_steps(model, optimizer, range(done, 14))
    assert described(resumed[0].state_dict()) == described(unbroken[0].state_dict()) != described(before)
