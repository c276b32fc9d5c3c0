"""In each mode, today's code gives the run that releases 1.0 and 1.1 gave, and resumes and loads what they stored.

Each release ran the programs of stored_programs.py itself, and wrote fixtures/stored_runs_RELEASE.tar.gz:

    OMP_NUM_THREADS=1 PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/stored_programs.py RELEASE

The checkouts were 6d38bb7 for 1.0 and 65ec5d4 for 1.1. Never write these files with later code. For each program, they
hold `unbroken`, the metrics and final weights of a whole run; `stopped`, a run that SIGTERM ended in the middle of its
second epoch; and `evaluated.json`, the metrics that the release gave after loading that run.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from processes import on_ranks
from safetensors.torch import load_file
from stored_programs import FIXTURES, PROGRAMS, STOPPED_AT, Contrastive, model_files
from toys import assert_near, last_checkpoint, read_metrics, read_summary

STORED = [(release, name) for name, program in PROGRAMS.items() for release in program.releases]
IN_FLOAT64 = [(release, name) for release, name in STORED if PROGRAMS[name].dtype == torch.float64]
IN_16_BITS = [each for each in STORED if each not in IN_FLOAT64]
GATHERING = "gather_with_dropped_batches"


@pytest.fixture(autouse=True)
def restore_default_dtype():
    before = torch.get_default_dtype()
    yield
    torch.set_default_dtype(before)


def unpack(release, name):
    with tarfile.open(FIXTURES / f"stored_runs_{release}.tar.gz") as archive:
        archive.extractall(members=[each for each in archive if each.name.startswith(f"{name}/")], filter="data")
    return Path(name, "stopped"), Path(name, "unbroken")


def fit_on_this_rank(name, output, declares_gather, **changes):
    if declares_gather:
        Contrastive.gathers = True  # Only ranks get here, and each ends with its run.
    PROGRAMS[name].build(output, **changes).fit()


def train(name, output, declares_gather=False, **changes):
    if PROGRAMS[name].ranks == 1:
        PROGRAMS[name].build(output, **changes).fit()
    else:
        on_ranks(PROGRAMS[name].ranks, fit_on_this_rank, name, output, declares_gather, **changes)


def resume(name, run, **changes):
    assert read_summary(run)["step"] == STOPPED_AT
    timings = (run / "timings.jsonl").read_text()
    train(name, run, **changes)
    assert read_summary(run)["status"] == "finished"
    # A run that began again would give the same losses, but not the same timings.
    assert (run / "timings.jsonl").read_text().startswith(timings)


def is_stored_with_other_arithmetic(name, run):
    """--bitwise resumes on another processor, or with other versions of the libraries, only if that is accepted."""
    train(name, "here", steps=1)
    here, stored = (json.loads((last_checkpoint(each) / "state.json").read_text()) for each in ("here", run))
    return any(here["arithmetic"][fact] != value for fact, value in stored["arithmetic"].items())


def assert_has_metrics(found, expected):
    """Later code may log more metrics than the release did. The releases logged a gradient's norm in float32."""
    for name, value in expected.items():
        tolerance = 1e-6 if "grad_norm" in name else 1e-9
        assert found[name] == pytest.approx(value, rel=0, abs=tolerance), f"{name} in {expected}"


def assert_same_weights(run, expected, tolerance):
    files = model_files(expected)
    assert files
    assert [file.name for file in model_files(run)] == [file.name for file in files]
    for file in files:
        assert_near(load_file(last_checkpoint(run) / file.name), load_file(file), tolerance)


def assert_same_as_released(run, unbroken):
    for found, expected in zip(read_metrics(run), read_metrics(unbroken), strict=True):
        assert_has_metrics(found, expected)
    assert_same_weights(run, unbroken, 1e-9)


@pytest.mark.parametrize(("release", "name"), IN_FLOAT64)
def test_a_new_run_has_the_losses_and_weights_of_the_release(release, name):
    _, unbroken = unpack(release, name)
    train(name, "run", declares_gather=name == GATHERING)
    assert_same_as_released("run", unbroken)


@pytest.mark.parametrize(("release", "name"), IN_FLOAT64)
def test_a_stored_run_resumes_to_the_losses_and_weights_of_the_release(release, name):
    stopped, unbroken = unpack(release, name)
    resume(name, stopped, accept_changes=name == "bitwise" and is_stored_with_other_arithmetic(name, stopped))
    assert_same_as_released(stopped, unbroken)


def test_a_stored_run_that_gathers_also_resumes_once_its_task_declares_that():
    stopped, unbroken = unpack("1.1", GATHERING)
    resume(GATHERING, stopped, declares_gather=True)
    assert_same_as_released(stopped, unbroken)


@pytest.mark.parametrize(("release", "name"), IN_16_BITS)
def test_a_stored_run_in_16_bits_resumes_close_to_an_unbroken_one(release, name):
    stopped, _ = unpack(release, name)
    resume(name, stopped)
    train(name, "run")
    losses, expected = ([line["train/loss"] for line in read_metrics(run)] for run in (stopped, "run"))
    assert losses == pytest.approx(expected, rel=0, abs=0.01)
    assert_same_weights(stopped, "run", 0.01)
    # The scaler counts the steps since its last change, which the losses do not show.
    scaler, expected = (last_checkpoint(run) / "loop.scaler.safetensors" for run in (stopped, "run"))
    assert scaler.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_run_loads_and_scores_as_in_the_release(release, name):
    stopped, _ = unpack(release, name)
    found, expected = PROGRAMS[name].evaluate(stopped), json.loads(Path(name, "evaluated.json").read_text())
    if (release, name) in IN_FLOAT64:
        assert_has_metrics(found, expected)
    else:
        assert found["val/loss"] == pytest.approx(expected["val/loss"], rel=0, abs=0.01)
