"""--compile works or is refused in the first step, and takes torch's modes."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks, start
from torch import nn
from toys import assert_near, fit, last_weights, points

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


@pytest.fixture
def graphs(monkeypatch):
    """The names of the operations in each graph that is compiled from now on."""

    def backend(graph, inputs):
        found.append([str(getattr(node.target, "__name__", node.target)) for node in graph.graph.nodes])
        return graph.forward

    found, compile = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options | {"backend": backend})
    )
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.2)

    def forward(self, inputs):
        return inputs + self.dropout(self.linear(inputs).tanh())


def deep(blocks):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *(Block() for _ in range(blocks)), nn.Linear(8, 3))


class Annealed(Trainer):
    def compute_loss(self, batch):
        logits = self.model(batch[0])
        self.meters.update({"size": logits.abs().mean()})
        return F.cross_entropy(logits, batch[1]) + self.progress.step / 100 * logits.cosh().mean()

    def train_step(self, batches):
        self.copy = copy.deepcopy(self.model)
        assert self.copy.forward.__self__ is self.copy
        del self.copy
        super().train_step(batches)


@pytest.mark.parametrize("blocks", [3, 12])
def test_the_loss_is_compiled_and_repeated_blocks_once_and_the_run_is_the_eager_one(blocks, graphs):
    settings = {"steps": 14, "eval_every": 5, "val_data": points(9), "precision": "fp64", "model_ema": True}
    fit(Annealed, deep(blocks), output="eager", **settings)
    task = fit(Annealed, deep(blocks), compile=True, **settings)
    assert sum(graph.count("tanh") for graph in graphs) == 1
    assert 1 <= sum("cosh" in graph and "cross_entropy" in graph for graph in graphs) <= 2
    assert_near(last_weights(), last_weights("eager"))
    assert not any("forward" in vars(layer) for layer in task.model.modules())


class CallsParts(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model[1:](self.model[0](batch[0])), batch[1])


def test_a_loss_that_calls_only_parts_of_a_model_takes_them_in(graphs):
    fit(CallsParts, compile=True)
    assert any("linear" in graph and "cross_entropy" in graph for graph in graphs)


@pytest.mark.parametrize("regional", [False, True])
def test_the_launchers_dynamo_settings_are_followed(regional, monkeypatch):
    asked, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: asked.append(options) or compile(function, **options)
    )
    launcher = {"BACKEND": "EAGER", "USE_FULLGRAPH": "True", "USE_DYNAMIC": "True"}
    for name, value in (launcher | {"USE_REGIONAL_COMPILATION": str(regional)}).items():
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", value)
    tf32 = torch.backends.cuda.matmul.allow_tf32
    assert fit(model=deep(3)).config.compile == "default"
    whole = {"mode": "default", "backend": "eager", "fullgraph": True, "dynamic": True}
    assert asked[:-1] == ([whole | {"fullgraph": False}, *[whole] * 3] if regional else [whole])
    assert asked[-1]["backend"] == "eager" and torch.backends.cuda.matmul.allow_tf32 == tf32
    with pytest.raises(UsageError, match=r"launcher.*--bitwise"):
        fit(bitwise=True, output="other")


def fails(graph, inputs):
    raise RuntimeError("Python.h: No such file")


def compile_with(backend):
    compile = torch.compile
    torch.compile = lambda function, **options: compile(function, **options | {"backend": backend})
    fit(compile=True, save_every=1)


@pytest.mark.parametrize(
    ("backend", "env", "message"),
    [(fails, {}, "Python.h: No such file"), ("eager", {"TORCHDYNAMO_DISABLE": 1}, "switches the compiler off")],
    ids=["failure", "disabled"],
)
def test_it_is_refused_in_the_first_step_if_it_fails_or_compiles_nothing(backend, env, message):
    error = start(1, compile_with, backend, env=env).err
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
    def compile_as_graphs(function, **options):
        if not isinstance(model := getattr(function, "__self__", None), nn.Module):
            return function
        asked.append(options)
        torch._dynamo.utils.counters["stats"]["unique_graphs"] += 1
        return lambda inputs: LikeCudaGraphs.apply(inputs, model.weight)

    asked = []
    torch.compile = compile_as_graphs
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
