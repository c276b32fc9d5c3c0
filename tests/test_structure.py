"""There is one API, for shipped tasks as for users'; and a subclass has room for its own names and settings."""

import ast
import dataclasses
import gc
import inspect
import pickle
import weakref
from pathlib import Path

import pytest
import yaml
from processes import ROOT
from toys import assert_same_run, fit, mlp, points, read_summary

from trainer import ImageClassifier, Trainer, UsageError
from trainer.settings.flags import combine


def test_the_trainer_has_no_private_member_that_a_shipped_task_could_use():
    task = fit(val_data=points(9), model_ema=True)
    private = [name for name in (*vars(Trainer), *vars(task)) if name.startswith("_") and not name.endswith("__")]
    assert private == ["_Trainer__runtime"]


def test_shipped_tasks_do_not_reach_past_the_trainer():
    imports = (
        node
        for file in (ROOT / "trainer/tasks").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trainer.fit")
    )
    assert {name.name for node in imports for name in node.names} <= {"overrides"}


def test_a_trainer_that_nothing_refers_to_frees_its_models_at_once():
    gc.disable()
    try:
        task = fit(val_data=points(9), model_ema=True)
        weights = [weakref.ref(next(model.parameters())) for model in (task.model, task.ema)]
        del task
        assert [weight() for weight in weights] == [None, None]
    finally:
        gc.enable()


def test_a_subclass_may_use_the_private_names_that_people_choose():
    names = "_step", "_model", "_optimizer", "_runtime", "_session", "_stage", "loss_fn", "prepare_data"

    class Crowded(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            for name in names:
                setattr(self, name, "mine")

    task = fit(Crowded, val_data=points(9), model_ema=True)
    fit(output="plain", val_data=points(9), model_ema=True)
    assert_same_run("run", "plain")
    assert {inspect.getattr_static(task, name) for name in names} == {"mine"}


class WithRoles(Trainer):
    @dataclasses.dataclass(kw_only=True)
    class Config(Trainer.Config):
        cache: str = dataclasses.field(default="a", metadata={"may_change_on_resume": True})
        threshold: float = dataclasses.field(default=0.0, metadata={"changes_scores": True})
        margin: float = 0.0
        stage: int = 1

    def compute_metrics(self, totals):
        return {"reward": 100 - self.progress.step - self.config.threshold}


def test_a_users_setting_may_change_on_resuming_only_if_its_field_says_so():
    fit(WithRoles)
    assert fit(WithRoles, cache="b").progress.step == 10
    with pytest.raises(UsageError, match=r"--margin was 0\.0 and is now 1\.0"):
        fit(WithRoles, margin=1.0)
    with pytest.raises(UsageError, match="--stage was 1 and is now 2"):
        fit(WithRoles, stage=2)


@pytest.mark.parametrize(("change", "best_step"), [({"margin": 1.0}, 8), ({"threshold": 1.0}, 16)], ids=str)
def test_the_best_is_forgotten_if_a_users_setting_changes_the_scores(change, best_step):
    fit(WithRoles, val_data=points(9))
    fit(WithRoles, val_data=points(9), steps=20, accept_changes=True, **change)
    assert read_summary()["best"]["step"] == best_step


def test_a_setting_that_is_declared_again_changes_its_default():
    class Quick(Trainer):
        @dataclasses.dataclass(kw_only=True)
        class Config(Trainer.Config):
            quick: bool = True
            sched: str = "constant"
            weight_decay: int = 0

    assert fit(Quick).progress.step == 2
    assert fit(Quick, quick=False).progress.step == 10


@pytest.mark.parametrize(("name", "kind"), [("shard", int), ("cache_size", float), ("stage", int), ("fold", str)])
def test_one_of_another_type_is_refused(name, kind):
    config = dataclasses.make_dataclass("Config", [(name, kind, kind())], bases=(ImageClassifier.Config,), kw_only=True)
    with pytest.raises(UsageError, match=f"declares {name} as .*another name"):
        config()


def test_the_config_takes_no_writes_from_the_first_step():
    class Changing(Trainer):
        def build_models(self):
            self.config.weight_decay = 0.5
            return super().build_models()

        def after_step(self):
            self.config.weight_decay = 0.25

    with pytest.raises(UsageError, match=r"config\.weight_decay cannot be changed"):
        fit(Changing)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["weight_decay"] == 0.5
    config = fit(output="other").config
    with pytest.raises(UsageError, match=r"config\.lr"):
        config.lr = 1
    assert dataclasses.replace(config, lr=1).lr == 1


def test_a_config_whose_reads_are_recorded_is_an_ordinary_one(capsys):
    class OwnLoss(Trainer):
        def compute_loss(self, batch):
            self.config.as_dict()
            return self.model(batch[0]).square().mean() * getattr(self.config, "bce_" + "target_thresh")

    settings = {"steps": 1, "batch_size": 12, "smoothing": 0.1, "bce_target_thresh": 0.5, "report": False}
    task = OwnLoss(combine(OwnLoss.Config, settings, {}), model=mlp(), train_data=points())
    copied = pickle.loads(pickle.dumps(task.config))
    assert type(copied) is OwnLoss.Config and task.config == copied and copied == task.config
    task.fit()
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "as the task" in line] == [
        "--smoothing"
    ]
    assert type(task.config) is OwnLoss.Config
