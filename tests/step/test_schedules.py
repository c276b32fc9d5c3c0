import pytest
import timm.scheduler
import torch
from toys import fit, points, read_metrics, read_summary

from trainer import Trainer, UsageError


def rates(**settings):
    """Eight steps an epoch."""
    fit(**{"lr": 1.0, "opt": "sgd", "clip_grad": 1e-3, "log_every": 1, "steps": 24} | settings)
    return [row["train/lr"] for row in read_metrics()]


def test_cosine_is_timms_without_the_jump_after_the_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = timm.scheduler.CosineLRScheduler(
        optimizer, 20, lr_min=0.1, warmup_t=4, warmup_lr_init=0.2, warmup_prefix=True
    )
    assert rates(warmup_epochs=0.5, warmup_lr=0.2, min_lr=0.1) == pytest.approx(
        [theirs._get_lr(t)[0] for t in range(24)]
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sched": "constant", "warmup_steps": 2}, [0, 0.5] + [1] * 22),
        ({"sched": "step", "decay_epochs": 1, "decay_rate": 0.5}, [1] * 8 + [0.5] * 8 + [0.25] * 8),
        ({"sched": "multistep", "decay_milestones": [1, 2.5], "min_lr": 0.05}, [1] * 8 + [0.1] * 12 + [0.05] * 4),
        ({"sched": "multistep", "milestone_steps": [3, 4], "decay_rate": [0.5, 0.2]}, [1] * 3 + [0.5] + [0.1] * 20),
    ],
    ids=str,
)
def test_other_schedules(settings, expected):
    assert rates(**settings) == pytest.approx(expected)


class LayerDecay(Trainer):
    def build_optimizers(self):
        groups = [{"params": self.model[0].parameters(), "lr_scale": 0.25}, {"params": self.model[4].parameters()}]
        return {"model": self.optimizer(groups)}


def test_a_groups_lr_scale_is_applied():
    groups = fit(LayerDecay, lr=0.4, sched="constant").optimizers["model"].param_groups
    assert [group["lr"] for group in groups] == [0.1, 0.4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sched": "step"}, "needs --decay-epochs"),
        ({"decay_milestones": [3]}, "unset unless --sched is multistep"),
        ({"sched": "multistep", "milestone_steps": [1, 2, 3], "decay_rate": [0.1, 0.2]}, "one for each milestone"),
    ],
)
def test_a_schedule_setting_is_never_ignored(settings, message):
    with pytest.raises(UsageError, match=message):
        Trainer.Config(**settings)


def test_the_lower_loss_breaks_a_tie_for_the_best_but_is_no_progress_for_patience():
    fit(val_data=points(3), steps=400, eval_every=20, patience=3, sched="constant")
    rows = [row for row in read_metrics() if "val/top1" in row]
    tied = [row for row in rows if row["val/top1"] == 100]
    assert len(tied) == 4 and tied[-1] is rows[-1]
    assert read_summary()["best"]["step"] == min(tied, key=lambda row: row["val/loss"])["step"] != tied[0]["step"]
