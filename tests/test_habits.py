"""Habits from plain PyTorch, Lightning and Hugging Face give the right result, a warning or a refusal."""

import copy
import math
import os
from functools import partial
from pathlib import Path

import pytest
import timm.loss
import timm.scheduler
import torch
import torch.nn.functional as F
import yaml
from accelerate import Accelerator
from processes import command, on_ranks, start
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_near, fit, last_weights, mlp, points, read_metrics, read_summary, write_images

from trainer import Checkpoints, ImageClassifier, Phase, Rows, RunLog, Trainer, UsageError, classification_sums, cli
from trainer.core.errors import flag
from trainer.recipes import SHIPPED
from trainer.settings.flags import combine, parse_config, split_recipe

INPUTS, LABELS = points()[:]


def warnings(capsys):
    return [
        line.removeprefix("warning: ") for line in capsys.readouterr().out.splitlines() if line.startswith("warning")
    ]


@pytest.mark.parametrize("with_validation", [False, True])
@pytest.mark.parametrize(
    ("outputs", "targets", "settings", "advice"),
    [
        (
            1,
            (LABELS[:, None] > 0).float(),
            {},
            r"shape \(12, 1\).*give it two outputs.*binary_cross_entropy_with_logits",
        ),
        (1, (LABELS[:, None] > 0).float(), {"bce_loss": True}, "give it two outputs"),
        (1, (LABELS > 0).long(), {}, "give it two outputs"),
        (1, INPUTS[:, :1], {}, "regression.*mse_loss"),
        (3, INPUTS[:, :3], {}, "add up to 1.*regression"),
        (3, (INPUTS[:, :3] > 0).float(), {}, "several labels"),
        (3, (INPUTS[:, :3] > 0).long(), {"bce_loss": True}, "several labels"),
        (3, LABELS + 1, {}, "A label is 3, but the model has 3 outputs"),
        (3, LABELS - 1, {"bce_loss": True}, "A label is -1"),
        (3, LABELS[:, None].expand(-1, 2), {}, r"labels have shape \(12, 2\)"),
    ],
)
def test_targets_that_do_not_suit_the_outputs_are_refused(outputs, targets, settings, advice, with_validation):
    data, model = TensorDataset(INPUTS, targets), nn.Linear(4, outputs)
    before = model.weight.clone()
    with pytest.raises(UsageError, match=advice):
        fit(model=model, train_data=data, val_data=data if with_validation else None, **settings)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("bce_loss", [False, True])
def test_a_label_out_of_range_in_a_later_batch_is_named(bce_loss):
    class Late(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss([batch[0], batch[1] + 7 * (self.progress.step == 3)])

    with pytest.raises(UsageError, match=r"A label is [789], but"):
        fit(Late, bce_loss=bce_loss)


def test_one_logit_is_never_scored_as_100_percent():
    with pytest.raises(UsageError, match="two outputs"):
        classification_sums(torch.randn(5, 1), torch.ones(5, 1))


@pytest.mark.parametrize(
    "targets", [LABELS[:, None], LABELS[:, None].to(torch.uint8), F.one_hot(LABELS), F.one_hot(LABELS).float()]
)
def test_labels_in_a_column_or_one_hot_train_as_plain_ones(targets):
    data = TensorDataset(INPUTS, targets)
    fit(train_data=data, val_data=data, precision="fp64")
    fit(val_data=points(), precision="fp64", output="plain")
    assert_near(last_weights(), last_weights("plain"), 1e-12)
    assert read_metrics()[-1]["val/top1"] == read_metrics("plain")[-1]["val/top1"]


def test_the_bce_threshold_is_timms():
    targets = torch.tensor([[0.85, 0.15, 0], [0.3, 0, 0.7]]).repeat(6, 1)
    fit(train_data=TensorDataset(INPUTS[:12], targets), bce_loss=True, bce_target_thresh=0.2, steps=1)
    expected = timm.loss.BinaryCrossEntropy(smoothing=0, target_threshold=0.2)(mlp()(INPUTS[:12]), targets)
    assert read_metrics()[0]["train/loss"] == pytest.approx(expected.item())
    assert "--bce-target-thresh 0.2" in SHIPPED["imagenet_timm_a3"].read_text()


class OwnOptimizer(Trainer):
    def build_optimizers(self):
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=0.3)
        return {"model": self.sgd}


def test_a_scheduler_is_refused_before_training():
    class Scheduled(OwnOptimizer):
        def build_optimizers(self):
            optimizers = super().build_optimizers()
            torch.optim.lr_scheduler.StepLR(self.sgd, 2)
            return optimizers

    with pytest.raises(UsageError, match=r"has a learning-rate scheduler.*lr_factor"):
        fit(Scheduled)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 5),
    ],
)
def test_one_that_leaves_no_mark_is_refused_when_it_changes_the_rate(schedule):
    class Scheduled(OwnOptimizer):
        def build_optimizers(self):
            optimizers = super().build_optimizers()
            self.scheduler = schedule(self.sgd)
            return optimizers

        def after_step(self):
            self.scheduler.step(self.progress.step)

    with pytest.raises(UsageError, match=r"by a scheduler or a hook.*lr_factor"):
        fit(Scheduled, sched="constant")


def test_a_rate_that_a_hook_sets_is_never_overwritten_in_silence():
    class AfterTheStep(OwnOptimizer):
        def end_epoch(self):
            self.sgd.param_groups[0]["lr"] /= 10

    class BeforeTheStep(OwnOptimizer):
        def train_step(self, batches):
            self.sgd.param_groups[0]["lr"] = 1 / (1 + self.progress.step)
            super().train_step(batches)

    with pytest.raises(UsageError, match=r"was changed to 0\.03 after its step"):
        fit(AfterTheStep, sched="constant")
    fit(BeforeTheStep, output="honoured", log_every=1)
    assert [line["train/lr"] for line in read_metrics("honoured")] == [1 / step for step in range(1, 11)]


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: {"model": mlp(dropout=0.1).eval()}, ["'model'"]),
        (lambda: {"model": nn.Sequential(mlp(dropout=0.1).eval(), nn.Linear(3, 3))}, ["'model.0'"]),
        (lambda: {"model": mlp(), "teacher": mlp().eval().requires_grad_(False)}, []),
        (lambda: {"model": nn.Sequential(nn.BatchNorm1d(4).eval(), mlp())}, []),
    ],
)
def test_a_model_that_learns_in_eval_mode_is_reported(build, named, capsys):
    class Pretrained(Trainer):
        def build_models(self):
            return build()

    fit(Pretrained)
    found = warnings(capsys)
    assert [line.split()[0] for line in found] == named and all("Call .train()" in line for line in found)


def test_a_url_never_becomes_a_local_folder():
    fit()
    accelerator, loaded = Accelerator(cpu=True), Trainer.load("run", model=mlp())
    url = "memory://bucket/run"
    for attempt in (
        lambda: ImageClassifier.Config(stage=url),
        lambda: Trainer.Config(cache_dir=url),
        lambda: Checkpoints(accelerator, url),
        lambda: RunLog(accelerator, url),
    ):
        with pytest.raises(UsageError, match="URLs are not supported"):
            attempt()
    for attempt in (
        lambda: fit(output=Path(url)),
        lambda: fit(output="other", fork=Path(url)),
        lambda: fit(output="other", initial_checkpoint=Path(url)),
        lambda: Trainer.load(Path(url), model=mlp()),
        lambda: loaded.export(Path(url)),
    ):
        with pytest.raises(UsageError, match="Give the URL as a string"):
            attempt()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["pack", "digits", url])
    assert [path.name for path in Path().iterdir()] == ["run"]


class OwnLoss(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class OwnSchedule(Trainer):
    def lr_factor(self, optimizer):
        return 0.5


class OwnLengths(Trainer):
    def phases(self):
        return [Phase("only", steps=3)]


def make_optimizer(model, config):
    return torch.optim.SGD(model.parameters(), lr=config.lr / 2)


class ReadsItsSettings(OwnLoss):
    def build_optimizers(self):
        return {"model": make_optimizer(self.model, self.config)}

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=self.config.smoothing)

    def lr_factor(self, optimizer):
        return super().lr_factor(optimizer) / 2


@pytest.mark.parametrize(
    ("task", "settings", "named"),
    [
        (OwnOptimizer, {"lr": 0.3, "opt": "sgd"}, ""),
        (OwnSchedule, {"warmup_steps": 2, "sched": "linear"}, "--sched --warmup-steps"),
        (OwnLengths, {}, "--steps"),
        (ReadsItsSettings, {"smoothing": 0.1, "warmup_steps": 2}, ""),
        (Trainer, {"eval_every": 5}, "--eval-every"),
        (Trainer, {"eval_every": 5, "eval_metric": "train/loss"}, ""),
        (Trainer, {"sched": "multistep", "decay_milestones": [1, 30]}, "--decay-milestones"),
        (Trainer, {"sched": "multistep", "milestone_steps": [10]}, "--milestone-steps"),
        (Trainer, {"sched": "multistep", "milestone_steps": [9]}, ""),
        (Trainer, {"sched": "step", "decay_epochs": 30}, "--decay-epochs"),
        (Trainer, {"epochs": 3}, "--epochs"),
        (Trainer, {"project": "mine"}, "--project"),
        (ImageClassifier, {"freeze_bn": True}, "--freeze-bn"),
        (ImageClassifier, {"mean": [0.5]}, "--mean"),
    ],
)
def test_a_setting_with_no_effect_gets_a_warning(task, settings, named, capsys):
    fit(task, **settings)
    found = warnings(capsys)
    assert [line.split()[0] for line in found] == named.split() and all("has no effect" in line for line in found)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (OwnOptimizer, {"lr": 0.05}),
        (OwnOptimizer, {"weight_decay": 0.1}),
        (OwnOptimizer, {"opt": "lamb"}),
        (OwnLoss, {"smoothing": 0.1}),
        (OwnLoss, {"model_ema_decay": 0.9}),
        (Trainer, {"model_ema_decay": 0.9}),
        (Trainer, {"min_lr": 0.0001, "sched": "constant"}),
        (Trainer, {"bce_target_thresh": 0.2}),
        (ImageClassifier, {"val_fraction": 0.2}),
    ],
)
def test_one_that_contradicts_what_is_used_is_refused_unless_a_recipe_set_it(task, settings, capsys):
    settings, message = settings | {"steps": 2, "batch_size": 12}, f"{flag(next(iter(settings)))} has no effect"
    with pytest.raises(UsageError, match=message):
        task(task.Config(**settings), model=mlp(), train_data=points()).fit()
    capsys.readouterr()
    task(combine(task.Config, settings, {}), model=mlp(), train_data=points()).fit()
    assert [line.startswith(message) for line in warnings(capsys)] == [True]


def test_a_script_may_build_its_own_parts_from_the_config(capsys):
    config = Trainer.Config(lr=0.2, weight_decay=0.1, smoothing=0.1, steps=2, batch_size=12, output="run")
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr, weight_decay=config.weight_decay)

    def loss_fn(logits, labels):
        return F.cross_entropy(logits, labels) + config.smoothing * logits.square().mean()

    Trainer(config, model=model, train_data=points(), optimizer=optimizer, loss_fn=loss_fn).fit()
    assert warnings(capsys) == [] and type(config) is Trainer.Config


def test_the_runs_settings_are_those_of_the_optimizer_that_was_used_and_resume_it():
    def train(config):
        optimizer = partial(torch.optim.SGD, lr=0.3, momentum=0.5, weight_decay=0.01)
        Trainer(config, model=mlp(), train_data=points(), optimizer=lambda model: optimizer(model.parameters())).fit()

    train(Trainer.Config(steps=2, batch_size=12, output="run", time_limit=0.001))
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert [stored[name] for name in ("opt", "lr", "momentum", "weight_decay")] == ["sgd", 0.3, 0.5, 0.01]
    assert "adamw" not in Path("run/report.html").read_text().lower()
    train(combine(Trainer.Config, stored, {"output": "run"}))
    assert read_summary()["step"] == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("adversarial_autoencoder_digits --img-size 8 --freeze-bn --sched cosine", "--freeze-bn"),
        ("cutmix.yaml --data data --model toys:Stateful --img-size 12 --batch-size 4 --micro-batch-size 1", "--cutmix"),
        ("meta_pseudo_labels_digits --img-size 8 --student-wait 0 --warmup-steps 0 --finetune-steps 1 --freeze-bn", ""),
    ],
)
def test_an_image_setting_with_no_effect_gets_a_warning(arguments, named, capsys):
    for split in "train", "val":
        write_images(f"data/{split}", each=2)
    Path("cutmix.yaml").write_text("cutmix: 1")
    cli.main(["train", *arguments.split(), "--steps", "1", "--report", "false"])
    assert [line.split()[0] for line in warnings(capsys) if "has no effect" in line] == named.split()


def test_a_mixin_that_only_wraps_the_loss_is_told_how_to_get_top1_back(capsys):
    class Logged:
        def compute_loss(self, batch):
            return super().compute_loss(batch)

    class Task(Logged, Trainer):
        pass

    fit(Task, val_data=points(20))
    assert read_summary()["best"]["figure"] == "val/loss"
    (warning,) = warnings(capsys)
    assert "no top-1" in warning and "classification_sums" in warning
    fit(OwnLoss, val_data=points(20), output="other")
    assert warnings(capsys) == []


def evaluated_by(eval_step, compute_metrics=None):
    class Task(Trainer):
        pass

    Task.eval_step = lambda self, batch: eval_step((self.model(batch[0])[:, 0] - 50).abs())
    if compute_metrics:
        Task.compute_metrics = lambda self, totals: compute_metrics(totals)
    return Task


@pytest.mark.parametrize(
    "task",
    [
        evaluated_by(lambda errors: {"mae": errors.mean()}),
        evaluated_by(lambda errors: {"mae": errors.mean().item(), "count": len(errors)}),
        evaluated_by(
            lambda errors: {"mae": errors.square().mean()}, lambda t: {"rmse": (t["mae"] / t["samples"]) ** 0.5}
        ),
    ],
)
def test_an_eval_step_that_returns_a_mean_is_refused(task):
    with pytest.raises(
        UsageError, match=r"same 'mae' for a batch of 6 and for one of 12, as a mean does.*return a sum"
    ):
        fit(task, val_data=points(40))
    assert not Path("run").exists()


def test_so_it_is_outside_fit():
    with pytest.raises(UsageError, match="as a mean does"):
        evaluated_by(lambda errors: {"mae": errors.mean()})(model=mlp(), val_data=points(40)).evaluate()


def test_a_random_mean_gets_a_warning(capsys):
    task = evaluated_by(lambda errors: {"mae": (errors + torch.randn_like(errors)).mean()})
    fit(task, val_data=points(40), validation_batch_size=32)
    assert ["as a mean does" in line for line in warnings(capsys)] == [True]


@pytest.mark.parametrize(
    "task",
    [
        evaluated_by(lambda errors: {"mae": errors.sum(), "nothing": errors.sum() * 0}),
        evaluated_by(lambda errors: {"mae": (errors + torch.randn_like(errors)).sum()}),
        evaluated_by(lambda errors: {"mae": errors.mean(), "weight": 1}),
        evaluated_by(lambda errors: {"all": Rows(errors), "batches": 1}, lambda t: {"mae": t["all"].mean()}),
    ],
)
def test_sums_rows_and_a_mean_with_its_count_pass(task, capsys):
    fit(task, val_data=points(64), validation_batch_size=32)
    assert read_metrics()[-1]["val/mae"] == pytest.approx(50, abs=3) and warnings(capsys) == []


def recipe(text, *flags):
    Path("recipe.yaml").write_text(text)
    return parse_config(ImageClassifier.Config, *split_recipe(["recipe.yaml", *flags]), "train.py")


def test_text_settings_keep_their_text():
    config = recipe("freeze: [1.10, 007, on]\noutput: 001\nproject: no\ndata: 1e3\nlr: 1e-3\nseed: 7\nstage: null")
    assert (config.freeze, config.output, config.project, config.data) == (["1.10", "007", "on"], "001", "no", "1e3")
    assert (config.lr, config.seed, config.stage) == (0.001, 7, None)
    assert recipe("freeze: 1.10").freeze == recipe("", "--freeze", "[1.10]").freeze == ["1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.1\nseed: 1\nlr: 0.2", "sets lr twice, in lines 1 and 3"),
        ("batch-size: 8\nbatch_size: 16", "sets batch_size twice"),
        ("opt_kwargs: {eps: 1, eps: 2}", "sets eps twice"),
    ],
)
def test_a_repeated_key_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        recipe(text)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_recipe_runs_on_16_ranks_or_states_its_limit(name):
    settings = yaml.safe_load(text := SHIPPED[name].read_text())
    batch, size = settings.get("batch_size", 128), settings.get("micro_batch_size")
    limit = math.ceil(batch / (size or 1))
    ranks = "one rank" if limit == 1 else f"up to {limit} ranks"
    assert limit >= 16 or f"It runs on {ranks}. For 16, add --micro-batch-size {batch // 16}." in text


def test_too_many_ranks_are_refused_before_the_data_is_looked_for():
    ended = command("train", "imagenet_deit", "--data", "nowhere", "--micro-batch-size", 1024, ranks=2)
    assert ended.statuses == [2, 2] and "too few for 2 ranks" in ended.err


def test_a_mean_that_is_0_at_the_start_is_noticed_once_the_model_has_learned(capsys):
    class Accuracy(Trainer):
        def eval_step(self, batch):
            return {"accuracy": (self.model(batch[0]).argmax(1) == batch[1]).float().mean()}

    model = mlp(classes=4)
    model[-1].bias.data[3] = 3
    fit(Accuracy, model, val_data=points(40), steps=40, eval_every=4)
    assert ["as a mean does" in line for line in warnings(capsys)] == [True]


class Accumulating(Trainer):
    """It keeps what it sees until `compute_metrics`, as a torchmetrics object does."""

    def __init__(self, *arguments, **inputs):
        super().__init__(*arguments, **inputs)
        self.seen = []

    def eval_step(self, batch):
        self.seen.extend(batch[1].tolist())
        return {"partners": (batch[0] @ batch[0].T).argmax(1).eq(torch.arange(len(batch[0]))).sum()}

    def compute_metrics(self, totals):
        count, self.seen = len(self.seen), []
        return {"seen": count, "partners": totals["partners"] / totals["samples"]}


def test_the_trials_disturb_neither_a_metric_with_state_nor_a_count_within_the_batch(capsys):
    fit(Accumulating, val_data=points(50), eval_every=5, lower_is_better=False)
    assert [line["val/seen"] for line in read_metrics()] == [50, 50] and warnings(capsys) == []
    assert Accumulating.load("run", model=mlp(), val_data=points(50)).evaluate()["val/seen"] == 50


class Gathering(Trainer):
    def eval_step(self, batch):
        return {"labels": self.accelerator.gather(batch[1]).sum() / 2}


def train_gathering():
    fit(Gathering, val_data=points(48), lower_is_better=False, hang_timeout="60s")


def test_every_rank_runs_the_trials_of_an_eval_step_that_gathers():
    on_ranks(2, train_gathering)
    assert read_metrics()[-1]["val/labels"] == pytest.approx(points(48)[:][1].sum().item() / 48)


class TimmsScheduler(OwnOptimizer):
    def build_optimizers(self):
        optimizers = super().build_optimizers()
        self.scheduler = timm.scheduler.StepLRScheduler(self.sgd, 1, 0.5, t_in_epochs=False)
        return optimizers

    def train_step(self, batches):
        self.scheduler.step_update(self.progress.step)
        super().train_step(batches)


class HalvedPeak(OwnOptimizer):
    def train_step(self, batches):
        super().train_step(batches)
        for key in "lr", "initial_lr":
            self.sgd.param_groups[0][key] /= 2


@pytest.mark.parametrize("task", [TimmsScheduler, HalvedPeak])
def test_a_schedule_of_the_tasks_own_that_is_not_overwritten_is_honoured(task):
    fit(task, steps=3, log_every=1, sched="constant")
    assert [line["train/lr"] for line in read_metrics()] == [0.3, 0.15, 0.075]


def test_a_criterion_with_the_smoothing_and_a_teacher_under_no_grad_get_no_warning(capsys):
    class Distill(Trainer):
        def build_models(self):
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
            return {"student": mlp(), "teacher": mlp().eval()}

        def compute_loss(self, batch):
            with torch.no_grad():
                targets = self.models["teacher"](batch[0]).argmax(1)
            return self.criterion(self.model(batch[0]), targets)

    fit(Distill, smoothing=0.1)
    assert warnings(capsys) == []


def copy_an_unseeded_model_early():
    torch.manual_seed(int(os.environ["RANK"]))
    trainer = Trainer(Trainer.Config(steps=1, batch_size=12), model=nn.Linear(4, 3), train_data=points())
    copy.deepcopy(trainer.model)
    trainer.fit()


def test_a_model_that_is_read_while_the_ranks_differ_gets_a_warning():
    assert start(2, copy_an_unseeded_model_early).out.count("while model.weight still differed between the ranks") == 1
