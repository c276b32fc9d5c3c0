"""The runs that `trainer check` makes, and what it concludes from their differences."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from trainer.cli.check.digests import GENERATOR, LENGTH, digest
from trainer.cli.check.probe import UNSTEADY, Snapshots, Trace, evaluate_in_other_batches, evaluate_saved, trace_run
from trainer.cli.check.ranks import RanksFailedError, run_ranks
from trainer.core.errors import TrainerError, UsageError

TOLERANCE = 1e-9

SHORT_RUN = {"batch_size": 16, "steps": 6, "warmup_epochs": 0, "warmup_steps": None}
"""Put over the recipe, and under the flags."""

_FORCED = {
    "device": "cpu",
    "least_used_gpu": False,
    "precision": "fp64",
    "compile": False,
    "workers": 0,
    "sync_bn": False,
    "sync_bn_group": None,
    "grad_accum_steps": None,
    "validation_batch_size": None,
    "log_every": 1,
    "save_every": 3,
    "eval_every": 3,
    "keep": 0,
    "save_interval": 0,
    "time_limit": None,
    "fork": None,
    "report": False,
    "tracker": [],
}
_LAYOUT, _RESUME, _EVALUATION = "any layout, the same run", "resume is exact", "evaluation is exact"
_NO_SILENCE = "no silent fallback"
_USE_GLOBAL = "Draw from the global generators of torch, numpy or random, or from self.rng: those are seeded for you."
_FOR_WORKERS = (
    "Open files on first use, not in __init__, and do not change the dataset during the run, as workers have their own "
    "copies. If you will never use workers, give --workers 0."
)


@dataclass
class Verdict:
    check: str
    promise: str
    status: Literal["passed", "failed", "skipped"] = "passed"
    detail: str = ""
    tensor: str | None = None
    step: int | None = None
    cause: str | None = None

    def __str__(self) -> str:
        if self.status != "failed":
            return f"{self.status:8}{self.check}" + (f": {self.detail}" if self.detail else "")
        lines = f"FAILED  {self.check}", f'Breaks "{self.promise}": {self.detail}', f"Likely cause: {self.cause}"
        return "\n        ".join(lines)


class _Difference(NamedTuple):
    step: int
    name: str
    distance: float

    def verdict(self, check: str, promise: str, between: str, cause: str) -> Verdict:
        size = f" by {self.distance:.2g}" if 0 < self.distance < math.inf else ""
        detail = f"after step {self.step}, {self.name} differs{size} between {between}."
        return Verdict(check, promise, "failed", detail, self.name, self.step, cause)


def check_task(reference: str, settings: dict[str, Any]) -> list[Verdict]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("trainer check starts its own ranks. Run it without a launcher.")
    tries_workers = settings["workers"] != 0
    settings = settings | _FORCED | {"micro_batch_size": math.ceil(settings["batch_size"] / 2)}
    settings["steps"] = settings["steps"] or SHORT_RUN["steps"]
    with tempfile.TemporaryDirectory() as folder:
        return list(_Checker(reference, settings, Path(folder)).verdicts(tries_workers))


class _Checker:
    def __init__(self, reference: str, settings: dict[str, Any], folder: Path) -> None:
        self._reference, self._settings, self._folder = reference, settings, folder
        self._timeout: float | None = None
        self._traces: dict[str, list[Trace]] = {}
        began = time.monotonic()
        try:
            self._ranks, self._first = 1, self._run("first", ranks=1)[0]
            self._timeout = 60 + 10 * (time.monotonic() - began)
            if self._first.gathers:  # It needs a rank for each micro-batch, so all its runs are on two.
                self._timeout *= 10
                self._ranks, self._first = 2, self._run("first", ranks=2)[0]
        except RanksFailedError as error:
            hint = "\nThe check runs in float64: write .to(self.dtype) for .float()." if "Double" in str(error) else ""
            raise RanksFailedError(f"The task does not run.\n{error}{hint}") from None

    def verdicts(self, tries_workers: bool) -> Iterator[Verdict]:
        yield (repeats := self._guarded("the same run twice", _RESUME, self._repeat))
        yield (agree := self._guarded("ranks agree", _LAYOUT, self._ranks_agree))
        unrepeatable = "the run does not even repeat" if repeats.status == "failed" else ""
        gathers = "self.gather pools over the ranks, which is outside this promise" if self._ranks == 2 else ""
        no_pair = "" if "pair" in self._traces else "two ranks did not run"
        no_workers = "" if tries_workers else "--workers is 0"
        for check, promise, body, obstacle in (
            ("one rank and two", _LAYOUT, partial(self._layouts, agree), gathers or unrepeatable or no_pair),
            ("with and without workers", _LAYOUT, self._workers, unrepeatable or no_workers),
            ("a batch whole and cut", _LAYOUT, self._cuts, gathers or unrepeatable),
            ("stopped and resumed", _RESUME, self._resumes, unrepeatable),
            ("the saved file's figures", _EVALUATION, self._saved_figures, unrepeatable),
            ("evaluation in other batches", _EVALUATION, self._other_batches, gathers or unrepeatable),
            ("nothing is ignored", _NO_SILENCE, self._no_warnings, ""),
        ):
            yield Verdict(check, promise, "skipped", obstacle) if obstacle else self._guarded(check, promise, body)

    def _guarded(self, check: str, promise: str, body: Callable[[str, str], Verdict]) -> Verdict:
        """The first run went well, so an error in this one is the task breaking the promise."""
        try:
            return body(check, promise)
        except TrainerError as error:
            if check in ("ranks agree", "one rank and two"):
                cause = "the ranks do not all make the same calls, in the same order."
            elif check == "with and without workers":
                cause = f"the dataset cannot be read by workers. {_FOR_WORKERS}"
            elif check == "evaluation in other batches":
                cause = "eval_step needs batches of one size, and an evaluation's may be smaller."
            else:
                cause = (
                    "something is set in a plain attribute, which only a run from the start has. Keep it in self.state."
                )
            end = "\n".join(str(error).strip().splitlines()[-6:])
            return Verdict(check, promise, "failed", f"it fails:\n{end}", cause=cause)

    def _repeat(self, check: str, promise: str) -> Verdict:
        if difference := _first_difference(self._first, self._run("again", self._ranks)[0], exact=True):
            cause = self._private_generator() or f"randomness from a private generator, or the clock. {_USE_GLOBAL}"
            return difference.verdict(check, promise, "two runs with the same seed", cause)
        return Verdict(check, promise)

    def _ranks_agree(self, check: str, promise: str) -> Verdict:
        pair = self._run("pair", ranks=2)
        if difference := _earliest(pair[0].saved, pair[1].saved, exact=True):
            cause = (
                "the ranks drift apart, as each changes this from its own micro-batches. Take the value from "
                "self.measure, or from what self.update returns: those are the same on every rank."
            )
            return difference.verdict(check, promise, "rank 0 and rank 1", cause)
        return Verdict(check, promise)

    def _layouts(self, agree: Verdict, check: str, promise: str) -> Verdict:
        pair = self._traces["pair"]
        if not (difference := _first_difference(self._first, pair[0], exact=False)):
            return Verdict(check, promise, detail=f"within {TOLERANCE:g} for {max(self._first.saved)} steps")
        names = _differing(self._first.unsaved, pair[0].unsaved, difference.step, exact=False)
        cause = self._private_generator() or (not names and self._hidden_randomness()) or agree.cause
        if not cause and names:
            cause = f"state in a plain attribute, {names[0]}, which each rank changes by the micro-batches it holds."
        fallback = (
            "something depends on which micro-batches a rank holds. Read them through self.update and self.measure."
        )
        return difference.verdict(check, promise, "one rank and two", cause or fallback)

    def _workers(self, check: str, promise: str) -> Verdict:
        if difference := _first_difference(self._first, self._run("workers", self._ranks, workers=2)[0], exact=True):
            cause = f"a batch depends on the process that loads it. {_FOR_WORKERS}"
            return difference.verdict(check, promise, "0 workers and 2", cause)
        return Verdict(check, promise)

    def _cuts(self, check: str, promise: str) -> Verdict:
        cuts = self._cut_results
        for step, names, result in cuts:
            if not isinstance(result, str) and not math.isclose(
                *result, rel_tol=1e-5, abs_tol=1e-7
            ):  # A loss may call `.float()`.
                whole, halves = result
                detail = f"in step {step}, the loss for {names} is {whole:.6g} whole and {halves:.6g} in two halves."
                cause = (
                    "the loss depends on how the batch is cut. Return a mean over samples; for a mean over tokens, "
                    "pixels or class weights, give their count as Loss(weight=); to compare samples, use self.gather."
                )
                return Verdict(check, promise, "failed", detail, f"the loss for {names}", step, cause)
        reasons = {f"not for {names}, as {result}" for _, names, result in cuts if isinstance(result, str)}
        tried = any(not isinstance(result, str) for _, _, result in cuts)
        return Verdict(check, promise, "passed" if tried else "skipped", "; ".join(sorted(reasons)))

    def _resumes(self, check: str, promise: str) -> Verdict:
        checkpoints = self._checkpoints()[:-1]
        if not checkpoints:
            return Verdict(check, promise, "skipped", "the run is too short; raise --steps")
        steps = [int(checkpoint.name.removeprefix("step-")) for checkpoint in checkpoints]
        for checkpoint, step in zip(checkpoints, steps, strict=True):
            later = {each.name for each in self._checkpoints() if each > checkpoint}
            shutil.copytree(self._folder / "first", self._folder / "resumed", ignore=shutil.ignore_patterns(*later))
            resumed = self._run("resumed", self._ranks)[0]
            shutil.rmtree(self._folder / "resumed")
            # What differs even after a step of its own is state that was lost, whether or not it has told yet.
            # Lists and dicts are blamed only once it has, as they are often caches.
            lost = _differing(self._first.unsaved, resumed.unsaved, step + 1, exact=True, in_both=True)
            lost = [name for name in lost if name not in self._first.set_by_evaluation | self._unrepeatable()]
            difference = _first_difference(self._first, resumed, exact=True)
            if not difference:
                lost = [name for name in lost if "[" not in name and self._first.unsaved[step + 1][name].kind != LENGTH]
            if difference or lost:
                names = lost or _differing(self._first.unsaved, resumed.unsaved, step, exact=True)
                where = f"a plain attribute, {names[0]}," if names else "a plain attribute, a closure or a global,"
                cause = f"state in {where} which no checkpoint holds. Keep it in self.state, or in a model's buffer."
                between = f"the unbroken run and one resumed from step {step}"
                found = difference or _Difference(step + 1, lost[0], math.inf)
                random = self._private_generator() or (not names and self._hidden_randomness())
                return found.verdict(check, promise, between, random or cause)
        return Verdict(check, promise, detail=f"bit for bit, from step {', '.join(map(str, steps))}")

    def _saved_figures(self, check: str, promise: str) -> Verdict:
        step = max(self._first.logged)
        logged = self._first.logged[step]
        if not self._evaluates:
            return Verdict(check, promise, "skipped", "the task has no evaluation set")
        for weights, suffix in [("model", "/"), ("ema", "_ema/")][: 1 + self._settings["model_ema"]]:
            work = partial(evaluate_saved, self._reference, self._settings, self._checkpoints()[-1], weights)
            figures = run_ranks(1, work, self._timeout)[0]
            found = {
                name.replace("/", suffix, 1): digest(x if math.isfinite(x) else None) for name, x in figures.items()
            }
            if difference := _earliest({step: found}, {step: logged}, exact=False):
                cause = "evaluation reads state that is in a plain attribute. Keep it in self.state, or in a buffer."
                random = self._private_generator() or self._hidden_randomness()
                return difference.verdict(check, promise, "the log and the loaded checkpoint", random or cause)
        return Verdict(check, promise)

    def _other_batches(self, check: str, promise: str) -> Verdict:
        if not self._evaluates:
            return Verdict(check, promise, "skipped", "the task has no evaluation set")
        work = partial(evaluate_in_other_batches, self._reference, self._settings, self._checkpoints()[-1])
        usual, in_threes, reseeded = run_ranks(1, work, self._timeout)[0]

        def differing(one: dict[str, float], other: dict[str, float]) -> list[str]:
            return [name for name in one if not np.isclose(one[name], other[name], 1e-5, 1e-7, equal_nan=True)]

        random = differing(in_threes, reseeded)
        for name in (name for name in differing(usual, in_threes) if name not in random):
            detail = f"{name} is {usual[name]:.6g}, and {in_threes[name]:.6g} in batches of 3."
            cause = (
                "it is a mean of the batches' means, or compares the samples of a batch. Have eval_step return sums "
                "and their count as weight, or Rows(...) that compute_metrics reduces."
            )
            return Verdict(check, promise, "failed", detail, name, cause=cause)
        return Verdict(check, promise, detail=f"not for {', '.join(random)}, as it is random" if random else "")

    def _no_warnings(self, check: str, promise: str) -> Verdict:
        if problems := self._first.problems:
            detail = "\n        ".join(["training warns that:", *problems])
            return Verdict(check, promise, "failed", detail, cause="what each of those warnings names.")
        return Verdict(check, promise)

    @property
    def _evaluates(self) -> bool:
        logged = self._first.logged[max(self._first.logged)]
        return any(name.endswith("/samples") and not name.startswith("train/") for name in logged)

    def _run(self, name: str, ranks: int, cuts: bool = False, workers: int = 0) -> list[Trace]:
        settings = self._settings | {"output": str(self._folder / name), "workers": workers}
        self._traces[name] = run_ranks(ranks, partial(trace_run, self._reference, settings, cuts), self._timeout)
        return self._traces[name]

    def _checkpoints(self) -> list[Path]:
        return sorted(self._folder.glob("first/checkpoints/step-*"))

    def _unrepeatable(self) -> set[str]:
        """Attributes, such as timings, that differ even between two unbroken runs."""
        again = self._traces["again"][0].unsaved
        return {name for step in again for name in _differing(self._first.unsaved, again, step, exact=True)}

    @cached_property
    def _cut_results(self) -> list[tuple[int, str, tuple[float, float] | str]]:
        return self._run("cut", ranks=1, cuts=True)[0].cuts

    def _hidden_randomness(self) -> str | None:
        if any(result == UNSTEADY for _, _, result in self._cut_results):
            return f"randomness from a private generator, or other hidden state: {UNSTEADY}. {_USE_GLOBAL}"
        return None

    def _private_generator(self) -> str | None:
        first, *_, last = self._first.unsaved.values()
        for name, state in last.items():
            if state.kind == GENERATOR and (name not in first or first[name].exact != state.exact):
                return f"randomness from a private generator, {name}. {_USE_GLOBAL}"
        return None


def _first_difference(one: Trace, other: Trace, exact: bool) -> _Difference | None:
    """In what is saved; else in what is logged."""
    return _earliest(one.saved, other.saved, exact) or _earliest(one.logged, other.logged, exact)


def _earliest(one: Snapshots, other: Snapshots, exact: bool) -> _Difference | None:
    for step in sorted(one.keys() & other.keys()):
        for name in _differing(one, other, step, exact):
            distance = one[step][name].distance(other[step][name]) if name in other[step] else math.inf
            return _Difference(step, name, distance)
    return None


def _differing(one: Snapshots, other: Snapshots, step: int, exact: bool, in_both: bool = False) -> list[str]:
    """The names in `one` whose values are not `other`'s at that step."""
    mine, theirs = one.get(step, {}), other.get(step, {})

    def differs(name: str) -> bool:
        if name not in theirs:
            return not in_both
        return mine[name].exact != theirs[name].exact if exact else mine[name].distance(theirs[name]) > TOLERANCE

    return list(filter(differs, mine))
