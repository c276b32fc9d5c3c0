"""Flags, recipes, the run's folder and the real launchers."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from processes import ROOT, command, launch
from toys import read_metrics, read_summary

from trainer import ImageClassifier, UsageError
from trainer.recipes import SHIPPED
from trainer.settings.flags import parse_config, split_recipe
from trainer.settings.references import resolve

QUICK = ["digits", "--steps", "3", "--output", "run"]


def parse(*arguments):
    recipe, flags = split_recipe(arguments)
    return parse_config(resolve(recipe.get("task", "trainer:ImageClassifier")).Config, recipe, flags, "train.py")


def test_flags_take_dashes_or_underscores_and_switches_work_bare_or_with_a_value():
    config = parse("--batch_size=7", "--model-ema", "--pretrained=True", "--compile", "false", "--data", "a_b")
    assert (config.batch_size, config.model_ema, config.pretrained, config.compile) == (7, True, True, False)
    assert config.data == "a_b"


def test_lists_and_mappings_read_as_in_timm_and_as_json():
    config = parse(
        "--scale", "0.5", "1", "--ratio", "[1, 2]", "--opt-kwargs", "eps=1e-6", "betas=(0.9,0.95)", '{"a": "b"}'
    )
    assert (config.scale, config.ratio) == ([0.5, 1], [1, 2])
    assert config.opt_kwargs == {"eps": 1e-6, "betas": [0.9, 0.95], "a": "b"}


def test_a_recipe_reads_as_people_write_it_and_flags_override_it():
    text = (
        "\ufefflr: 1e-3\r\nbatch-size: 8\r\nimg_size: 9\r\nsteps: 5\r\ndata: 2024\r\nmodel_kwargs: {a: 1e-2, b: 1}\r\n"
    )
    Path("mine.yaml").write_text(text, encoding="utf-8")
    config = parse("mine.yaml", "--img-size", "10", "--epochs", "2", "--model-kwargs", "b=2")
    assert (config.lr, config.batch_size, config.img_size, config.data) == (0.001, 8, 10, "2024")
    assert (config.epochs, config.steps, config.model_kwargs) == (2, None, {"a": 0.01, "b": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size: 3", "'bach_size'.*Did you mean batch_size"),
        ("amp: true", "Use --precision"),
        ("epochs: 1.5", "--epochs is 1.5, but must be a whole number"),
        ("lr: 1\nepochs:", "--epochs is None"),
        ("- lr", "not a recipe"),
        ("lr: [", "not valid YAML"),
    ],
)
def test_a_bad_recipe_is_refused(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        parse("mine.yaml")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in SHIPPED.values()))
def test_every_shipped_recipe_is_valid_and_asks_for_auto_precision(recipe):
    assert parse(recipe).precision == "auto"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digits -b 32", "Use --batch-size"),
        ("digits --amp", "Use --precision"),
        ("digits --resume x", "same command again"),
        ("digits --epoch 3", "Did you mean --epochs"),
        ("digitz", "Did you mean digits"),
        ("digits --lr -1", "--lr is -1.0, but must be at least 0"),
        ("digits --precision half", "one of auto, fp32"),
        ("digits --model resnet19", "timm does not have"),
        ("digits --model-kwargs wings=2", "wings"),
        ("digits --aa nonsense", "--aa is nonsense"),
        ("digits --aa rand-m9 --interpolation lanczos", "bicubic with --aa"),
        ("digits --crop-pct 50", "a share such as 0.875"),
        ("digits --min-lr 1", "at most --lr"),
        ("digits --opt-kwargs lr=1", "the flag --lr"),
        ("digits --val-fraction 0 --eval-metric loss", "nothing to evaluate on"),
        ("digits --device cuda", "no such device"),
        ("digits --batch-size 5000", "fewer than one batch of 5000"),
        ("digits --micro-batch-size 8 --grad-accum-steps 3", "only one of them"),
        ("digits --micro-batch-size 64", "too few for 2 ranks"),
        ("--data nowhere", "does not exist"),
        ("finetune", "--data is required"),
        ("missing.py:Task", "no file"),
        ("toys:Stateful", "not a subclass of Trainer"),
    ],
)
def test_bad_input_is_told_once_with_no_traceback_and_status_2(arguments, message):
    ended = command("train", *arguments.split(), ranks=2)
    assert ended.statuses == [2, 2], ended.err
    assert message in ended.err and ended.err.count("error:") == 1 and "Traceback" not in ended.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "--grad-accum-steps"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
    ],
)
def test_what_the_launcher_asks_for_is_never_ignored(variable, value, message):
    ended = command("train", *QUICK, env={variable: value})
    assert ended.statuses == [2] and message in ended.err


def test_a_folder_that_is_not_a_run_is_not_overwritten():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine")
    assert "config.yaml would be lost" in command("train", *QUICK).err
    assert Path("run/config.yaml").read_text() == "mine"


def test_the_runs_folder():
    ended = command(
        "train", "digits", "--steps", 7, "--eval-every", 3, "--log-every", 2, "--keep", 1, "--output", "run", ranks=2
    )
    assert (ended.statuses, ended.err) == ([0, 0], "")
    assert re.search(r"step 2/7 .* ms/step \(data \d+%\) .* samples/s  ETA", ended.out)
    assert ended.out.count("64 = 2 ranks × 1 micro-batch × 32 samples") == 1 and "\x1b" not in ended.out
    assert all(line in Path("run/log.txt").read_text() for line in ended.out.splitlines())
    rows, summary = read_metrics(), read_summary()
    assert [(row["step"], "val/top1" in row) for row in rows] == [
        (2, False),
        (3, True),
        (4, False),
        (6, True),
        (7, True),
    ]
    assert (summary["status"], summary["step"], {"step": 7, **summary["last"]["metrics"]}) == ("finished", 7, rows[-1])
    assert summary["best"]["metrics"]["val/top1"] == max(row.get("val/top1", 0) for row in rows)
    assert {f"checkpoints/{name}" for name in os.listdir("run/checkpoints")} == {
        summary[which]["checkpoint"] for which in ("last", "best")
    }
    assert {file.suffix for file in Path("run/checkpoints").glob("*/*")} == {".safetensors", ".json"}
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert stored.keys() == ImageClassifier.Config().as_dict().keys() - {"output", "restart"}
    assert stored["precision"] in ("fp32", "bf16") and stored["micro_batch_size"] == 32


def test_a_folder_with_no_checkpoint_yet_accepts_changed_settings():
    assert command("train", *QUICK, "--opt", "sgd", "--lr", "1e30", "--max-skips", 1, "--log-every", 1).statuses == [1]
    assert read_summary()["status"] == "failed"
    assert command("train", *QUICK).statuses == [0]
    assert [row["step"] for row in read_metrics()] == [3]


def test_help_is_grouped_by_subject_and_a_subclass_adds_its_own():
    Path("mine.py").write_text(
        "from dataclasses import dataclass\nfrom trainer import ImageClassifier\n"
        "class Mine(ImageClassifier):\n    @dataclass\n    class Config(ImageClassifier.Config):\n"
        "        share: float = 0.5\n        'Up to 100% of it.'\n"
    )
    text = command("train", "mine.py:Mine", "--help", ranks=2).out
    assert re.search(r"\nMine:\n +--share X +Up to 100% of it. \(default: 0.5\)", text)
    assert re.search(r"\nOptimizer and loss:\n +--opt TEXT +The name of any of timm's", text)
    assert text.count("usage:") == 1


def test_bare_help_imports_no_torch():
    ended = launch("-X", "importtime", "-m", "trainer", "--help")
    assert "eval" in ended.stdout and "trainer.cli" in ended.stderr and "torch" not in ended.stderr


@pytest.mark.parametrize(("config", "ranks"), [("cpu", 1), ("cpu_2_ranks", 2)])
def test_the_demo_passes_97_percent_under_the_real_launcher(config, ranks):
    launcher = "-m", "accelerate.commands.launch", "--config_file", ROOT / f"launch_configs/{config}.yaml"
    ended = launch(*launcher, ROOT / "train.py")
    assert ended.returncode == 0 and f"Devices    {ranks} × CPU" in ended.stdout, ended.stderr
    (run,) = Path("runs").iterdir()
    assert read_summary(run)["last"]["metrics"]["val/top1"] > 97
    assert json.loads(command("eval", run, "--json").out)["top1"] == read_summary(run)["best"]["score"]


def test_the_real_launchers_bf16_reaches_the_run():
    ended = launch(
        "-m",
        "accelerate.commands.launch",
        "--cpu",
        "--num_processes=2",
        "--mixed_precision=bf16",
        "-m",
        "trainer",
        "train",
        *QUICK,
    )
    assert re.search(r"Devices +1 × CPU.*bf16", ended.stdout), ended.stderr
    assert "starts one process only" in ended.stdout


@pytest.mark.parametrize("line", ["--amp --pretrained_path=a --wings", ". --amp --pretrained-path a", "args.yaml"])
def test_all_that_is_timms_is_refused_at_once_with_a_warning_of_its_defaults(line):
    Path("args.yaml").write_text("amp: true\npretrained_path: a")
    with pytest.raises(UsageError, match=r"(?s)Use --precision.*Use --initial-checkpoint.*--opt is adamw, not sgd"):
        parse(*line.split())


def test_a_refusal_is_told_once_under_torchrun():
    ended = launch("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", ROOT / "train.py", "--amp")
    assert ended.returncode != 0 and ended.stderr.count("--amp is timm's flag") == 1


def test_a_terminal_gets_a_bar_with_rate_and_eta():
    ours, theirs = pty.openpty()
    arguments = sys.executable, ROOT / "train.py", "digits", "--steps", "20"
    process = subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux's way of saying that the other end has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert re.search(r"step \d+/20 [^\n]*━[^\n]*samples/s  ETA 0:", shown.decode())


def test_another_model_drops_the_recipes_arguments_for_its_own():
    assert parse("digits", "--model", "test_vit").model_kwargs == {}
    assert parse("digits", "--model", "resnet10t").model_kwargs != {}


def test_a_setting_that_others_make_moot_is_refused_as_a_flag_and_warned_of_in_a_recipe():
    moot = {"model-ema-decay": 0.5, "momentum": 0.5, "decay-rate": 0.5, "mixup-prob": 0.5, "remode": "const"}
    assert "error: --momentum has no effect without" in command("train", *QUICK, "--momentum", 0.5).err
    Path("moot.yaml").write_text(SHIPPED[QUICK[0]].read_text() + yaml.safe_dump(moot))
    lines = command("train", "moot.yaml", *QUICK[1:]).out.splitlines()
    warnings = [line.split()[1] for line in lines if line.startswith("warning") and "warm-up does not end" not in line]
    assert sorted(warnings) == sorted(f"--{name}" for name in moot)


def test_all_of_a_timm_command_lines_foreign_flags_are_refused_at_once():
    ended = command("train", "-b", 8, "--aug-splits", 2, "--lr", 0.1, "--amp", "--epoch", 3)
    firsts = [line.split()[0] for line in ended.err.removeprefix("error:").splitlines()]
    assert ended.statuses == [2] and firsts == ["trainer", "-b", "--aug-splits", "--amp", "Defaults"]
    assert "--aug-repeats" not in ended.err and "Did you mean --epochs?" in ended.err
