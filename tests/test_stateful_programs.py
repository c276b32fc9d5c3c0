"""Programs that are more than a loss over a dataset: drawn data, a carried state, and optimizers with a closure.

Each is compared with the plain float64 loop that its author would write, on 1, 2 and 3 ranks, and after a kill.
"""

import itertools
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import PartialState
from processes import on_ranks, start
from torch import nn
from torch.utils.data import TensorDataset
from toys import Killable, assert_near, assert_same_run, copy_as_if_killed, last_weights, mlp, points, read_metrics

from trainer import Loss, Rows, Trainer, UsageError

STEPS, KILLED_AFTER = 9, 6
SETTINGS = {"steps": STEPS, "save_every": 5, "log_every": 3, "eval_every": STEPS, "keep": 0, "report": False}
SETTINGS |= {"batch_size": 12, "micro_batch_size": 3, "precision": "fp64", "sched": "constant"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Rollouts(Killable, Trainer):
    """A policy's own choices are its data. Each micro-batch has its own environments, which go on from step to step."""

    def build_models(self):
        return {"model": mlp()}

    def build_optimizers(self):
        return {"model": sgd(self.model)}

    def build_loaders(self):
        return {"train": self.loader(self.play)}, {}

    def play(self, size):
        self.carry["position"], batch = play(self.model, self.carry.get("position"), size)
        return batch

    def compute_loss(self, batch):
        return reinforce(self.model, *batch)


def play(policy, position, size):
    position = torch.zeros(size, 4, dtype=torch.float64) if position is None else position
    position = position + torch.randn(size, 4, dtype=torch.float64)
    with torch.no_grad():
        action = torch.multinomial(policy(position).softmax(1), 1)[:, 0]
    return position, (position, action, (action == position[:, :3].argmax(1)).double() - 0.5)


def reinforce(policy, position, action, reward):
    return (F.cross_entropy(policy(position), action, reduction="none") * reward).mean()


def plain_rollouts():
    """It shares nothing with the Trainer but the seed of each micro-batch."""
    model, positions = mlp().double(), [None] * 4
    optimizer = sgd(model)
    for step in range(STEPS):
        batches = []
        for number in range(4):
            torch.manual_seed(SEEDS[step][number])
            positions[number], batch = play(model, positions[number], 3)
            batches.append(batch)
        descend(optimizer, reinforce(model, *map(torch.cat, zip(*batches, strict=True))))
    return model, {}


SEEDS = []


def note_seeds():
    class Noting(Rollouts):
        def play(self, size):
            seen.setdefault(self.progress.step, {})[torch.initial_seed()] = None
            return super().play(size)

    seen = {}
    Noting(Noting.Config(output="seeds", **SETTINGS)).fit()
    SEEDS[:] = [list(seen[step]) for step in range(STEPS)]


TOKENS = torch.randint(5, (3 * 53 + 1,), generator=torch.Generator().manual_seed(0))
PIECES = TensorDataset(TOKENS[:-1].view(-1, 3), TOKENS[1:].view(-1, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm, self.head = nn.Embedding(5, 6), nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 5)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.embedding(tokens), state)
        return self.head(outputs).transpose(1, 2), state


class Truncated(Killable, Trainer):
    def build_models(self):
        return {"model": Recurrent()}

    def build_optimizers(self):
        return {"model": sgd(self.model)}

    def build_loaders(self):
        val = self.loader(PIECES, contiguous=True, batch_size=5)
        return {"train": self.loader(PIECES, contiguous=True)}, {"val": val}

    def compute_loss(self, batch):
        logits, self.carry["state"] = self.model(batch[0], self.carry.get("state"))
        return F.cross_entropy(logits, batch[1])


def columns(rows, pieces=slice(None)):
    """As `batchify` in PyTorch's word language model."""
    cut = [each[pieces] for each in PIECES.tensors]
    return zip(*(each[: len(each) // rows * rows].view(rows, -1, 3).unbind(1) for each in cut), strict=True)


def plain_truncated():
    model, steps = Recurrent().double(), 0
    optimizer = sgd(model)
    while steps < STEPS:
        state = None
        for inputs, targets in list(columns(12))[: STEPS - steps]:
            logits, state = model(inputs, state and tuple(each.detach() for each in state))
            descend(optimizer, F.cross_entropy(logits, targets))
            steps += 1
    total = 0
    for batches in columns(5), columns(1, slice(50, None)):
        state = None
        for inputs, targets in batches:
            logits, state = model(inputs, state)
            total += F.cross_entropy(logits, targets, reduction="sum").item()
    return model, {"val/loss": total / (len(TOKENS) - 1), "val/samples": len(PIECES)}


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization, in the form that people copy: it holds another optimizer, and shares its groups."""

    def __init__(self, params, base_optimizer, rho=0.05, **options):
        super().__init__(params, {"rho": rho, **options})
        self.base_optimizer = base_optimizer(self.param_groups, **options)
        self.param_groups = self.base_optimizer.param_groups

    def weights(self):
        return [(group, weight) for group in self.param_groups for weight in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        norm = torch.stack([weight.grad.norm() for _, weight in self.weights()]).norm()
        for group, weight in self.weights():
            self.state[weight]["before"] = weight.data.clone()
            weight.add_(weight.grad * group["rho"] / norm)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for _, weight in self.weights():
            weight.data = self.state[weight]["before"]
        self.base_optimizer.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


POINTS = points(12)


def sam(model):
    return SAM(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=3, line_search_fn="strong_wolfe")


class WithClosure(Killable, Trainer):
    def __init__(self, config):
        super().__init__(config, model=mlp(), train_data=POINTS, optimizer=type(self).build)

    def compute_loss(self, batch):
        return penalized(self.model, *batch)


def penalized(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels) + 0.02 * sum(weight.square().sum() for weight in model.parameters())


class WithSam(WithClosure):
    build = sam


class WithLbfgs(WithClosure):
    build = lbfgs


def plain_closure(build):
    model = mlp().double()
    optimizer = build(model)

    def closure():
        optimizer.zero_grad()
        loss = penalized(model, POINTS.tensors[0].double(), POINTS.tensors[1])
        loss.backward()
        return loss

    for _ in range(STEPS):
        closure()
        optimizer.step(closure)
    return model, {}


PROGRAMS = {
    Rollouts: plain_rollouts,
    Truncated: plain_truncated,
    WithSam: lambda: plain_closure(sam),
    WithLbfgs: lambda: plain_closure(lbfgs),
}


def train(task, output, **settings):
    task(task.Config(output=output, **SETTINGS | settings)).fit()


@pytest.mark.parametrize("task", PROGRAMS, ids=lambda task: task.__name__)
def test_it_gives_the_plain_loops_weights_on_any_ranks_and_resumes_bit_for_bit(task):
    if task is Rollouts:
        note_seeds()
    model, metrics = PROGRAMS[task]()
    for ranks in 1, 2, 3:
        on_ranks(ranks, train, task, f"on {ranks}")
    for run, ranks in ("killed", 2), ("moved", 3):
        assert start(2, train, task, run, env={"KILL_AFTER": str(KILLED_AFTER)}).statuses == [-9, -9]
        ended = start(ranks, train, task, run)
        assert ended.statuses == [0] * ranks and "resumed at step 5" in ended.out, ended.out + ended.err
    assert_same_run("killed", "on 2")
    for run in "on 1", "on 2", "on 3", "moved":
        assert_near(last_weights(run), model.state_dict())
        assert {name: read_metrics(run)[-1][name] for name in metrics} == pytest.approx(metrics, abs=1e-9)


@pytest.mark.parametrize("task", [Rollouts, Truncated], ids=lambda task: task.__name__)
def test_sharded_weights_give_the_same_when_ranks_hold_unequal_numbers_of_micro_batches(task):
    train(task, "whole")
    on_ranks(3, train, task, "sharded", shard=True)
    assert read_metrics("sharded")[-1] == pytest.approx(read_metrics("whole")[-1], abs=1e-9)


@pytest.mark.parametrize("task", PROGRAMS, ids=lambda task: task.__name__)
def test_a_step_of_it_can_be_explained(task):
    trainer = task(task.Config(output="run", **SETTINGS))
    trainer.fit()
    assert trainer.explain(7)["reproduced"] is True


@pytest.mark.parametrize("task", [Rollouts, Truncated], ids=lambda task: task.__name__)
def test_it_passes_the_check(task):
    result = task(task.Config(**SETTINGS)).check()
    assert result["passed"], result


# ---- A function as the data ----

CALLS = []


def draw(size):
    CALLS.append((os.getpid(), size))
    inputs = torch.randn(size, 4)
    return inputs, inputs[:, :3].argmax(1)


def fit_drawn(output="run", **settings):
    config = Trainer.Config(**{"output": output, "batch_size": 8, "lr": 0.05, "report": False} | settings)
    trainer = Trainer(config, model=mlp(), train_data=draw, val_data=draw)
    trainer.fit()
    return trainer


def test_a_function_is_called_in_the_ranks_own_process_and_a_resume_reads_nothing_again():
    calls = []
    for steps in 10, 200:
        fit_drawn(f"{steps}", steps=steps, sched="constant", workers=2)
        CALLS.clear()
        fit_drawn(f"{steps}", steps=steps + 1, sched="constant", workers=2, accept_changes=True)
        assert {process for process, _ in CALLS} == {os.getpid()}
        calls.append(len(CALLS))
    assert calls[0] == calls[1]
    assert read_metrics("200")[-1]["val/top1"] > 90


def test_an_evaluation_draws_the_same_batches_each_time_and_after_loading():
    trainer = fit_drawn(steps=4)
    logged = read_metrics()[-1]
    assert logged["val/samples"] == 100 * 8
    assert trainer.evaluate()["val/loss"] == logged["val/loss"]
    loaded = Trainer.load("run", model=mlp())
    assert loaded.evaluate(draw)["eval/loss"] == logged["val/loss"]
    assert loaded.evaluate(loaded.loader(draw, batches=3))["eval/samples"] == 3 * 8


def test_a_function_may_give_arrays_and_more_rows_than_it_was_asked_for():
    def episodes(size):
        return tuple(each.numpy() for each in draw(3 * size))

    config = Trainer.Config(output="run", steps=100, batch_size=8, lr=0.05)
    Trainer(config, model=mlp(), train_data=episodes, val_data=episodes).fit()
    assert read_metrics()[-1]["val/samples"] == 100 * 24 and 90 < read_metrics()[-1]["val/top1"] <= 100


def reinforce_with_the_rollouts_graph(output):
    model = mlp()

    def rollout(size):
        position = torch.randn(size, 4, dtype=torch.float64)
        policy = torch.distributions.Categorical(logits=model(position))
        action = policy.sample()
        return policy.log_prob(action), (action == position[:, :3].argmax(1)).double()

    class Reinforce(Trainer):
        def compute_loss(self, batch):
            return -(batch[0] * batch[1]).mean()

    Reinforce(Reinforce.Config(output=output, **SETTINGS), model=model, train_data=rollout).fit()


def test_a_batch_may_come_with_its_graph_on_any_ranks():
    for ranks in 1, 2:
        on_ranks(ranks, reinforce_with_the_rollouts_graph, f"{ranks}")
    assert_near(last_weights("2"), last_weights("1"))
    assert not torch.equal(last_weights("1")["0.weight"], mlp().double()[0].weight)


class Physics(Trainer):
    """Its loss is on the derivative of the model, at points that are no leaves."""

    def __init__(self, config, **more):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
        super().__init__(config, model=model, train_data=collocation_points, optimizer=optimizer, **more)

    def compute_loss(self, x):
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        return F.mse_loss(slope, x.cos())


def collocation_points(size):
    return torch.rand(size, 1, requires_grad=True) * 6 - 3


def test_a_physics_informed_network_trains_by_lbfgs_and_can_be_timed_and_checked():
    trainer = Physics(Physics.Config(output="run", steps=4, batch_size=64, log_every=1))
    assert trainer.bench(seconds=0.05)[0]["flops_per_second"] > 0
    statuses = {each["check"]: each["status"] for each in trainer.check()["checks"]}
    assert statuses["the same run twice"] == statuses["stopped and resumed"] == "passed"
    trainer.fit()
    assert read_metrics()[-1]["train/loss"] < 0.01
    with pytest.raises(RuntimeError, match="enable_grad"):
        Physics(Physics.Config(output="scored", steps=1), val_data=collocation_points).fit()


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_it_is_evaluated_on_points_that_need_gradients(precision):
    class Scored(Physics):
        compute_loss = torch.enable_grad()(Physics.compute_loss)

    config = Scored.Config(output="run", steps=4, batch_size=64, precision=precision, report=False)
    assert Scored(config, val_data=collocation_points).fit()["best"]["score"] < 0.01


def test_a_closure_is_refused_if_the_batch_holds_the_models_outputs():
    class Scores(Trainer):
        def compute_loss(self, outputs):
            return outputs.square().mean()

    model = nn.Linear(4, 1)
    parts = {"train_data": lambda size: model(torch.randn(size, 4)), "optimizer": torch.optim.LBFGS(model.parameters())}
    with pytest.raises(UsageError, match="in compute_loss"):
        Scores(Scores.Config(output="run", steps=2), model=model, **parts).fit()


def test_an_evaluation_stays_in_eval_mode_and_each_drawn_batch_has_a_carry_of_its_own():
    class Walks(Trainer):
        def build_loaders(self):
            return {"train": self.loader(self.walk)}, {"val": self.loader(self.walk, batches=3)}

        def walk(self, size):
            self.carry["calls"] = self.carry.get("calls", 0) + 1
            self.model.train()
            return draw(size)

        def eval_step(self, batch):
            sums = {"calls": self.carry["calls"] * len(batch[0]), "training": self.model.training * len(batch[0])}
            self.model.train()
            return sums

    config = Walks.Config(output="run", eval_metric="calls", lower_is_better=True, **SETTINGS)
    metrics = Walks(config, model=mlp()).fit()["last"]["metrics"]
    assert (metrics["val/calls"], metrics["val/training"]) == (1, 0)


def test_a_function_that_draws_another_evaluation_set_is_another_run_unless_the_model_draws_it():
    def train(output, draw_for):
        model = nn.Linear(4, 3)
        model.register_buffer("shift", torch.randn(4))
        config = Trainer.Config(output=output, steps=2, batch_size=8, report=False)
        return Trainer(config, model=model, train_data=draw, val_data=draw_for(model)).fit()

    for _ in range(2):
        train("plain", lambda model: draw)
        train("shifted", lambda model: lambda size: (draw(size)[0] + model.shift, draw(size)[1]))
        train("played", lambda model: lambda size: (inputs := draw(size)[0], model(inputs).argmax(1)))
    with pytest.raises(UsageError, match="the val set gives other samples"):
        train("plain", lambda model: lambda size: (2 * draw(size)[0], draw(size)[1]))


def test_a_test_function_with_a_position_of_its_own_and_a_mean_that_reads_the_carry_are_refused():
    class Means(Trainer):
        def build_loaders(self):
            return {"train": self.loader(draw)}, {"val": self.loader(self.scaled)}

        def scaled(self, size):
            self.carry["scale"] = torch.ones(size)
            return draw(size)

        def eval_step(self, batch):
            return {"loss": (self.carry["scale"] * F.cross_entropy(self.model(batch[0]), batch[1])).mean()}

    with pytest.raises(UsageError, match="as a mean does"):
        Means(Means.Config(steps=2, batch_size=8), model=mlp()).fit()
    calls = itertools.count()
    parts = {"train_data": draw, "test_data": lambda size: (draw(size)[0] + next(calls), draw(size)[1])}
    with pytest.raises(UsageError, match="test data is not repeatable"):
        Trainer(Trainer.Config(steps=2, batch_size=8), model=mlp(), **parts).fit()


def rows_of_the_labels():
    task = Trainer(Trainer.Config(batch_size=8), model=mlp())
    return task.totals_of(lambda batch: {"labels": Rows(batch[1])}, points(20))["labels"].tolist()


def test_every_rank_gets_the_rows_of_a_pass():
    assert on_ranks(2, rows_of_the_labels) == [points(20).tensors[1].tolist()] * 2


def yields(size):
    yield draw(size)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (draw, {"epochs": 2}, "--steps"),
        (yields, {"steps": 2}, "IterableDataset"),
        (lambda size: None, {"steps": 2}, "gave None"),
        (lambda: draw(8), {"steps": 2}, "the size of the micro-batch"),
        (lambda split: draw(8), {"steps": 2, "batch_size": 8}, "whatever its argument"),
    ],
)
def test_a_function_that_cannot_be_the_data_is_refused(data, settings, message):
    with pytest.raises(UsageError, match=message):
        Trainer(Trainer.Config(output="run", **settings), model=mlp(), train_data=data).fit()


def train_on_a_cursor(stride):
    inputs, labels = points().tensors
    starts = itertools.cycle(range(stride * int(os.environ["RANK"]), 80, 8))

    def next_batch(size):
        start = next(starts)
        return inputs[start : start + size], labels[start : start + size]

    config = Trainer.Config(output=f"run{stride}", steps=2, batch_size=8, report=False)
    Trainer(config, model=mlp(), train_data=next_batch).fit()


def test_a_function_with_a_position_of_its_own_may_not_give_every_rank_the_same_batches():
    ended = start(2, train_on_a_cursor, 0)
    assert all(ended.statuses) and "gives every rank the same batches" in ended.err
    ended = start(2, train_on_a_cursor, 4)
    assert ended.statuses == [0, 0] and "is not repeatable" in ended.out
    assert "step 2/2  loss" in ended.out and "epoch" not in ended.out


def test_a_function_that_draws_other_data_is_another_run():
    config = fit_drawn(steps=4).config
    with pytest.raises(UsageError, match="another run"):
        Trainer(config, model=mlp(), train_data=lambda size: (draw(size)[0] * 2, draw(size)[1]), val_data=draw).fit()


# ---- The carry ----


def test_a_carry_without_contiguous_data_is_refused_with_the_line_to_write():
    class Shuffled(Truncated):
        def build_loaders(self):
            return {"train": self.loader(PIECES)}, {}

    with pytest.raises(UsageError, match="contiguous=True"):
        train(Shuffled, "run")


def test_an_array_in_the_carry_that_is_changed_in_place_resumes_bit_for_bit():
    class Walk(Rollouts):
        def play(self, size):
            position = self.carry.setdefault("position", np.zeros((size, 4)))
            position += np.random.randn(size, 4)
            return play(self.model, torch.tensor(position), size)[1]

    train(Walk, "run")
    copy_as_if_killed("run", "resumed", 5)
    train(Walk, "resumed")
    assert_same_run("run", "resumed")


class ByDefault(Truncated):
    def build_loaders(self):
        return {"train": self.loader(PIECES, contiguous=True)}, {"val": self.loader(PIECES, contiguous=True)}


def test_the_ranks_do_not_decide_the_stretches_of_an_evaluation():
    for ranks in 1, 2:
        on_ranks(ranks, train, ByDefault, f"{ranks}", micro_batch_size=None)
    assert read_metrics("2")[-1]["val/loss"] == pytest.approx(read_metrics("1")[-1]["val/loss"], abs=1e-9)


def test_a_task_may_have_an_attribute_of_its_own_named_carry():
    class Own(Trainer):
        def after_step(self):
            self.carry = getattr(self, "carry", 0) + 1

    trainer = Own(Own.Config(output="run", steps=3, batch_size=8), model=mlp(), train_data=points())
    trainer.fit()
    assert trainer.carry == 3


# ---- Closures ----


def test_each_call_of_a_closure_has_the_same_dropout_and_batch_norm_counts_the_step_once():
    losses = []

    class Twice(torch.optim.SGD):
        def step(self, closure):
            weight = self.param_groups[0]["params"][0]
            for _ in range(3):
                losses.append(closure().item())
                with torch.no_grad():
                    weight.add_(0)

    model = mlp(norm=True, dropout=0.5)
    config = Trainer.Config(output="run", steps=1, batch_size=12, micro_batch_size=4)
    Trainer(config, model=model, train_data=POINTS, optimizer=Twice(model.parameters(), 0.1)).fit()
    assert losses[0] == losses[1] == losses[2] and model[1].num_batches_tracked == 1


def test_a_loss_that_changes_its_batch_in_place_finds_it_unchanged_in_each_call_of_a_closure():
    class InPlace(WithLbfgs):
        def compute_loss(self, batch):
            return penalized(self.model, batch[0].mul_(0.5), batch[1])

    class Copying(WithLbfgs):
        def compute_loss(self, batch):
            return penalized(self.model, batch[0] * 0.5, batch[1])

    train(InPlace, "in place")
    train(Copying, "copying")
    assert_near(last_weights("in place"), last_weights("copying"), 0)


def test_a_closure_is_refused_with_fp16():
    with pytest.raises(UsageError, match="fp16"):
        train(WithLbfgs, "run", precision="fp16")


# ---- Units, and text at each evaluation ----


class Counted(Truncated):
    unit = "tokens"

    def compute_loss(self, batch):
        return Loss(super().compute_loss(batch), weight=batch[1].numel())

    def start_evaluation(self, name):
        assert not self.model.training
        self.log.media.text("samples", self.progress.step, f"<b>{name}</b> {torch.randint(1000, ()).item()}")


def count(output):
    train(Counted, output, report=True)
    return PartialState().process_index


def test_tokens_are_counted_over_all_ranks_and_resumes_and_text_reaches_the_report(tmp_path):
    start(2, count, "run", env={"KILL_AFTER": str(KILLED_AFTER)})
    ended = start(3, count, "run")
    assert [row["train/tokens"] for row in read_metrics()] == [36 * step for step in (3, 6, 9)]
    assert "tokens/s" in ended.out
    assert "speed/tokens_per_second" in (tmp_path / "run/timings.jsonl").read_text()
    text = (tmp_path / "run/media/samples/step-00000009.txt").read_text()
    assert text.replace("<", "&lt;").replace(">", "&gt;") in (tmp_path / "run/report.html").read_text()
    count("unbroken")
    assert (tmp_path / "unbroken/media/samples/step-00000009.txt").read_text() == text


def test_bench_gives_tokens_a_second():
    (row,) = Counted(Counted.Config(**SETTINGS)).bench(seconds=0.1)
    assert row["tokens_per_second"] == pytest.approx(3 * row["together_samples_per_second"], rel=0.01)


def test_an_evaluation_set_may_be_named_as_the_training_data_is():
    class Both(Trainer):
        def build_loaders(self):
            return {"train": self.loader(points())}, {"train": self.loader(points(24)), "val": self.loader(POINTS)}

    summary = Both(Both.Config(output="run", steps=2, batch_size=8), model=mlp()).fit()
    assert read_metrics()[-1]["train_eval/samples"] == 24 and summary["best"]["score"] == read_metrics()[-1]["val/top1"]
