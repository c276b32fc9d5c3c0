"""--shard makes the run that one unsharded process makes, and its checkpoints load on any layout."""

import json
import os
import shutil
from pathlib import Path

import peft
import psutil
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from processes import ROOT, command, launch, on_ranks, start
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import OneCycleLR
from toys import (
    Killable,
    assert_near,
    assert_same_run,
    fit,
    last_checkpoint,
    mlp,
    points,
    read_metrics,
    read_summary,
    write_images,
)

from trainer import ImageClassifier, Loss, Phase, Trainer, TransformersTrainer, UsageError, cli
from trainer.core import devices
from trainer.fit.runtime import runtime_of
from trainer.launch.command import tune_allocator
from trainer.parallel.fsdp.blocks import find_blocks
from trainer.run.tensors import load_nested
from trainer.step import optimizers

EXACT = {"precision": "fp64", "report": False, "keep": 0, "log_every": 1}


def stored(run, name="model"):
    return load_nested(last_checkpoint(run) / f"{name}.safetensors")


def assert_alike(run, other, *names):
    for name in names or ("model",):
        assert_near(stored(run, name), stored(other, name))
    for row, expected in zip(read_metrics(run), read_metrics(other), strict=True):
        is_of_release_1_1 = not any(name.endswith("_max") for name in row)
        expected = {
            name: value for name, value in expected.items() if not (is_of_release_1_1 and name.endswith("_max"))
        }
        assert row == pytest.approx(expected, rel=1e-7, abs=1e-9)


class KillableClassifier(Killable, ImageClassifier):
    pass


def classifier(output, **settings):
    """Four micro-batches and two evaluation batches, so three ranks have unequal shares of both."""
    data = {"data": "photos", "model": "test_resnet", "img_size": 16, "workers": 0, "val_fraction": 0.2, "mixup": 0.2}
    steps = {"batch_size": 14, "micro_batch_size": 4, "steps": 6, "eval_every": 2, "opt": "sgd", "lr": 0.002}
    settings = EXACT | data | steps | {"clip_grad": 1.0, "model_ema": True} | settings
    KillableClassifier(KillableClassifier.Config(output=output, **settings)).fit()


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=21, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )


def padded(texts):
    tokens = pad_sequence(texts, batch_first=True)
    return {"input_ids": tokens, "labels": tokens.where(tokens != 0, -100)}


class Language(TransformersTrainer):
    def compute_loss(self, batch):
        """The model's own loss is computed in float32."""
        labels = batch["labels"][:, 1:]
        logits = self.model(batch["input_ids"]).logits[:, :-1]
        return Loss(F.cross_entropy(logits.transpose(1, 2), labels), weight=(labels != -100).sum())

    def predict_step(self, batch):
        """Each batch generates for another number of steps."""
        prompts = batch["input_ids"][:, :2]
        return list(self.model.generate(prompts, max_new_tokens=batch["input_ids"].shape[1], pad_token_id=0))


def language_model(output, lora=False, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True)) if lora else gpt2()
    texts = [torch.randint(1, 21, (2 + number % 7,)) for number in range(22)]
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], eps=1e-3)
    config = Language.Config(output=output, steps=4, batch_size=10, micro_batch_size=2, **EXACT | settings)
    parts = {"optimizer": optimizer, "scheduler": OneCycleLR(optimizer, 0.05, total_steps=4), "collate_fn": padded}
    trainer = Language(config, model=model, train_data=texts, val_data=texts[:7], test_data=texts[:3], **parts)
    trainer.fit()
    trainer.export(f"{output} export")
    return [each.tolist() for each in trainer.predict(texts[:7])]


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.sometimes, self.never = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, inputs):
        return self.scale * self.layers(inputs[None])[0] + (self.sometimes(inputs) if inputs[0, 0] > 0.5 else 0)


class Adversarial(Trainer):
    """It has two optimizers, two phases, a scalar weight, and weights that some or all micro-batches leave unused."""

    def build_models(self):
        return {"generator": mlp(classes=4, norm=True, dropout=0.2), "critic": Critic()}

    def phases(self):
        return [Phase("first", steps=3), Phase("second", steps=3)]

    def start_phase(self, phase):
        self.restore_best("first")
        self.model[0].requires_grad_(phase.name == "second")

    def critic_loss(self, batch):
        critic = self.models["critic"]
        return F.softplus(-critic(batch[0])).mean() + F.softplus(critic(self.model(batch[0]))).mean()

    def compute_loss(self, batch):
        average = self.ema[:](batch[0]) if self.ema else 0  # A slice is another module with the same layers.
        return F.softplus(-self.models["critic"](self.model(batch[0]) + average)).mean()

    def train_step(self, batches):
        self.update("critic", self.critic_loss, batches)
        self.meters.update({"measured": self.measure(self.critic_loss, batches)})
        self.update("generator", self.compute_loss, batches)

    def end_evaluation(self):
        self.state["sample"] = self.ema(torch.ones(2, 4, dtype=self.dtype))
        with torch.no_grad():
            self.model[0].weight.mul_(0.9)


def adversarial(output, **settings):
    settings = EXACT | {"batch_size": 16, "micro_batch_size": 4, "weight_decay": 0.5, "eval_every": 2} | settings
    config = Adversarial.Config(output=output, model_ema=True, lr=0.01, opt_kwargs={"eps": 1e-3}, **settings)
    Adversarial(config, train_data=points(), val_data=points(9)).fit()


@pytest.mark.parametrize(("ranks", "settings"), [(2, {"grad_checkpointing": True}), (4, {"shard_group": 2})])
def test_a_classifier_with_batchnorm(ranks, settings):
    write_images("photos")
    classifier("whole")
    on_ranks(ranks, classifier, "run", shard=True, **settings)
    assert_alike("run", "whole", "model", "model_ema")
    shards = [load_file(file)["conv1.0.weight"] for file in last_checkpoint().glob("model.shard-*")]
    assert len(shards) == settings.get("shard_group", ranks)
    assert sum(map(len, shards)) == len(stored("run")["conv1.0.weight"])
    versions = [
        json.loads((last_checkpoint(run) / "state.json").read_text())["format_version"] for run in ("run", "whole")
    ]
    assert versions == [2, 1]


@pytest.mark.parametrize(("ranks", "lora"), [(2, False), (3, False), (2, True)])
def test_a_language_model_with_tied_weights(ranks, lora):
    settings = {"lora": lora, "grad_checkpointing": ranks == 2, "model_ema": lora}
    generated = language_model("whole", **settings)
    assert on_ranks(ranks, language_model, "run", shard=True, **settings) == ranks * [generated]
    assert_alike("run", "whole")
    assert_near(*(load_file(next(Path(f"{run} export").glob("*.safetensors"))) for run in ("run", "whole")))


def test_a_task_with_two_optimizers_and_phases():
    adversarial("whole")
    on_ranks(3, adversarial, "run", shard=True)
    assert_alike("run", "whole", "generator", "generator_ema", "critic", "after_evaluation.task.state")
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-00000006", "summary.json"))
    on_ranks(3, adversarial, "resumed", shard=True)
    assert_same_run("run", "resumed")


def test_a_run_goes_from_3_sharded_ranks_to_1_unsharded_and_to_2_sharded():
    write_images("photos")
    settings = {"opt": "adamw", "opt_kwargs": {"eps": 1e-3}}
    classifier("whole", **settings)
    for ranks, step in (3, 2), (1, 4):
        ended = start(ranks, classifier, "run", shard=ranks > 1, env={"KILL_AFTER": step}, **settings)
        assert last_checkpoint().name == f"step-{step:08}", ended.err
    on_ranks(2, classifier, "run", shard=True, **settings)
    assert_alike("run", "whole", "model", "model_ema")


def test_the_commands_read_a_sharded_run_and_a_damaged_shard_is_found(capsys):
    write_images("photos")
    flags = "--data photos --model test_resnet --img-size 16 --batch-size 12 --workers 0 --eval-every 2 --steps 4"
    flags += " --val-fraction 0.3"
    assert command("train", *flags.split(), "--shard", "--precision", "bf16", "--output", "run", ranks=2).statuses == [
        0,
        0,
    ]
    best = read_summary()["best"]
    for ranks, shard in (1, []), (3, ["--shard"]):
        ended = command("eval", "run", "--json", *shard, ranks=ranks)
        assert json.loads(ended.out)["loss"] == pytest.approx(best["metrics"]["val/loss"], rel=0.02), ended.err
    assert len(json.loads(command("predict", "run", "photos", "--json", "--shard", ranks=2).out)) == 36
    cli.main(["export", "run", "export"])
    weights = timm.create_model("local-dir:export", pretrained=True).state_dict()
    assert_near(weights, load_nested(Path("run", best["checkpoint"], "model.safetensors")), 0)
    more = "--initial-checkpoint", "run", "--lr", 0, "--freeze-bn", "--output", "next", "--shard"
    assert command("train", *flags.split(), *more, ranks=3).statuses == [0, 0, 0]
    assert_near(stored("next"), weights, 0)

    shard = last_checkpoint() / "optimizer.model.shard-1-of-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "resumed at step 2" in command("train", *flags.split(), "--precision", "bf16", "--output", "run").out


def test_a_checkpoint_of_format_2_resumes():
    shutil.copytree(ROOT / "tests/fixtures/run_v2", "run")
    adversarial("run")
    assert "resumed at step 2" in Path("run/log.txt").read_text()
    adversarial("whole")
    assert_alike("run", "whole", "generator", "generator_ema", "critic")


def with_each_optimizer(suffix, **settings):
    devices.SYNCHRONOUS_DEVICES.clear()  # These are a GPU's branches, which skip a step on the device.

    class Spiking(Trainer):
        def compute_loss(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1]) / (self.progress.step != 2)

    for name in optimizers._SHARDABLE:
        name = name.lower()
        fit(Spiking, output=f"{name} {suffix}", opt=name, steps=5, micro_batch_size=6, lr=0.01, **EXACT | settings)
    fit(output=f"fp16 {suffix}", precision="fp16", micro_batch_size=6, steps=30, **settings)


def test_every_optimizer_that_is_allowed_skips_and_steps_as_it_does_unsharded():
    on_ranks(1, with_each_optimizer, "whole")
    on_ranks(2, with_each_optimizer, "sharded", shard=True)
    runs = [str(run) for run in Path().glob("* sharded") if run.name != "fp16 sharded"]
    assert len(runs) == len(optimizers._SHARDABLE)
    for run in runs:
        assert_near(stored(run), stored(run.replace("sharded", "whole")))
        assert read_metrics(run)[-1]["train/skipped"] == 1
    assert_near(stored("fp16 sharded"), stored("fp16 whole"), 0.02)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: timm.create_model("test_vit"), [f"blocks.{n}" for n in range(6)]),
        (
            lambda: timm.create_model("test_convnext"),
            [f"stages.{s}.blocks.{b}" for s, n in enumerate([1, 2, 4, 2]) for b in range(n)],
        ),
        (gpt2, ["transformer.h.0", "transformer.h.1"]),
        (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2),
            ["layers.0", "layers.1"],
        ),
        (mlp, ["0", "4"]),
    ],
    ids=["vit", "convnext", "transformers", "torch", "stack"],
)
def test_blocks_are_found(build, expected):
    model = build()
    names = {layer: name for name, layer in model.named_modules()}
    found = [names[block] for block in find_blocks(model)]
    assert [name for name in found if "stem" not in name and "downsample" not in name] == expected


class SmallWeights(nn.Sequential):
    """It is initialised as nanoGPT is."""

    def __init__(self):
        super().__init__(nn.Linear(4, 64), nn.Linear(64, 8))
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)


META_MODELS = {
    "plain": SmallWeights,
    "vit": lambda: timm.create_model("test_vit", img_size=16),
    "resnet": lambda: timm.create_model("test_resnet"),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            vocab_size=200,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=32,
            tie_word_embeddings=True,
        )
    ),
}


def first_values(name, **settings):
    with torch.device("meta"):
        model = META_MODELS[name]()
    trainer = Trainer(Trainer.Config(**settings), model=model)
    runtime_of(trainer).share_models()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {
        key: each.full_tensor().detach() if hasattr(each, "full_tensor") else each.detach()
        for key, each in tensors.items()
    }


@pytest.mark.parametrize("name", META_MODELS)
def test_a_model_on_the_meta_device_gets_its_own_kind_of_first_values_on_any_layout(name):
    filled = first_values(name)
    assert_near(on_ranks(3, first_values, name, shard=True)[2], filled, 0)
    built = META_MODELS[name]()
    usual = dict(built.named_parameters()) | dict(built.named_buffers())
    assert filled.keys() == usual.keys()
    for key, tensor in usual.items():
        scale, usual_scale = (each.double().square().mean().sqrt().item() for each in (filled[key], tensor))
        assert scale == pytest.approx(usual_scale, rel=0.3), key


class Large(Trainer):
    """It has 200 MB of weights, so with their gradients, AdamW and a checkpoint's copy it needs 1.4 GB."""

    def build_models(self):
        return {"model": nn.Sequential(nn.Linear(4, 1000), *(nn.Linear(1000, 1000) for _ in range(50)))}


def train_large(output, **settings):
    process = psutil.Process()
    tune_allocator(torch.device("cpu"), memory_is_short=True)  # as the command line does
    fit(output=f"{output} warm", steps=1, **settings)  # What is imported on first use is not to count.
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 750 * 10**6, psutil.RLIM_INFINITY))
    config = Large.Config(output=output, steps=2, batch_size=4, init_on_meta=True, report=False, **settings)
    try:
        return Large(config, train_data=points()).fit()["status"]
    except UsageError as error:
        return str(error)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux limits a process's data.")
def test_under_a_limit_on_memory_that_ends_the_unsharded_run_the_sharded_one_finishes():
    assert "with --shard" in on_ranks(1, train_large, "whole")[0]
    assert on_ranks(4, train_large, "run", shard=True) == 4 * ["finished"]


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.shift = mlp(), nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.layers(inputs) + self.shift


def fill_from(file, **settings):
    with torch.device("meta"):
        model = Bare()
    fit(model=model, initial_checkpoint=file, lr=0.0, steps=1, **settings)


def test_a_weight_that_no_method_sets_comes_from_a_file_or_is_refused():
    weights = Bare().state_dict() | {"shift": torch.arange(3.0)}
    save_file(weights, "all.safetensors")
    on_ranks(2, fill_from, "all.safetensors", shard=True)
    assert_near(stored("run"), weights, 0)
    save_file({key: value for key, value in weights.items() if key != "shift"}, "some.safetensors")
    for file in None, "some.safetensors":
        with pytest.raises(UsageError, match="nothing gives a value to shift"):
            fill_from(file, output="other")


class Odd(Trainer):
    def compute_loss(self, batch):
        inputs, model, fault = batch[0].requires_grad_(), self.model, os.environ["FAULT"]
        if fault == "skips":
            return model[0](inputs).mean() if self.accelerator.is_main_process else model(inputs).mean()
        loss = model(inputs).mean()
        if fault == "penalty":
            return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        if fault == "reads":
            return F.linear(inputs, model[0].weight).mean()
        return loss + model[0].weight.full_tensor().sum() if fault == "gathers" else loss

    def compute_metrics(self, totals):
        return {"loss": self.model(torch.ones(2, 4)).mean() if os.environ["FAULT"] == "metrics" else 0}


def attempts():
    messages = []
    for number, (fault, settings, _) in enumerate(REFUSALS):
        os.environ["FAULT"] = fault
        with pytest.raises(UsageError) as error:
            fit(Odd, output=f"run{number}", val_data=points() if fault == "metrics" else None, shard=True, **settings)
        messages.append(str(error.value))
    return messages


REFUSALS = [
    ("skips", {}, "must run the same blocks"),
    ("penalty", {}, "cannot run a backward pass of its own"),
    ("reads", {}, "whole only while the block is called"),
    ("gathers", {}, "whole only while the block is called"),
    ("metrics", {}, "cannot be called in compute_metrics"),
    ("", {"opt": "lamb"}, "--shard cannot be used with Lamb"),
    ("", {"bitwise": True}, "--shard cannot be used with --bitwise"),
    ("", {"shard_group": 3}, "must be at least 2 and divide"),
]


def test_what_cannot_be_sharded_is_refused_on_every_rank_and_nothing_hangs():
    for messages in on_ranks(2, attempts):
        assert [
            expected for message, (*_, expected) in zip(messages, REFUSALS, strict=True) if expected not in message
        ] == []
    assert not list(Path().glob("run*/checkpoints/step-*"))


def with_a_full_disk():
    from trainer.run import tensors

    def fail(*_):
        raise OSError(28, "No space left on device")

    class Task(Trainer):
        def after_step(self):
            if self.progress.step == 3 and not self.accelerator.is_main_process:
                runtime_of(self).run.checkpoints._join_thread()
                tensors.save_file = fail

    with pytest.raises(UsageError, match="No space left"):
        fit(Task, shard=True, save_every=2)


def test_a_shard_that_one_rank_cannot_write_ends_the_run_and_leaves_no_part_of_that_checkpoint():
    on_ranks(2, with_a_full_disk)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]


def test_the_launch_config_for_fsdp2_is_honoured():
    flags = "digits --model test_resnet --img-size 8 --steps 2 --workers 0 --report=False --output run"
    config = "--config_file", ROOT / "launch_configs/sharded.yaml"
    ended = launch("-m", "accelerate.commands.launch", *config, ROOT / "train.py", *flags.split())
    assert len(list(last_checkpoint().glob("model.shard-*"))) == 2, ended.stderr


def test_check_and_bench_take_the_flag():
    flags = [
        "digits",
        "--model",
        "test_resnet",
        "--img-size",
        "8",
        "--workers",
        "0",
        "--model-ema",
        "--opt",
        "sgd",
        "--lr",
        "0.001",
        "--shard",
    ]
    ended = command("check", *flags)
    assert ended.statuses == [0] and "passed  stopped and resumed in shards" in ended.out, ended.out + ended.err
    ended = command("bench", *flags, "--batch-size", 8, "--steps", 2, "--json", ranks=2)
    assert json.loads(ended.out)[0]["step_samples_per_second"] > 0, ended.err
