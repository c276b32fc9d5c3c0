"""The Trainer is built on Accelerate, and `self.accelerator` behaves in a hook as Accelerate documents it."""

import gc
from collections import Counter
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from processes import on_ranks
from torch.nn.parallel import DistributedDataParallel
from toys import assert_same_run, fit, mlp, points

from trainer import Phase, Trainer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Looking(Trainer):
    def after_step(self):
        with self.accelerator.autocast():
            dtype = self.model(torch.zeros(2, 4)).dtype
        scaled = self.accelerator.scaler is not None
        self.seen = self.accelerator.mixed_precision, AcceleratorState().mixed_precision, dtype, scaled


@pytest.mark.parametrize("precision", DTYPES)
def test_the_accelerator_has_the_runs_precision(precision):
    name = "no" if precision == "fp32" else precision
    assert fit(Looking, precision=precision, steps=1).seen == (name, name, DTYPES[precision], precision == "fp16")


def train_by_turns():
    own = Accelerator(cpu=True, mixed_precision="fp16")

    class Student(Looking):
        def build_models(self):
            self.teacher = fit(Looking, output=f"teacher of {Path(self.config.output).name}", steps=1)
            return super().build_models()

    first = fit(Student, output="first", precision="bf16")
    fit(output="between")
    fit(Student, output="again", precision="bf16")
    with first.accelerator.autocast():
        after = first.model(torch.zeros(2, 4)).dtype
    return first.seen, first.teacher.seen, after, own.mixed_precision


def test_trainers_of_other_precisions_nest_and_take_turns_beside_a_users_own_accelerator():
    ((student, teacher, after, own),) = on_ranks(1, train_by_turns)
    assert student == ("bf16", "bf16", torch.bfloat16, False) and teacher == ("no", "no", torch.float32, False)
    assert (after, own) == (torch.bfloat16, "fp16")
    assert_same_run("first", "again")


def train_and_count_calls():
    calls = Counter()
    for name in "prepare", "backward", "no_sync", "autocast":
        method = getattr(Accelerator, name)
        setattr(
            Accelerator, name, lambda *a, _name=name, _method=method, **k: calls.update([_name]) or _method(*a, **k)
        )

    class TwoPhases(Trainer):
        def phases(self):
            return [Phase("first", steps=2), Phase("second", steps=3)]

    task = fit(TwoPhases, steps=None, grad_accum_steps=3, precision="fp16")
    return calls, sum(type(each) is DistributedDataParallel for each in gc.get_objects()), type(task.model)


def test_ddp_accumulation_and_mixed_precision_go_through_accelerate_and_leave_no_wrapper():
    expected = {"prepare": 2, "backward": 18, "no_sync": 12, "autocast": 18}  # with the last checkpoint's witness
    assert on_ranks(2, train_and_count_calls) == [(expected, 0, type(mlp()))] * 2


def test_log_and_get_tracker_reach_the_runs_tracker():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Logging(Trainer):
        def after_step(self):
            self.accelerator.log({"mine": self.progress.step / 2}, step=self.progress.step)
            self.accelerator.get_tracker("tensorboard", unwrap=True).add_scalar("raw", 7, self.progress.step)

    fit(Logging, val_data=points(9), steps=3, tracker=["tensorboard"])
    events = EventAccumulator(str(next(Path("run/tensorboard").iterdir()))).Reload()
    assert [(each.step, each.value) for each in events.Scalars("mine")] == [(1, 0.5), (2, 1), (3, 1.5)]
    assert [each.value for each in events.Scalars("raw")] == [7] * 3
