"""Every example in the docs runs."""

import ast
import json
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import webdataset
from PIL import Image
from processes import ROOT, command, on_ranks, start
from recording import descend, record, started
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from toys import assert_near, last_weights, mlp, points, read_metrics, read_summary, write_images

from trainer import Trainer, cli

EXAMPLES = ROOT / "docs/examples"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def script(path, *arguments):
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", ["README.md", "docs/start.md", "docs/large-data.md"])
def test_a_pages_python(capsys, page):
    torch.manual_seed(0)
    exec(python_blocks(page)[0], {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 90


def test_the_language_model_on_a_function_learns_its_bigrams(capsys):
    exec(python_blocks("docs/language-models.md")[0], {})
    assert float(capsys.readouterr().out.splitlines()[-1]) < 1.2


def test_the_readme_shows_what_the_spike_prints():
    shutil.copy(EXAMPLES / "spike.py", ".")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    block = re.search(r"```text\n(\$ python spike.py.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for typed, *shown in (part.splitlines() for part in block.split("$ ")[1:]):
        printed = subprocess.check_output(typed, shell=True, text=True, env=os.environ | {"PATH": path})
        assert shown and set(shown) <= set(printed.splitlines()), printed


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_first_task_learns_and_passes_its_check():
    Path("denoiser.py").write_text(python_blocks("docs/start.md")[1])
    on_ranks(1, script, "denoiser.py", "--noise", 0.5, "--output", "run")
    assert read_summary()["best"]["metrics"]["val/loss"] < 0.5**2 / 4
    ended = command(*next(words for words in shell_commands() if "denoiser.py:Denoiser" in words))
    assert ended.statuses == [0], ended.out + ended.err


def test_the_readmes_result_is_one_hash_from_one_rank_and_from_three_that_were_killed():
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    out = subprocess.check_output(["bash", EXAMPLES / "same_bits.sh"], text=True, env=os.environ | {"PATH": path})
    first, second = re.findall("[0-9a-f]{64}", out)
    assert first == second and "killed with SIGKILL" in out and re.search("resumed at step [1-4]0", out)


def test_the_page_of_errors_quotes_the_real_messages():
    sources = (ast.parse(file.read_text()) for file in ROOT.glob("trainer/**/*.py"))
    texts = [node.value for tree in sources for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    quoted = re.findall(r'^\| "(.*?)"', (ROOT / "docs/debugging.md").read_text(), re.MULTILINE)
    assert len(quoted) >= 10 and [words for words in quoted if not any(words in str(text) for text in texts)] == []


def shell_commands():
    """The arguments of each `trainer` command in the docs' shell blocks, whichever launcher starts it."""
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                command = re.search(r"(?:^|-m )trainer (.*)|train\.py( .*)", line.removesuffix(" &"))
                if command:
                    yield shlex.split(command[1] or f"train {command[2]}", comments=True)


def write_the_examples_data(bucket):
    """Small stand-ins for the folders, tables, shards and weights that the shell examples name."""
    for folder in "photos", "imagenet", "cifar10", "xrays":
        write_images(folder, each=20, size=8)
    files = sorted(Path("xrays").glob("*/*"))
    rows = [f"{file.parent.name}/{file.name},{file.parent.name}|{n % 2},{n},P{n // 2}" for n, file in enumerate(files)]
    Path("xrays/labels.csv").write_text("\n".join(["file,tags,age,patient", *rows]))
    cli.main(["pack", "photos", "photos-256"])
    cli.main(["pack", "imagenet", "imagenet-256"])
    cli.main(["pack", "photos", f"s3://{bucket.name}/photos", "--shard-size", "4KB"])
    Path("shards").mkdir()
    for name in "train-0000", "train-0001", "val-00", "val-01":
        with webdataset.TarWriter(f"shards/{name}.tar") as shard:
            for number, file in enumerate(files[::3]):
                shard.write({"__key__": f"{name}-{number}", "png": file.read_bytes(), "cls": number % 3})
    bucket.upload("shards", "imagenet")
    cli.main(["train", "--data", "photos", *TINY_MODEL, *SHORT_RUN, "--model-ema", "--output", "runs/imagenet"])
    shutil.copytree("runs/imagenet", "runs/a")
    weights = {f"module.encoder_q.{name}": weight for name, weight in last_weights("runs/a").items()}
    torch.save({"state_dict": weights}, "moco.pth.tar")


TINY_MODEL = ["--model", "test_resnet", "--pretrained=False", "--img-size", "16", "--workers", "0", "--report=False"]
SHORT_RUN = ["--batch-size", "4", "--steps", "2"]
SMALLER = {
    "step-00001200": "step-00000002",
    "0000..1023": "0000..0001",
    "00..63": "00..01",
    "/local/scratch": "scratch",
    "/shared/run": "shared-run",
}


def test_the_shell_examples_that_train_run(bucket, monkeypatch):
    """Each runs in one process, with flags added that make its model tiny and its run short."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    write_the_examples_data(bucket)
    commands = {tuple(words): None for words in shell_commands() if words[0] in ("train", "lr-find", "bench")}
    assert len(commands) > 25
    for number, words in enumerate(commands):
        for written, smaller in (SMALLER | {"my-bucket": bucket.name}).items():
            words = [word.replace(written, smaller) for word in words]
        if "--help" in words:
            continue
        output = f"s3://{bucket.name}/{number}" if any("s3://" in word for word in words) else f"run{number}"
        added = [*TINY_MODEL, *SHORT_RUN]
        if "--fork" in words:
            added = ["--steps", "3"]
        if "--epochs" in words:
            place = words.index("--epochs")
            del words[place : place + 2]
        if "--micro-batch-size" in words:
            added += ["--micro-batch-size", "2"]
        if words[1].startswith("lottery_ticket"):
            added += ["--model-kwargs", "{}", "--rounds", "1", "--rewind-at", "0"]
        added += {"train": ["--output", output], "lr-find": ["--steps", "10"], "bench": []}[words[0]]
        ended = command(*words, *added, env=bucket.env)
        assert ended.statuses == [0], f"{words}: {ended.err}"
        assert words[0] != "train" or "Finished" in ended.out, ended.out


def test_the_shell_examples_that_use_a_run_or_make_a_pack(bucket):
    """Those that need the hub or ImageNet are left out, and the sharded run's has its own test."""
    for folder in "photos", "other_photos", "new_photos", "more_photos":
        write_images(folder, each=4)
    shutil.copyfile("photos/red/0.png", "cat.jpg")
    small = "--data photos --model resnet20 --img-size 8 --batch-size 4 --steps 3 --save-every 1 --model-ema"
    cli.main(["train", *small.split(), "--output", "runs/photos"])
    for name in "abc":
        shutil.copytree("runs/photos", f"runs/{name}")
    kinds = "pack", "predict", "eval", "export", "report", "average", "explain", "diff"
    commands = [words for words in shell_commands() if words[0] in kinds]
    commands = [words for words in commands if "resnet18.a1_in1k" not in words and "runs/text" not in words]
    shutil.copytree("runs/photos", "runs/xrays")
    bucket.upload("runs/photos", "runs/photos")
    assert len(commands) > 10
    for words in {tuple(words): None for words in commands}:
        cli.main([word.replace("step-00001200", "step-00000002").replace("my-bucket", bucket.name) for word in words])
    for path in (
        "photos-256/pack.json",
        "photos-model/model.safetensors",
        "val.csv",
        "comparison.html",
        "explain-step-2.html",
    ):
        assert Path(path).stat().st_size


def test_the_onnx_program_gives_the_runs_own_logits():
    write_images("photos", each=4)
    flags = "--data photos --model resnet20 --img-size 16 --crop-pct 0.83 --batch-size 4 --steps 2 --output run"
    cli.main(["train", *flags.split(), "--workers", "0"])
    cli.main(["export", "run", "photos-onnx", "--format", "onnx"])
    for size in (50, 37), (31, 64):
        Image.open("photos/red/0.png").resize(size).save("cat.jpg")
        exec(python_blocks("docs/formats.md")[0], names := {})
        ended = command("predict", "run", "cat.jpg", "--json", "--topk", 1)
        probability = torch.from_numpy(names["logits"]).softmax(1).max().item()
        assert probability == pytest.approx(max(map(float, re.findall(r"0\.\d+", ended.out))), abs=1e-5), ended.out


def test_the_porting_pages_metric_is_added_to_the_usual_ones_and_the_best_model_loads():
    loading, metric = python_blocks("docs/own-code.md")
    names = {"build_model": mlp, "loss_fn": torch.nn.CrossEntropyLoss(), "test_loader": DataLoader(points(30), 8)}
    exec(metric, names)
    config = Trainer.Config(output="runs/port", epochs=3, batch_size=8, eval_metric="kappa", lower_is_better=False)
    data = {"train_data": points(40), "val_data": points(30)}
    metrics = names["WithKappa"](config, model=mlp(), loss_fn=names["loss_fn"], **data).fit()["best"]["metrics"]
    exec(loading, names)
    kappa = names["cohen_kappa_score"](points(30).tensors[1], names["logits"].argmax(1))
    assert metrics["val/kappa"] == pytest.approx(kappa) and {"val/loss", "val/top1"} <= metrics.keys()


def test_the_sharding_pages_commands_train_on_two_cpu_ranks_and_export():
    Path("docs").symlink_to(ROOT / "docs")
    train, export = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)[-1].splitlines()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(f"{train} --steps 2 && {export}", shell=True, check=True, env=os.environ | {"PATH": path})
    assert load_file("text-model/model.safetensors")["head.weight"].shape == (128, 64)


def test_own_model():
    ended = start(2, script, EXAMPLES / "own_model.py")
    assert ended.statuses == [0, 0], ended.err
    assert float(ended.out.split()[-1]) > 85


def test_own_loop():
    for _ in range(2):  # The second start goes on from the third epoch.
        on_ranks(2, script, EXAMPLES / "own_loop.py")
        rows = read_metrics("runs/own_loop")
        assert [row["step"] for row in rows] == [25, 50, 75, 100] and rows[-1]["val/top1"] > 80
        shutil.rmtree("runs/own_loop/checkpoints/step-00000100")


@pytest.mark.parametrize(
    ("task", "arguments", "figure", "good"),
    [
        ("segmentation.py:Segmentation", "--epochs 3", "miou", lambda miou: miou > 35),
        ("text.py:Text", "--epochs 1", "perplexity", lambda perplexity: perplexity < 15),
        ("simclr.py:SimCLR", "digits --img-size 16 --scale 0.5 1 --epochs 3", "neighbour_top1", lambda top1: top1 > 70),
    ],
    ids=["segmentation", "text", "simclr"],
)
def test_a_subclass_learns_on_two_ranks_and_eval_scores_it(task, arguments, figure, good):
    on_ranks(2, script, EXAMPLES / task.partition(":")[0], *arguments.split(), "--output", "run")
    best = read_summary()["best"]
    assert good(best["score"]), best
    ended = command("eval", "run", "--task", EXAMPLES / task, "--json", ranks=3)
    assert json.loads(ended.out)[figure] == pytest.approx(best["score"], abs=1e-9), ended.err


def test_the_text_examples_update_is_that_of_the_unsplit_unpadded_lines():
    start, steps = record(
        f"{EXAMPLES}/text.py:Text", "--steps 3 --batch-size 9 --micro-batch-size 2 --width 8", ranks=2
    )
    model = started(runpy.run_path(str(EXAMPLES / "text.py"))["NextCharacter"](8), start["model"])
    for micro_batches in steps:
        lines = [line[line != 0] for padded in micro_batches for line in padded]
        losses = [F.cross_entropy(model(line[None, :-1])[0], line[1:], reduction="none") for line in lines]
        descend(torch.cat(losses).mean(), model.parameters())
    assert_near(last_weights(), model.state_dict())


def test_the_simclr_examples_update_on_3_ranks_is_that_of_one_process():
    Path("flat.py").write_text("from torch import nn\nNet = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 64))")
    flags = "--data digits --model flat.py:Net --in-chans 1 --img-size 8 --steps 3 --batch-size 10"
    start, steps = record(f"{EXAMPLES}/simclr.py:SimCLR", flags, ranks=3)
    model = started(runpy.run_path("flat.py")["Net"](), start["model"])
    for micro_batches in steps:
        first, second = (F.normalize(model(torch.cat([views[n] for views, _ in micro_batches]))) for n in (0, 1))
        loss = 0
        for mine, other in (first, second), (second, first):
            everyone = (mine @ other.T / 0.2).exp().sum(1) + (mine @ mine.T / 0.2).exp().sum(1) - math.exp(1 / 0.2)
            loss = loss + (everyone.log() - (mine * other).sum(1) / 0.2).mean() / 2
        descend(loss, model.parameters())
    assert_near(last_weights(), model.state_dict())


def test_distill():
    small = "--model-kwargs", "channels=[16,16,32,32]", "--img-size", 16
    assert command("train", "digits", *small, "--epochs", 3, "--output", "runs/teacher").statuses == [0]
    on_ranks(2, script, EXAMPLES / "distill.py", "digits", *small, "--epochs", 2, "--output", "run")
    first, *_, last = read_metrics()
    assert last["train/soft"] < first["train/soft"]
    ended = command("eval", "run", "--task", f"{EXAMPLES}/distill.py:Distill")
    assert f"top1 {max(row['val/top1'] for row in (first, last)):.4g}" in ended.out, ended.err


def test_the_port_reaches_the_weights_and_the_accuracy_of_the_loop_that_it_replaces():
    plain, ported = (runpy.run_path(str(EXAMPLES / "port.py")) for _ in range(2))
    assert ported["after"]() == pytest.approx(plain["before"]())
    assert_near(ported["model"].state_dict(), plain["model"].state_dict(), 1e-4)
    assert read_summary("runs/port")["best"]["score"] > 50


def test_lora():
    from peft import AutoPeftModelForCausalLM
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocabulary, merges=[]).save_pretrained("base")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(vocabulary), **sizes)).save_pretrained("base")
    flags = "--base base --steps 20 --eval-every 10 --lr 0.01 --output run"
    on_ranks(2, script, EXAMPLES / "lora.py", *flags.split())
    first, last = (row["val/perplexity"] for row in read_metrics())
    assert last < first
    cli.main(["export", "run", "adapter", "--task", f"{EXAMPLES}/lora.py:Lora"])
    exported = AutoPeftModelForCausalLM.from_pretrained("adapter").state_dict()
    assert_near({key: exported[key] for key in last_weights()}, last_weights(), 0)


def test_detection():
    on_ranks(2, script, EXAMPLES / "detection.py", "--output", "run")
    assert read_summary()["best"]["score"] > 60
    example = runpy.run_path(str(EXAMPLES / "detection.py"))
    outputs = example["Detection"].load("run").predict(example["Squares"](range(5)))
    assert [{"boxes", "scores", "labels"} <= output.keys() for output in outputs] == 5 * [True]


def test_diffusion():
    on_ranks(2, script, EXAMPLES / "diffusion.py", "--epochs", 4, "--sample-every", 2, "--output", "run")
    first, *_, last = read_metrics()
    assert last["train/loss"] < 0.8 * first["train/loss"]
    assert [file.stem for file in sorted(Path("run/media/samples").iterdir())] == ["step-00000028", "step-00000056"]


def test_the_gpt_learns_on_two_ranks_and_writes_a_sample_at_each_evaluation():
    Path("shakespeare.txt").write_text(100 * "To be, or not to be, that is the question.\n")
    flags = "--steps 60 --warmup-steps 5 --eval-every 30 --lr 3e-3 --output run"
    on_ranks(2, script, EXAMPLES / "gpt.py", EXAMPLES / "gpt.yaml", *flags.split())
    assert read_metrics()[-1]["val/loss"] < 1 and read_metrics()[-1]["train/tokens"] == 60 * 12 * 64
    first, last = (file.read_text() for file in sorted(Path("run/media/samples").iterdir()))
    assert len(first) == 201 and "be" in last


def test_the_lstm_learns_and_its_score_is_the_same_on_three_ranks():
    on_ranks(2, script, EXAMPLES / "lstm.py", "--steps", 100, "--output", "run")
    score = read_summary()["best"]["score"]
    ended = command("eval", "run", "--task", EXAMPLES / "lstm.py:Bytes", "--json", ranks=3)
    assert score < 2.2 and json.loads(ended.out)["loss"] == pytest.approx(score, abs=1e-6), ended.err


def test_the_t5_generates_its_targets():
    on_ranks(2, script, EXAMPLES / "t5.py", "--budget", 128, "--epochs", 6, "--output", "run")
    assert read_summary()["best"]["score"] > 50
    assert read_metrics()[-1]["train/tokens"] > 90_000


def test_mixin():
    script(EXAMPLES / "mixin.py", "digits", "--max-norm", 0.25, "--steps", 2, "--workers", 0, "--output", "run")
    norms = [weight.flatten(1).norm(dim=1).max().item() for weight in last_weights().values() if weight.ndim > 1]
    assert max(norms) == pytest.approx(0.25, abs=1e-5)


def test_optuna_prunes_trials_whose_runs_are_whole():
    script(EXAMPLES / "optuna_sweep.py")
    summaries = {run: read_summary(run) for run in Path("runs/optuna").iterdir()}
    assert {summary["status"] for summary in summaries.values()} == {"finished", "pruned"}
    for run, summary in summaries.items():
        assert summary["last"]["metrics"]["val/top1"] == read_metrics(run)[-1]["val/top1"]
        assert (run / summary["best"]["checkpoint"]).is_dir()
