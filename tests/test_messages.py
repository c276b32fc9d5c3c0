"""Messages name settings as the caller does, and say how another trainer's arguments are spelled here."""

from pathlib import Path

import pytest
from processes import command, launch
from toys import fit, mlp, points

from trainer import Trainer, UsageError
from trainer.core.spelling import for_caller


def test_a_script_sees_keywords_and_a_command_sees_flags(capsys):
    with pytest.raises(UsageError, match=r"^batch_size= is 0, but must be at least 1\.$"):
        Trainer.Config(batch_size=0)
    assert "--batch-size is 0" in command("train", "digits", "--batch-size", 0).err
    fit(project="mine", time_limit=0.001)
    assert "--" not in (shown := capsys.readouterr().out) and "project= has no effect without tracker=" in shown
    with pytest.raises(UsageError, match=r"lr= was 0\.05.*accept_changes=True to.*restart=True to.*fork= starts"):
        fit(lr=0.1)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Give --batch-size 64, or --precision fp32.", 'Give batch_size=64, or precision="fp32".'),
        (
            "Give --lower-is-better=False or --eval-metric train/loss.",
            'Give lower_is_better=False or eval_metric="train/loss".',
        ),
        ("--shard cannot be used with --bitwise.", "shard=True cannot be used with bitwise=True."),
        ("Run `trainer check --steps 3`, or accelerate launch --cpu.", None),
        ("runs/a--lr and runs/--seed are gone.", None),
    ],
)
def test_only_settings_are_translated(written, shown):
    Trainer.Config()
    assert for_caller(written) == (shown or written)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: Trainer.Config(learning_rate=0.1), r"no setting learning_rate=\. Use lr=\."),
        (lambda: Trainer.Config(max_epochs=3, batchsize=2), r"Use epochs=\..*Did you mean batch_size\?"),
        (lambda: Trainer(max_epochs=3), "a Config with epochs="),
        (lambda: Trainer(model=mlp(), train_dataset=points()), "give train_data="),
        (lambda: Trainer(mlp()), "Give a model as model="),
        (lambda: Trainer().fit(mlp(), points()), r"Trainer\(config, model=model, train_data=loader, .*\)\.fit\(\)"),
    ],
)
def test_another_trainers_arguments_get_the_right_spelling(call, advice):
    with pytest.raises(UsageError, match=advice):
        call()


def test_a_script_on_several_ranks_prints_one_traceback():
    Path("train.py").write_text(
        "import torch, trainer\n"
        "config = trainer.Trainer.Config(batch_size=500)\n"
        "trainer.Trainer(config, model=torch.nn.Linear(4, 2), train_data=[(torch.ones(4), 0)] * 9).fit()"
    )
    ended = launch("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "train.py")
    assert ended.returncode and ended.stderr.count("fewer than one batch of 500. Lower batch_size=") == 1
