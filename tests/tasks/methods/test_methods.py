"""Each method's update equals a plain single-process version of its description."""

import copy
import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import command
from recording import descend, record, started
from safetensors.torch import load_file
from toys import assert_near, last_weights, read_metrics, read_summary, write_images

import trainer
from trainer import AdversarialAutoencoder, ConstrainedQAT, LotteryTicket, RepVGG, UsageError
from trainer.tasks.methods import networks
from trainer.tasks.methods.adversarial_autoencoder import cluster_scores
from trainer.tasks.vision.networks import LIF, ResNet20, SpikingCNN

METHODS = "constrained_qat", "repvgg", "adversarial_autoencoder", "lottery_ticket", "meta_pseudo_labels"
# 12 training images, so an epoch is one batch of all of them.
WHOLE = "--data images --val-fraction 0.25 --batch-size 12 --img-size 8"


@pytest.fixture(autouse=True)
def images(own_folder):
    write_images("images", "abcd", each=4)


def at(step, name="model"):
    return load_file(f"run/checkpoints/step-{step:08d}/{name}.safetensors")


def batch_norm(x, weights, name):
    return F.batch_norm(x, None, None, weights[f"{name}.weight"], weights[f"{name}.bias"], training=True)


def parameters_of(state):
    kept = {name: x for name, x in state.items() if name.endswith(("weight", "bias"))}
    return {name: x.clone().requires_grad_() for name, x in kept.items()}


THREE_LAYERS = """
from torch import nn
def Net(num_classes):
    pairs = [[nn.Conv2d(n, 4, 3, bias=False), nn.BatchNorm2d(4)] for n in (1, 4, 4)]
    return nn.Sequential(*sum(pairs, []), nn.Flatten(), nn.Linear(16, num_classes))
"""


def test_constrained_qat():
    Path("three.py").write_text(THREE_LAYERS)
    flags = f"{WHOLE} --model three.py:Net --bits 4 2 --dual-lr 3 --no-aug --steps 4"
    start, steps = record("constrained_qat_digits", flags)
    weights = parameters_of(start["model"])

    def rounded(x, bits):
        return x if bits == 32 else x + ((x * (2**bits - 1)).round() / (2**bits - 1) - x).detach()

    def forward(x, bits):
        x, activations = batch_norm(F.conv2d(x, weights["network.0.weight"]), weights, f"network.1.{bits}"), []
        for layer in 2, 4:
            weight = weights[f"network.{layer}.conv.weight"]
            unit = weight.tanh() / weight.tanh().abs().max() / 2 + 0.5
            activations.append(rounded(x.clamp(0, 1), bits))
            x = F.conv2d(activations[-1], (2 * rounded(unit, bits) - 1) * weight.abs().mean().item())
            x = batch_norm(x, weights, f"network.{layer + 1}.{bits}")
        return F.linear(x.flatten(1), weights["network.7.weight"], weights["network.7.bias"]), activations

    def slacks(x):
        full, exact = forward(x, 32)
        for bits in 2, 4:
            logits, activations = forward(x, bits)
            yield from ((a - b).square().mean() - 1 / 255 for a, b in zip(activations, exact, strict=True))
            yield -(full.softmax(1).detach() * logits.log_softmax(1)).sum(1).mean() - 0.1

    multipliers = torch.tensor([0, 0, 1, 0, 0, 1]).double()
    for ((x, labels),) in steps:
        descend(
            F.cross_entropy(forward(x, 32)[0], labels) + multipliers @ torch.stack(list(slacks(x))), weights.values()
        )
        multipliers = (multipliers + 3 * torch.stack(list(slacks(x))).detach()).clamp(min=0)
    assert_near(parameters_of(last_weights()), weights)
    assert_near(last_weights(name="task.state"), {"multipliers": multipliers.view(2, 3)})
    assert multipliers[1] > 0 == multipliers[3]  # One layer's constraint binds, and another's does not.
    last = read_metrics()[-1]
    assert last["train/lambda/2bit/4"] == pytest.approx(multipliers[1].item())
    assert last.keys() >= {f"{s}/{b}bit_{f}" for s in ("train", "val") for b in (2, 4, 32) for f in ("top1", "loss")}
    assert sum(json.loads(Path("run/media/lambda/step-00000004.json").read_text())["counts"]) == 6


def test_constrained_qat_works_on_a_timm_model_and_scores_a_test_split():
    for split in "train", "val", "test":
        write_images(f"split/{split}", each=3)
    config = ConstrainedQAT.Config(
        data="split", model="test_efficientnet", img_size=32, batch_size=8, steps=1, bits=[1]
    )
    assert ConstrainedQAT(config).fit()["last"]["metrics"].keys() >= {
        "val/1bit_top1",
        "test/1bit_top1",
        "test/32bit_loss",
    }


SMALL_REPVGG = f"{WHOLE} --model-kwargs widths=[4] depths=[2] --fade-start 0.25 --fade-end 1 --steps 4 --keep 0"


@pytest.mark.parametrize(
    ("shape", "scales"), [("linear", [1, 2 / 3, 1 / 3, 0]), ("cosine", [1, 0.75, 0.25, 0]), ("none", [1] * 4)]
)
def test_repvgg(shape, scales):
    start, steps = record("repvgg_digits", f"{SMALL_REPVGG} --fade {shape}")
    weights = parameters_of(start["model"])
    for step, (((x, targets),), scale) in enumerate(zip(steps, scales, strict=True), start=1):
        for block, stride in ("blocks.0", 2), ("blocks.1", 1):
            dense = F.conv2d(x, weights[f"{block}.dense.weight"], stride=stride, padding=1)
            side = F.conv2d(x, weights[f"{block}.pointwise.weight"], stride=stride) + (x if stride == 1 else 0)
            x = batch_norm(
                batch_norm(dense, weights, f"{block}.dense_norm") + scale * side, weights, f"{block}.norm"
            ).relu()
        logits = F.linear(x.mean((2, 3)), weights["head.weight"], weights["head.bias"])
        descend(F.cross_entropy(logits, targets, label_smoothing=0.1), weights.values())
        assert at(step)["blocks.1.scale"] == at(step, "model_ema")["blocks.1.scale"] == pytest.approx(scale)
    assert_near(parameters_of(last_weights()), weights)


@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_folded_repvgg_is_plain_convolutions_with_the_same_outputs(step):
    assert command("train", "repvgg_digits", *SMALL_REPVGG.split(), "--precision=fp32", "--output=run").statuses == [0]
    loaded = RepVGG.load(f"run/checkpoints/step-{step:08d}")
    folded, x = loaded.export_models()["model"], torch.randn(5, 1, 8, 8)
    assert [type(layer).__name__ for block in folded.blocks for layer in block] == ["Conv2d", "ReLU"] * 2
    torch.testing.assert_close(folded(x), loaded.model(x), rtol=0, atol=1e-5)


class KnownPrior(AdversarialAutoencoder):
    def _sample_prior(self, count):
        return torch.ones(count, 10, dtype=self.dtype)


def test_adversarial_autoencoder():
    weights = "--reconstruction-weight 2 --adversarial-weight 0.3 --cosine-weight 5"
    flags = f"{WHOLE} {weights} --width 2 --code-size 10 --steps 4"
    start, steps = record("adversarial_autoencoder_digits", flags, task="test_methods:KnownPrior")
    encoder = started(networks.encoder(1, 8, 2, 10), start["encoder"])
    decoder = started(networks.decoder(1, 8, 2, 10), start["decoder"])
    critic = started(networks.discriminator(10), start["discriminator"])
    for (((first, second), _),) in steps:
        assert not torch.equal(first, second)
        both = torch.cat([first, second])
        codes = encoder(both)
        cosine = (F.normalize(codes[:12]) * F.normalize(codes[12:])).sum(1).mean()
        loss = 2 * F.smooth_l1_loss(decoder(codes), both) + 0.3 * F.softplus(-critic(codes)).mean() + 5 * (1 - cosine)
        descend(loss, [*encoder.parameters(), *decoder.parameters()])
        loss = F.softplus(-critic(torch.ones_like(codes))).mean() + F.softplus(critic(codes.detach())).mean()
        descend(loss, critic.parameters())
    for name, model in ("encoder", encoder), ("decoder", decoder), ("discriminator", critic):
        assert_near(last_weights(name=name), model.state_dict())  # So each also loads alone, into its bare network.
    assert Image.open("run/media/val/reconstructions/step-00000004.png").height == 2 * 8 + 3 * 2


def test_the_prior_is_ten_gaussians_standardised():
    task = AdversarialAutoencoder(AdversarialAutoencoder.Config(code_size=12, prior_spread=0.1))
    torch.manual_seed(0)
    samples = task._sample_prior(5000)
    components = samples[:, :10].argmax(1)
    assert components.bincount().tolist() == pytest.approx([500] * 10, abs=80)
    torch.testing.assert_close(torch.std_mean(samples, 0), (torch.ones(12), torch.zeros(12)), rtol=0, atol=0.07)
    assert samples[components == 0, :10].std(0).tolist() == pytest.approx([0.1 / math.sqrt(0.1)] * 10, abs=0.04)


def test_cluster_scores_match_clusters_to_classes():
    features = np.array([[0.0], [0.1], [0.2], [0.3], [9.0], [9.1], [9.2], [9.3]])
    assert cluster_scores(features, np.array([7, 7, 7, 7, 3, 3, 3, 3])) == pytest.approx(
        {"kmeans_accuracy": 100, "nmi": 1, "probe_accuracy": 100}
    )
    scores = cluster_scores(features, np.array([7, 7, 7, 3, 3, 3, 3, 3]))
    assert (scores["kmeans_accuracy"], scores["probe_accuracy"]) == (87.5, 75)


@pytest.mark.parametrize(
    ("flags", "network"),
    [
        ("--model-kwargs width=2", lambda: ResNet20(4, 1, width=2, blocks=1)),
        ("--model spiking_cnn --model-kwargs widths=[4,6]", lambda: SpikingCNN(4, 1, widths=[4, 6])),
    ],
    ids=["resnet", "spiking"],
)
def test_lottery_ticket(flags, network):
    more = "--rounds 3 --steps 3 --rewind-at 0.34 --control false --momentum 0.9 --weight-decay 0.01"
    start, steps = record("lottery_ticket_digits", f"{WHOLE} {flags} {more}")
    model = started(network(), start["model"])
    weights = [p for p in model.parameters() if p.ndim > 1]
    masks, batches, snapshot = [torch.ones_like(w) for w in weights], iter(steps), None
    for _ in range(3):
        if snapshot:
            alive = torch.cat([w[mask == 1].abs() for w, mask in zip(weights, masks, strict=True)])
            threshold = alive.sort().values[round(len(alive) / 4)]
            masks = [mask * (w.abs() >= threshold) for w, mask in zip(weights, masks, strict=True)]
            model.load_state_dict(snapshot)
        groups = [{"params": weights, "weight_decay": 0.01}, {"params": [p for p in model.parameters() if p.ndim == 1]}]
        optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
        for _ in range(3):
            for w, mask in zip(weights, masks, strict=True):
                w.data *= mask
            ((x, labels),) = next(batches)
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            for w, mask in zip(weights, masks, strict=True):
                w.grad *= mask
            optimizer.step()
            snapshot = snapshot or copy.deepcopy(model.state_dict())
    assert_near(last_weights(), model.state_dict())
    assert [best["metrics"]["val/sparsity"] for best in read_summary()["phases"].values()] == pytest.approx(
        [0, 25, 43.75], abs=0.2
    )
    table = list(csv.DictReader(Path("run/media/weights/step-00000007.csv").read_text().splitlines()))
    assert [int(row["nonzero"]) for row in table] == [mask.sum() for mask in masks]


def lottery(**settings):
    fixed = {"data": "images", "model": "test_resnet", "img_size": 32, "batch_size": 6, "val_fraction": 0.25}
    return LotteryTicket(LotteryTicket.Config(output="run", keep=0, **fixed | settings)).fit()


def test_the_control_has_the_tickets_mask_and_new_weights_and_the_ema_is_sparse_too():
    phases = lottery(rounds=2, steps=2, control=True, model_ema=True, opt="muon", lr=1e-4)["phases"]
    assert list(phases) == ["round 0", "control", "round 1"]
    dense, control, ticket, ema = (each["fc.weight"] for each in (at(2), at(4), at(6), at(6, "model_ema")))
    assert (ticket == 0).any() and torch.equal(control == 0, ticket == 0) and torch.equal(ema == 0, ticket == 0)
    assert (ticket - dense)[ticket != 0].abs().max() < 0.01 < (control - dense)[ticket != 0].abs().max()


def test_a_round_ends_early_once_its_mask_has_settled_but_the_last_runs_whole():
    assert lottery(rounds=2, epochs=5, early_bird=0.5, lr=1e-5)["step"] == 2 * 2 + 5 * 2


def test_lif_neurons_leak_fire_reset_and_keep_nothing_between_calls():
    neuron, currents = LIF(time_steps=5), torch.tensor([0.7, 0.7, 0.7, 0.1, 1.0], requires_grad=True)
    assert neuron(currents).tolist() == neuron(currents).tolist() == [0, 1, 0, 0, 1]
    neuron(currents)[0].backward()
    assert currents.grad[0].item() == pytest.approx(4 * math.exp(1.2) / (1 + math.exp(1.2)) ** 2)


@pytest.mark.parametrize("flip", [False, True])
def test_meta_pseudo_labels(flip):
    own = "--labels 8 --unlabelled-ratio 3 --student-wait 1 --threshold 0.35 --consistency-weight 2 --ramp-steps 4"
    flags = f"{WHOLE} {own} --batch-size 4 --model-kwargs width=2 --steps 4 --finetune-steps 1 --finetune-lr 0.01"
    start, steps = record("meta_pseudo_labels_digits", f"{flags} --eval-every 1 --keep 0 --flip-feedback {flip}")
    student, teacher = (started(ResNet20(4, 1, width=2, blocks=1), start[name]) for name in ("student", "teacher"))
    assert not torch.equal(student.head.weight, teacher.head.weight)
    for step, (batch,) in enumerate(steps[:4]):
        (x, labels), ((weak, strong), _) = batch["labelled"], batch["unlabelled"]
        assert (len(x), len(weak)) == (4, 12)
        before = F.cross_entropy(copy.deepcopy(student)(x), labels).item()
        taught = teacher(weak).detach()
        descend(
            F.cross_entropy(student(strong), taught.argmax(1), label_smoothing=0.15),
            student.parameters(),
            0.05 * (step >= 1),
        )
        h = (before - F.cross_entropy(copy.deepcopy(student)(x), labels).item()) * (-1 if flip else 1)
        logits, sharp = teacher(torch.cat([x, strong])), (taught / 0.7).softmax(1)
        consistency = (-(sharp * logits[4:].log_softmax(1)).sum(1) * (sharp.amax(1) >= 0.35)).mean()
        own_labels = F.cross_entropy(logits[4:], logits[4:].argmax(1))
        supervised = F.cross_entropy(logits[:4], labels, label_smoothing=0.15)
        descend(supervised + 2 * (step + 1) / 4 * consistency + h * own_labels, teacher.parameters())
    assert_near(at(4, "student"), student.state_dict())
    assert_near(at(4, "teacher"), teacher.state_dict())
    assert any(0 < row.get("train/confident", 0) < 1 for row in read_metrics())

    best = read_summary()["phases"]["pseudo labels"]
    student.load_state_dict(at(best["step"], "student_ema" if best["weights"] == "ema" else "student"))
    ((x, labels),) = steps[4]
    descend(F.cross_entropy(student(x), labels, label_smoothing=0.15), student.parameters(), 0.01)
    assert_near(at(5, "student"), student.state_dict())


def test_more_labels_than_there_are_images_are_refused():
    config = trainer.MetaPseudoLabels.Config(data="images", model="resnet20", img_size=8, labels=16, val_fraction=0.25)
    with pytest.raises(UsageError, match="at most 12"):
        trainer.MetaPseudoLabels(config).fit()


@pytest.mark.parametrize("method", METHODS)
def test_the_published_recipe_runs_under_bf16_and_its_checkpoint_and_export_give_its_figures(method):
    small = {
        "repvgg": "--model-kwargs widths=[8,8] depths=[1,2]",
        "lottery_ticket": "--rounds 2",
        "meta_pseudo_labels": "--labels 4 --unlabelled-ratio 2 --finetune-steps 1 --model-kwargs blocks=1",
    }
    flags = f"{WHOLE} --batch-size 4 --steps 2 --precision bf16 --output run {small.get(method, '')}"
    ended = command("train", method, *flags.split())
    assert ended.statuses == [0], ended.err
    best, figures = read_summary()["best"], json.loads(command("eval", "run", "--json").out)
    assert best["metrics"]["train/skipped"] == 0 and len(figures) > 2
    assert figures == {name: best["metrics"][f"val{'_ema' * (best['weights'] == 'ema')}/{name}"] for name in figures}
    assert command("export", "run", "export").statuses == [0]
    exported = json.loads(command("eval", "export", "--json").out)
    assert exported == (pytest.approx(figures, abs=0.02) if method == "repvgg" else figures)
    assert method != "repvgg" or not any("norm" in key for key in load_file("export/model.safetensors"))
    assert len(list(Path("export").glob("*.safetensors"))) == (3 if method == "adversarial_autoencoder" else 1)


def test_constrained_qat_refuses_a_convolution_that_it_would_leave_unquantized():
    with pytest.raises(UsageError, match=r"ScaledStdConv2d, and only nn\.Conv2d itself"):
        ConstrainedQAT(ConstrainedQAT.Config(data="images", model="test_nfnet")).fit()


def test_the_students_feedback_is_not_rounded_to_bf16():
    def feedback(precision):
        config = trainer.MetaPseudoLabels.Config(data="images", model="resnet20", img_size=8, precision=precision)
        task, batch = (
            trainer.MetaPseudoLabels(config),
            {"labelled": (torch.linspace(-1, 1, 768).view(4, 3, 8, 8), torch.arange(4))},
        )
        with torch.autocast("cpu", enabled=precision == "bf16"):
            return task._labelled_loss(batch)

    assert feedback("bf16") == feedback("fp32")
