"""All that one GPU can show, with no network: the promises on one rank and on two that share it, and the speed.

python benchmarks/gpu_check.py [--part 1|2|3|4 | --stages NAME ...] [--output FOLDER] [--rehearse]

The stages come in the order of their value, in parts that each end within ten minutes. After each stage it adds the
result to gpu-check.json, and writes them all as a table to gpu-check.md. A stage that outlasts its time is
ended, and fails. `--rehearse` runs every stage on a CPU at a tiny size, through the branches that a GPU takes. A new
stage is a function in STAGES that returns its result in words, or raises.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import types
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # The package need not be installed.

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from safetensors.torch import load_file
from throughput import Race

from trainer import ImageClassifier, cli
from trainer.cli.arguments import resolve_task
from trainer.core import devices
from trainer.fit.runtime import runtime_of
from trainer.parallel.gradients.ddp import DDPReducer
from trainer.run.tensors import load_nested
from trainer.settings.flags import combine, split_recipe
from trainer.tasks.vision.images import resident
from trainer.tools.check.ranks import RanksFailedError, run_ranks

TRAINING = {"data": "photos", "val_fraction": 0.25, "img_size": 32, "report": False, "workers": 0, "log_every": 2}
CLASSIFIER = TRAINING | {"batch_size": 20, "micro_batch_size": 4, "steps": 6, "eval_every": 3, "keep": 0}
CLASSIFIER |= {"model": "test_resnet", "mixup": 0.2, "clip_grad": 1.0, "model_ema": True, "precision": "bf16"}
METHODS = {
    "adversarial_autoencoder": {},
    "constrained_qat": {},
    "lottery_ticket": {"rounds": 1},
    "meta_pseudo_labels": {"labels": 16, "student_wait": 1, "finetune_steps": 2},
    "repvgg": {},
}


class NotPossibleError(Exception):
    """The machine does not allow the stage, which is no failure of the Trainer."""


@dataclass
class Machine:
    is_rehearsal: bool
    deadline: float = math.inf

    @property
    def device(self):
        return "cpu" if self.is_rehearsal else "cuda"

    def on_ranks(self, ranks, function, *args, backend="gloo", **kwargs):
        """Rank 0's result from new processes, which all use the first GPU."""
        work = partial(self.as_rank, backend, partial(function, *args, **kwargs))
        return run_ranks(ranks, work, max(1, self.deadline - time.monotonic()))[0]

    def as_rank(self, backend, work):
        if self.is_rehearsal:
            devices.SYNCHRONOUS_DEVICES.clear()
        if "RANK" in os.environ:
            # Each rank poses as a node with one GPU. NCCL refuses two ranks on one GPU unless their hosts differ.
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"rank-{os.environ['RANK']}")
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(NCCL_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
            dist.init_process_group("gloo" if self.is_rehearsal else backend, timeout=timedelta(seconds=60))
        return work()

    def race(self, ranks=1, **settings):
        tiny = {"model": "tiny", "img_size": 16, "batch_size": 4, "steps": 2, "warm_up": 1, "rounds": 1, "workers": 1}
        race = Race(device=self.device, **settings | (tiny if self.is_rehearsal else {}))
        result = self.on_ranks(ranks, with_a_jpeg_decoder, race.run)
        shares = result["shares"]
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%}–{max(shares):.0%})"
        return f"{result['Trainer']:,} images a second, against the plain loop's {result['plain loop']:,}: {share}"


def with_a_jpeg_decoder(work):
    """Where simplejpeg's compiled wheel is missing, Pillow gives the same pixels more slowly."""
    if not importlib.util.find_spec("simplejpeg"):

        def decode_jpeg(content, *args, **kwargs):
            return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))

        sys.modules["simplejpeg"] = types.SimpleNamespace(decode_jpeg=decode_jpeg)
    return work()


def write_photos(folder, count, size, extension):
    """Smooth noise in 8 classes. Beyond the first 80 files, they are links to those."""
    for number in range(count):
        file = Path(folder, str(number % 8), f"{number}.{extension}")
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < 80:
            noise = np.random.RandomState(number).randint(256, size=(48, 64, 3), dtype=np.uint8)
            Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(file, quality=90)
        else:
            file.symlink_to(f"{number % 80}.{extension}")


def last_checkpoint(run):
    return max(Path(run).glob("checkpoints/step-*"))


def assert_same_files(run, other):
    for file in *last_checkpoint(run).glob("*.safetensors"), Path(run, "metrics.jsonl"):
        assert file.read_bytes() == Path(other, file.relative_to(run)).read_bytes(), f"{file} differs from {other}'s."


class UsesDDP(ImageClassifier):
    def train_step(self, batches):
        """Over NCCL, torch raises if the host waits for the GPU in the fifth step. Gloo always waits."""
        is_watched = self.device.type == "cuda" and dist.is_initialized() and dist.get_backend() == "nccl"
        if is_watched and self.progress.step == 4:
            torch.cuda.set_sync_debug_mode("error")
        super().train_step(batches)
        if is_watched:
            torch.cuda.set_sync_debug_mode("default")

    def after_backward(self, optimizers):
        if self.accelerator.num_processes > 1 and not self.config.bitwise:
            assert isinstance(runtime_of(self).session.stage.updater.reducer, DDPReducer)


def train_classifiers(device, name):
    exact = {"precision": "fp64", "opt": "sgd", "lr": 1e-3}
    for kind, settings in ("fp64", exact), ("bitwise", {"bitwise": True}), ("unbroken", {"deterministic": True}):
        UsesDDP(UsesDDP.Config(output=f"{name} {kind}", device=device, **CLASSIFIER | settings)).fit()


def resume_classifier(device, name):
    UsesDDP(UsesDDP.Config(output=f"{name} resumed", device=device, deterministic=True, **CLASSIFIER)).fit()


def sum_over_ranks(device):
    one = torch.ones(1, device=device)
    dist.all_reduce(one)
    assert one.item() == 2
    if device == "cpu":
        return "gloo"
    # torch 2.16 has two back ends for NCCL, and only the object's class tells which one a group has.
    backend = dist.group.WORLD._get_backend(one.device)  # noqa: SLF001
    return f"{type(backend).__name__} ({backend.name()}) with NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"


def require_nccl(machine):
    """Returns the name of the back end."""
    try:
        return machine.on_ranks(2, sum_over_ranks, machine.device, backend="nccl")
    except RanksFailedError as error:
        if "NCCL error" not in str(error):
            raise
        raise NotPossibleError(f"NCCL does not let two ranks share this GPU: {str(error)[-300:]}") from None


def train_in_shards(device, output):
    settings = {
        "precision": "fp64",
        "opt": "sgd",
        "lr": 1e-3,
        "deterministic": True,
        "shard": True,
        "init_on_meta": True,
    }
    ImageClassifier(ImageClassifier.Config(output=output, device=device, **CLASSIFIER | settings)).fit()


def sharded_ranks(machine):
    used = require_nccl(machine)
    for ranks, output in (1, "not sharded"), (2, "sharded"):
        machine.on_ranks(ranks, train_in_shards, machine.device, output, backend="nccl")
    alone, shared = (load_nested(last_checkpoint(run) / "model_ema.safetensors") for run in ("not sharded", "sharded"))
    distance = max((alone[key] - shared[key]).abs().max().item() for key in alone)
    assert distance < 1e-9, f"In float64, the whole EMA and the sharded one differ by {distance:.1e}."
    shutil.copytree("sharded", "sharded resumed", ignore=shutil.ignore_patterns(last_checkpoint("sharded").name))
    machine.on_ranks(2, train_in_shards, machine.device, "sharded resumed", backend="nccl")
    assert_same_files("sharded", "sharded resumed")
    return f"over {used}, it is within {distance:.0e} of one rank in float64, and resumes bit for bit"


def two_ranks(machine, backend):
    used = require_nccl(machine) if backend == "nccl" else backend
    if not Path("alone unbroken").exists():
        machine.on_ranks(1, train_classifiers, machine.device, "alone")
    machine.on_ranks(2, train_classifiers, machine.device, backend, backend=backend)

    alone, shared = (load_file(last_checkpoint(f"{name} fp64") / "model.safetensors") for name in ("alone", backend))
    distance = max((alone[key] - shared[key]).abs().max().item() for key in alone)
    assert distance < 1e-9, f"In float64, the weights of one rank and of two differ by {distance:.1e}."
    assert_same_files("alone bitwise", f"{backend} bitwise")
    later = last_checkpoint(f"{backend} unbroken").name
    shutil.copytree(f"{backend} unbroken", f"{backend} resumed", ignore=shutil.ignore_patterns(later))
    machine.on_ranks(2, resume_classifier, machine.device, backend, backend=backend)
    assert_same_files(f"{backend} unbroken", f"{backend} resumed")
    exact = "resumes bit for bit; --bitwise equals one rank"
    return f"over {used}, DDP is within {distance:.0e} of one rank in float64, and {exact}"


def train_methods(device):
    for name, settings in METHODS.items():
        recipe, _ = split_recipe([f"{name}_digits"])
        task = resolve_task(recipe["task"])
        if name == "adversarial_autoencoder":  # Its clustering scores need scikit-learn, and no GPU.
            loss_alone = {"compute_metrics": lambda self, totals: {"loss": totals["loss"] / totals["samples"]}}
            task = type(task.__name__, (task,), loss_alone)
            settings = {"eval_metric": "loss"}
        short = {"img_size": 16, "steps": 4, "batch_size": 8, "warmup_steps": 1, "precision": "bf16", "device": device}
        summary = task(combine(task.Config, recipe, TRAINING | short | settings | {"output": name})).fit()
        metrics = summary["last"]["metrics"]
        assert metrics["train/skipped"] == 0 and all(map(math.isfinite, metrics.values())), (name, metrics)


def five_methods(machine):
    machine.on_ranks(2, train_methods, machine.device)
    return "each trains and evaluates in bf16 on two ranks, with finite metrics and no skipped step"


def train_language_model(device, output):
    """A script's own parts, with a model of transformers whose embeddings are frozen and tied."""
    from transformers import GPT2Config, GPT2LMHeadModel

    from trainer import TransformersTrainer

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    model.transformer.wte.requires_grad_(False)
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (24, 16))]
    loader = torch.utils.data.DataLoader(texts, 4, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6)
    settings = {"epochs": 2, "precision": "bf16", "deterministic": True, "grad_checkpointing": True, "keep": 0}
    config = TransformersTrainer.Config(output=output, device=device, report=False, **settings)
    parts = {
        "train_data": loader,
        "val_data": texts,
        "test_data": texts,
        "optimizer": optimizer,
        "scheduler": scheduler,
    }
    trainer = TransformersTrainer(config, model=model, **parts)
    assert math.isfinite(trainer.fit()["test"]["test/perplexity"])
    assert trainer.predict(texts).shape == (24, 16, 50)


def ported_script(machine):
    if not importlib.util.find_spec("transformers"):
        raise NotPossibleError("transformers is not installed.")
    machine.on_ranks(2, train_language_model, machine.device, "ported")
    later = last_checkpoint("ported").name
    shutil.copytree("ported", "ported resumed", ignore=shutil.ignore_patterns(later))
    machine.on_ranks(2, train_language_model, machine.device, "ported resumed")
    assert_same_files("ported", "ported resumed")
    return "it trains, tests and predicts in bf16 on two ranks, and resumes bit for bit"


def from_a_jpeg_pack(machine):
    write_photos("large photos", 16 if machine.is_rehearsal else 16384, (500, 375), "jpg")
    machine.on_ranks(1, with_a_jpeg_decoder, partial(cli.main, ["pack", "large photos", "pack", "--format", "jpeg"]))
    decoder = "" if importlib.util.find_spec("simplejpeg") else ", with Pillow decoding in place of simplejpeg"
    return machine.race(model="resnet50", data="pack", steps=40, held=1, workers=min(14, os.cpu_count())) + decoder


def gpu_tests(machine):
    # Most of these tests are about CUDA itself, so a rehearsal runs one that is not.
    chosen = ["-k", "fused_kernels and sgd"] if machine.is_rehearsal else []
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", ROOT / "tests/test_gpu.py", *chosen]
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "GPU_TESTS_DEVICE": machine.device}
    limit = machine.deadline - time.monotonic()
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=limit)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout.strip().splitlines()[-1]


def train_on_resident_images(device):
    for name, settings in ("shifts", {"crop_padding": 4}), ("crops", {"scale": [0.2, 1]}):
        for is_resident in True, False:
            if not is_resident:
                fits_well, resident.fits_well = resident.fits_well, lambda size, device: False
            changes = {"output": f"{name} {is_resident}", "device": device, "deterministic": True}
            task = ImageClassifier(ImageClassifier.Config(**CLASSIFIER | settings | changes))
            task.fit()
            assert task.loaders["train"].is_resident == is_resident
        resident.fits_well = fits_well
        assert_same_files(f"{name} True", f"{name} False")


def resident_images(machine):
    machine.on_ranks(1, train_on_resident_images, machine.device)
    return "shifts and resized crops on the device give the run that workers give, bit for bit"


def share_of_waiting(device, steps):
    recipe, _ = split_recipe(["cifar10_fast"])
    short = {"data": "tiny photos", "steps": steps, "device": device, "output": "fast", "report": False}
    short |= {"batch_size": 8} if device == "cpu" else {}
    seconds = ImageClassifier(combine(ImageClassifier.Config, recipe, short)).fit()["seconds"]
    return seconds["data"] / (seconds["data"] + seconds["steps"]), seconds["data"] + seconds["steps"]


def fast_recipe(machine):
    write_photos("tiny photos", 80 if machine.is_rehearsal else 50_000, (32, 32), "png")
    share, seconds = machine.on_ranks(1, share_of_waiting, machine.device, 4 if machine.is_rehearsal else 2600)
    return f"of the {seconds:.0f} s of its steps, the host spends {share:.1%} on data"


def profile_small_model(machine):
    flags = ["--model", "resnet18", "--img-size", "32", "--batch-size", "256", "--precision", "bf16", "--seconds", "1"]
    tiny = ["--model", "test_resnet", "--img-size", "16", "--batch-size", "4", "--steps", "3"]
    (row,) = json.loads(machine.on_ranks(1, bench, [*(tiny if machine.is_rehearsal else flags), "--json"]))
    return f"{row['device_ms']:.1f} ms of a step's {row['step_ms']:.1f} are kernels. {row['verdict']}"


def bench(flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["bench", *flags])
    return printed.getvalue()


SMALL = {"model": "resnet18", "img_size": 32, "steps": 200}
STAGES = {  # Each has its part, its row's title, its seconds at most, and its function.
    "small": (1, "ResNet-18 at 32 px", 90, partial(Machine.race, **SMALL)),
    "resident": (1, "Resident images", 90, resident_images),
    "pack": (1, "ResNet-50 at 224 px from a JPEG pack, against a loop that holds its batch", 150, from_a_jpeg_pack),
    "nccl": (1, "Two ranks on one GPU, over NCCL", 120, partial(two_ranks, backend="nccl")),
    "host": (1, "`trainer bench` of ResNet-18 at 32 px", 90, profile_small_model),
    "tests": (2, "`make test-gpu`", 420, gpu_tests),
    "fast": (2, "`cifar10_fast` on made-up images", 120, fast_recipe),
    "graphs": (
        3,
        "ResNet-18 at 32 px with `--compile reduce-overhead`",
        240,
        partial(Machine.race, compile="reduce-overhead", **SMALL),
    ),
    "ddp": (3, "The same, not compiled, on two ranks", 120, partial(Machine.race, ranks=2, **SMALL | {"steps": 40})),
    "shard": (3, "`--shard` on two ranks, over NCCL", 120, sharded_ranks),
    "gloo": (4, "Two ranks on one GPU, over gloo", 120, partial(two_ranks, backend="gloo")),
    "methods": (4, "The five methods", 120, five_methods),
    "ported": (4, "A language model with a script's own optimizer and scheduler", 120, ported_script),
}


def run_stage(name, is_rehearsal):
    _, title, seconds, function = STAGES[name]
    began = time.monotonic()
    try:
        status, result = "passed", function(Machine(is_rehearsal, began + seconds))
    except NotPossibleError as error:
        status, result = "not possible", str(error)
    except Exception as error:
        status, result = "failed", f"{type(error).__name__}: {str(error)[-4000:]}"
        if time.monotonic() >= began + seconds:
            result = f"It did not end within {seconds} s."
    return {"title": title, "status": status, "result": result, "seconds": round(time.monotonic() - began)}


def as_table(report):
    lines = [f"{report['device']}, torch {report['torch']}.", "", "| Stage | Status | Result |", "|---|---|---|"]
    for stage in report["stages"].values():
        lines.append(f"| {stage['title']} | {stage['status']} | {stage['result'].strip().splitlines()[-1]} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--part", type=int, choices=sorted({stage[0] for stage in STAGES.values()}))
    which.add_argument("--stages", nargs="+", choices=STAGES)
    parser.add_argument("--output", type=Path, default=Path())
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try this script without one, add --rehearse.")
    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    device = "A rehearsal on a CPU" if args.rehearse else torch.cuda.get_device_name()
    report = {"device": device, "torch": torch.__version__, "stages": {}}
    with contextlib.suppress(FileNotFoundError):  # The parts add up to one table.
        earlier = json.loads((output / "gpu-check.json").read_text())
        report = earlier if earlier | {"stages": {}} == report else report
    names = args.stages or [name for name, stage in STAGES.items() if args.part in (None, stage[0])]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_photos("photos", 80, (40, 40), "png")
        for name in names:
            stage = report["stages"][name] = run_stage(name, args.rehearse)
            (output / "gpu-check.json").write_text(json.dumps(report, indent=2) + "\n")
            (output / "gpu-check.md").write_text(as_table(report), encoding="utf-8")
            print(f"{name}: {stage['status']} after {stage['seconds']} s. {stage['result']}", flush=True)
    sys.exit(any(stage["status"] == "failed" for name, stage in report["stages"].items() if name in names))


if __name__ == "__main__":
    main()
