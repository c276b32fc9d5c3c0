"""--compile works or is refused in the first step, and takes torch's modes."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks, start
from torch import nn
from toys import assert_near, fit, last_weights

from trainer import Trainer, UsageError
from trainer.settings.flags import parse_config


@pytest.mark.parametrize(
    ("flags", "value"),
    [("", False), ("--compile", True), ("--compile=False", False), ("--compile max-autotune", "max-autotune")],
)
def test_the_flag_is_a_switch_or_a_mode(flags, value):
    assert parse_config(Trainer.Config, {}, flags.split(), "train.py").compile == value


def test_an_unknown_mode_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"--compile is 'fast'.*reduce-overhead"):
        Trainer.Config(compile="fast")


class CallsParts(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model[1:](self.model[0](batch[0])), batch[1])


def fails(graph, inputs):
    raise RuntimeError("Python.h: No such file")


def compile_with(backend, task=Trainer, **settings):
    nn.Module.compile = functools.partialmethod(nn.Module.compile, backend=backend)
    fit(task, compile=True, save_every=1, **settings)


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["eager", CallsParts], {}, "when the task calls a whole model"),
        ([fails], {}, "Python.h: No such file"),
        (["eager"], {"TORCHDYNAMO_DISABLE": 1}, "switches the compiler off"),
    ],
    ids=["parts", "failure", "disabled"],
)
def test_it_is_refused_in_the_first_step_if_it_fails_or_compiles_nothing(arguments, env, message):
    error = start(1, compile_with, *arguments, env=env).err
    assert message in error.rpartition("UsageError: --compile")[2] and "UsageError: --compile" in error
    assert not list(Path().glob("run/checkpoints/step-*"))


def test_it_is_refused_if_there_is_no_compiler():
    no_compiler = torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with no_compiler, pytest.raises(UsageError, match=r"(?s)--compile.*C\+\+ compiler"):
        fit(compile=True)


class LikeCudaGraphs(torch.autograd.Function):
    """A linear layer that, like a replayed graph, always writes its output and its gradient to the same memory."""

    memory = None

    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs)
        return LikeCudaGraphs.memory[0].copy_(inputs @ weight.T).detach()

    @staticmethod
    def backward(ctx, gradient):
        return None, LikeCudaGraphs.memory[1].copy_(gradient.T @ ctx.saved_tensors[0]).detach()


class KeepsOutputs(Trainer):
    def compute_loss(self, batch):
        self.outputs.append(self.model(batch[0]))
        return F.cross_entropy(self.outputs[-1], batch[1])

    def train_step(self, batches):
        self.outputs = []
        super().train_step(batches)
        assert not torch.equal(*self.outputs[:2])


def train_linear(output, mode):
    def compile_as_graphs(model, **options):
        asked.append(options)
        torch._dynamo.utils.counters["stats"]["unique_graphs"] += 1
        model._compiled_call_impl = lambda inputs: LikeCudaGraphs.apply(inputs, model.weight)

    asked = []
    nn.Module.compile = compile_as_graphs
    LikeCudaGraphs.memory = [torch.empty(shape, dtype=torch.float64) for shape in ((3, 3), (3, 4))]
    torch.manual_seed(0)
    fit(KeepsOutputs, nn.Linear(4, 3, bias=False), output=output, compile=mode, micro_batch_size=3, precision="fp64")
    return asked


@pytest.mark.parametrize("ranks", [1, 2])
def test_outputs_and_gradients_survive_the_next_run_of_a_cuda_graph(ranks):
    on_ranks(1, train_linear, "eager", False)
    assert on_ranks(ranks, train_linear, "run", "reduce-overhead") == [[{"mode": "reduce-overhead"}]] * ranks
    assert_near(last_weights(), last_weights("eager"))
    assert "records CUDA graphs on a GPU only" in Path("run/log.txt").read_text()
