"""`trainer check` passes sound tasks, and fails broken ones for the right reason."""

import json

import pytest
from processes import ROOT, on_ranks

from trainer import cli


@pytest.fixture(autouse=True, scope="module")
def shared_server():
    """Were `trainer check` the first to start it, later tests' ranks would lack the imports that make them quick."""
    on_ranks(1, int)


def check(capsys, *arguments):
    """The exit status, and the checks by name."""
    try:
        cli.main(["check", *map(str, arguments), "--json"])
        status = 0
    except SystemExit as exit:
        status = exit.code
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] == (status == 0)
    return status, {each["check"]: each for each in report["checks"]}


@pytest.mark.parametrize(
    ("arguments", "resumed_from"),
    [
        ("digits --img-size 16 --model-kwargs channels=[8,8,8,8] --mixup 0.2 --model-ema", "3"),
        ("constrained_qat_digits --img-size 8", "3"),
        ("repvgg_digits --img-size 8", "3"),
        ("adversarial_autoencoder_digits --img-size 8", "3"),
        ("lottery_ticket_digits --img-size 8 --rounds 2", "3, 6, 9, 12, 15"),
        (
            "lottery_ticket_digits --img-size 8 --rounds 2 --control false --early-bird 0.9 --model spiking_cnn",
            "3, 4, 6, 9",
        ),
        ("meta_pseudo_labels_digits --img-size 8 --student-wait 1 --ramp-steps 3 --threshold 0.1", "3, 6, 9"),
        (f"{ROOT}/docs/examples/segmentation.py:Segmentation", "3"),
        (f"{ROOT}/docs/examples/text.py:Text", "3"),
        ("broken:Untidy --batch-size 4", "3"),
        ("broken:Idiomatic", "3"),
        ("broken:PlainAttribute", "3"),
        ("broken:SetByPhase", "3, 6, 9"),
        ("broken:GeneratorInDataset", "3"),
        ("broken:Plateau --model-ema", "3"),
    ],
    ids=lambda value: value.split()[0].rpartition("/")[2],
)
def test_a_sound_task_passes_every_check(capsys, arguments, resumed_from):
    status, checks = check(capsys, *arguments.split())
    assert (status, [each["status"] for each in checks.values()]) == (0, ["passed"] * 9), checks
    assert checks["stopped and resumed"]["detail"] == f"bit for bit, from step {resumed_from}"


def test_a_task_that_gathers_is_checked_on_two_ranks(capsys):
    with open("simclr.yaml", "w") as recipe:
        recipe.write(f"task: {ROOT}/docs/examples/simclr.py:SimCLR\ndata: digits\nmodel: resnet20\nimg_size: 8")
    status, checks = check(capsys, "simclr.yaml")
    skipped = [name for name, each in checks.items() if each["status"] != "passed"]
    assert (status, skipped) == (0, ["one rank and two", "a batch whole and cut", "evaluation in other batches"])


RESUMED, LAYOUT, CUT, SAVED = (
    "stopped and resumed",
    "one rank and two",
    "a batch whole and cut",
    "the saved file's figures",
)
WORKERS, BATCHES, IGNORED = "with and without workers", "evaluation in other batches", "nothing is ignored"


@pytest.mark.parametrize(
    ("task", "failing", "tensor", "cause"),
    [
        ("InAnObject", [RESUMED, SAVED], "model['0.weight']", "a plain attribute, self.schedule_state.warmth,"),
        ("SlowFuse", [RESUMED], "model.count", "a plain attribute, model.count,"),
        ("SetAfterEvaluation", [RESUMED, SAVED], "model['0.weight']", "a plain attribute, self.schedule_state.warmth,"),
        ("OwnKindOfState", [RESUMED], "the type or order of self.state['seen']", "Keep it in self.state"),
        ("Curriculum", [WORKERS, RESUMED], "model['0.weight']", "workers have their own copies"),
        ("MeanOfMeans", [BATCHES], "val/worst", "a mean of the batches' means"),
        ("Drifting", ["ranks agree", LAYOUT], "self.state['centre']", "the ranks drift apart"),
        ("PrivateGenerator", [LAYOUT, RESUMED], "model['0.weight']", "a private generator, self.generator."),
        ("Unseeded", ["the same run twice"], "model['0.weight']", "a private generator"),
        ("Hidden", [LAYOUT, RESUMED, SAVED], "model['0.weight']", "a private generator, or other hidden"),
        ("Summed", [CUT, BATCHES], "the loss for model", "depends on how the batch is cut"),
        ("UnweightedMean", [CUT, BATCHES, "nothing is ignored"], "the loss for model", "Loss(weight=)"),
        ("UnsavedInModel", [SAVED], "val/loss", "evaluation reads state that is in a plain attribute"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.istitle() else "",
)
def test_a_broken_task_fails_for_the_right_reason(capsys, task, failing, tensor, cause):
    status, checks = check(capsys, f"broken:{task}")
    assert (status, [name for name, each in checks.items() if each["status"] == "failed"]) == (1, failing), checks
    assert checks[failing[0]]["tensor"] == tensor
    assert cause in checks[failing[0]]["cause"]


def test_a_task_that_training_warns_about_does_not_pass(capsys):
    status, checks = check(capsys, "broken:Careless", "--lr", 0.5)
    assert (status, checks[IGNORED]["status"]) == (1, "failed")
    assert all(words in checks[IGNORED]["detail"] for words in ("--lr has no effect", "eval mode", "not repeatable"))


def test_a_loss_that_uses_the_shared_generator_is_not_cut(capsys):
    status, checks = check(capsys, "broken:SharedNoise")
    assert (status, checks[CUT]["detail"]) == (0, "not for model, as the loss draws random numbers")


def test_a_failure_in_words_names_the_promise_the_tensor_and_the_cause(capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", "broken:Drifting"])
    text = capsys.readouterr().out
    assert (
        "FAILED  ranks agree\n        Breaks \"any layout, the same run\": after step 1, self.state['centre']" in text
    )
    assert "Likely cause: the ranks drift apart" in text


def test_bad_settings_are_status_2_as_in_training(capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main(["check", "digits", "--data", "nowhere"])
    assert exit.value.code == 2 and "does not exist" in capsys.readouterr().err
