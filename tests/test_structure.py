"""The loop stays in the Trainer, and a subclass has room for its own names and settings."""

import dataclasses
import gc
import inspect
import sys
from pathlib import Path
from types import MethodType

import pytest
from toys import assert_same_run, fit, points, read_summary

import trainer
from trainer import Trainer, UsageError
from trainer.core.introspection import is_user_code
from trainer.core.settings.flags import parse_config

PACKAGE = Path(trainer.__file__).parent


def test_a_step_that_neither_logs_nor_saves_crosses_at_most_14_files():
    files = set()

    def note_file(frame, event, argument):
        if event == "call":
            files.add(Path(frame.f_code.co_filename))

    class Profiled(Trainer):
        def train_step(self, batches):
            sys.setprofile(note_file if self.progress.step == 3 else None)  # from one step's start to the next one's
            super().train_step(batches)

    fit(Profiled, val_data=points(9))
    ours = {str(file.relative_to(PACKAGE)) for file in files if file.is_relative_to(PACKAGE)}
    assert {"trainer.py", "engine/update.py", "data/loader.py"} <= ours
    assert len(ours) <= 14, sorted(ours)


def test_no_helper_holds_the_trainer_or_one_of_its_methods():
    holders = []

    class Inspected(Trainer):
        def end_epoch(self):
            methods = [each for each in gc.get_referrers(self) if isinstance(each, MethodType)]
            for helper in gc.get_objects():
                if str(type(helper).__module__).startswith("trainer."):
                    held = getattr(helper, "__dict__", {}).values()
                    holders.append((type(helper).__name__, any(a is b for a in held for b in (self, *methods))))

    fit(Inspected, val_data=points(9), model_ema=True)
    assert {"Updater", "Evaluator", "RunFolder"} <= {name for name, _ in holders}
    assert [name for name, holds in holders if holds] == []


COMMON_NAMES = """
    _step _shared_step _common_step _train_step _eval_step _forward _loss _criterion _loss_fn _model _models _optimizer
    _optimizers _scheduler _ema _teacher _metrics _log _save _load _evaluate _setup _run _state _config _device _seed
    _loader _loaders _data _phase _epoch _best _history _start _stop _update _cache _output _checkpoint _resume
"""


def test_a_subclass_may_use_the_private_names_that_people_choose():
    class Crowded(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            for name in COMMON_NAMES.split():
                setattr(self, name, "mine")

    task = fit(Crowded, val_data=points(9), model_ema=True)
    fit(output="plain", val_data=points(9), model_ema=True)
    assert_same_run("run", "plain")
    assert {inspect.getattr_static(task, name) for name in COMMON_NAMES.split()} == {"mine"}


class WithRoles(Trainer):
    @dataclasses.dataclass(kw_only=True)
    class Config(Trainer.Config):
        cache: str = dataclasses.field(default="a", metadata={"may_change_on_resume": True})
        threshold: float = dataclasses.field(default=0.0, metadata={"changes_scores": True})
        margin: float = 0.0

    def compute_metrics(self, totals):
        return {"score": 100 - self.progress.step - self.config.threshold}


def test_a_users_setting_may_change_on_resuming_if_its_field_says_so():
    fit(WithRoles)
    assert fit(WithRoles, cache="b").progress.step == 10
    with pytest.raises(UsageError, match=r"--margin was 0\.0 and is now 1\.0"):
        fit(WithRoles, margin=1.0)


@pytest.mark.parametrize(("change", "best_step"), [({"margin": 1.0}, 8), ({"threshold": 1.0}, 16)], ids=str)
def test_the_best_is_forgotten_if_a_users_setting_changes_the_scores(change, best_step):
    fit(WithRoles, val_data=points(9))
    fit(WithRoles, val_data=points(9), steps=20, accept_changes=True, **change)
    assert read_summary()["best"]["step"] == best_step


def test_no_layer_of_the_package_is_taken_for_the_users_code():
    ours = trainer.Trainer, trainer.Meters, trainer.ImageClassifier, trainer.RunLog, trainer.UsageError
    assert [each for each in (*ours, WithRoles) if is_user_code(each)] == [WithRoles]


def test_a_users_settings_keep_the_roles_that_release_1_gave_by_name():
    @dataclasses.dataclass(kw_only=True)
    class Config(Trainer.Config):
        aa: str | None = None
        no_aug: bool = False

    assert parse_config(Config, {"aa": "trivial"}, ["--no-aug"], "train.py").aa is None
