"""The runs that `trainer check` makes, and what it concludes from their differences."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from trainer.core.errors import TrainerError, UsageError
from trainer.core.ownership import discard, temporary_folder
from trainer.launch.lifetime import launched_ranks
from trainer.tools.check.digests import GENERATOR, LENGTH, digest
from trainer.tools.check.probe import UNSTEADY, Snapshots, Trace, evaluate_in_other_batches, evaluate_saved, trace_run
from trainer.tools.check.ranks import RanksFailedError, run_ranks, without_main_module
from trainer.tools.subjects import NO_OUTPUTS, Subject

TOLERANCE = 1e-9

SHORT_RUN = {"batch_size": 16, "steps": 6, "warmup_epochs": 0, "warmup_steps": None}
"""These settings override the recipe, and flags override them."""

_FORCED_SETTINGS = {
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
    "fork": None,
    "shard_group": None,
    **NO_OUTPUTS,
}
_LAYOUT = "any layout, the same run"
_RESUME = "resume is exact"
_EVALUATION = "evaluation is exact"
_NO_SILENCE = "no silent fallback"
_BITS = "the same bits on any number of ranks"
_RNG_ADVICE = "Draw from the global generators of torch, numpy or random, or from self.rng: those are seeded for you."
_WORKER_ADVICE = (
    "Open files on first use, not in __init__, and do not change the dataset during the run, as workers have their own "
    "copies. If you will never use workers, give --workers 0."
)


@dataclass
class CheckResult:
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

    def as_failure(self, check: str, promise: str, between: str, cause: str) -> CheckResult:
        size = f" by {self.distance:.2g}" if 0 < self.distance < math.inf else ""
        detail = f"after step {self.step}, {self.name} differs{size} between {between}."
        return CheckResult(check, promise, "failed", detail, self.name, self.step, cause)


def check_task(subject: Subject, changes: dict[str, Any]) -> dict[str, Any]:
    if launched_ranks() > 1:
        raise UsageError("The check starts its own ranks. Run it without a launcher.")
    settings = subject.settings | changes
    tries_workers = settings["workers"] != 0
    precision = settings["precision"]
    settings = settings | _FORCED_SETTINGS | {"micro_batch_size": math.ceil(settings["batch_size"] / 2)}
    settings["steps"] = settings["steps"] or SHORT_RUN["steps"]
    subject = subject.for_other_processes()
    with temporary_folder() as folder, without_main_module():
        results = list(_Checker(subject, settings, Path(folder)).results(tries_workers, precision))
    return {"passed": all(each.status != "failed" for each in results), "checks": list(map(asdict, results))}


class _Checker:
    def __init__(self, subject: Subject, settings: dict[str, Any], folder: Path) -> None:
        self._subject = subject
        self._settings = settings
        self._folder = folder
        self._timeout: float | None = None
        self._traces: dict[str, list[Trace]] = {}
        began = time.monotonic()
        try:
            self._ranks = 1
            self._first = self._run("first", self._ranks)[0]
            self._timeout = 60 + 10 * (time.monotonic() - began)
            if self._first.gathers:  # The task needs a rank for each micro-batch, so all its runs use two ranks.
                self._timeout *= 10
                self._ranks = 2
                self._first = self._run("first", self._ranks)[0]
        except RanksFailedError as error:
            hint = "\nThe check runs in float64: write .to(self.dtype) for .float()." if "Double" in str(error) else ""
            raise RanksFailedError(f"The task does not run.\n{error}{hint}") from None

    def results(self, tries_workers: bool, own_precision: str | None) -> Iterator[CheckResult]:
        yield (repeats := self._attempt("the same run twice", _RESUME, self._check_repeatable))
        yield (agree := self._attempt("ranks agree", _LAYOUT, self._check_ranks_agree))
        unrepeatable = "two runs with the same seed differ already" if repeats.status == "failed" else ""
        gathers = "self.gather pools over the ranks, which is outside this promise" if self._ranks == 2 else ""
        no_pair = "" if "pair" in self._traces else "two ranks did not run"
        no_workers = "" if tries_workers else "--workers is 0"
        cannot_score = unrepeatable or ("" if self._evaluates else "the task has no evaluation set")
        for check, promise, body, why_skip in (
            ("one rank and two", _LAYOUT, partial(self._check_layouts, agree), gathers or unrepeatable or no_pair),
            ("with and without workers", _LAYOUT, self._check_workers, unrepeatable or no_workers),
            ("a batch whole and cut", _LAYOUT, self._check_batch_halves, gathers or unrepeatable),
            ("stopped and resumed", _RESUME, self._check_resume, unrepeatable),
            ("the saved file's figures", _EVALUATION, self._check_saved_metrics, cannot_score),
            ("evaluation in other batches", _EVALUATION, self._check_eval_batch_size, gathers or cannot_score),
            ("nothing is ignored", _NO_SILENCE, self._check_no_warnings, ""),
        ):
            yield CheckResult(check, promise, "skipped", why_skip) if why_skip else self._attempt(check, promise, body)
        if self._settings["shard"] is True:  # The runs on two ranks were sharded, and those on one were not.
            check, why_skip = "stopped and resumed in shards", unrepeatable or no_pair
            skipped = CheckResult(check, _RESUME, "skipped", why_skip)
            yield skipped if why_skip else self._attempt(check, _RESUME, self._check_sharded_resume)
        if self._settings["bitwise"]:
            why_skip = unrepeatable or no_pair
            body = partial(self._check_bits, own_precision)
            yield CheckResult(_BITS, _LAYOUT, "skipped", why_skip) if why_skip else self._attempt(_BITS, _LAYOUT, body)

    def _attempt(self, check: str, promise: str, body: Callable[[str, str], CheckResult]) -> CheckResult:
        """Run one check. The first run succeeded, so an error here means that the task breaks the promise."""
        try:
            return body(check, promise)
        except TrainerError as error:
            if check in ("ranks agree", "one rank and two", _BITS):
                cause = "the ranks do not all make the same calls, in the same order."
            elif check == "with and without workers":
                cause = f"the dataset cannot be read by workers. {_WORKER_ADVICE}"
            elif check == "evaluation in other batches":
                cause = "eval_step needs batches of one size, and an evaluation's may be smaller."
            else:
                cause = (
                    "something is set in a plain attribute, which only a run from the start has. Keep it in self.state."
                )
            end = "\n".join(str(error).strip().splitlines()[-6:])
            return CheckResult(check, promise, "failed", f"it fails:\n{end}", cause=cause)

    def _check_repeatable(self, check: str, promise: str) -> CheckResult:
        if difference := _first_difference(self._first, self._run("again", self._ranks)[0], exact=True):
            cause = self._private_generator() or f"randomness from a private generator, or the clock. {_RNG_ADVICE}"
            return difference.as_failure(check, promise, "two runs with the same seed", cause)
        return CheckResult(check, promise)

    def _check_ranks_agree(self, check: str, promise: str) -> CheckResult:
        pair = self._run("pair", ranks=2)
        if difference := _earliest(pair[0].saved, pair[1].saved, exact=True):
            cause = (
                "the ranks drift apart, as each changes this from its own micro-batches. Take the value from "
                "self.measure, or from what self.update returns: those are the same on every rank."
            )
            return difference.as_failure(check, promise, "rank 0 and rank 1", cause)
        return CheckResult(check, promise)

    def _check_layouts(self, agree: CheckResult, check: str, promise: str) -> CheckResult:
        pair = self._traces["pair"]
        if not (difference := _first_difference(self._first, pair[0], exact=False)):
            return CheckResult(check, promise, detail=f"within {TOLERANCE:g} for {max(self._first.saved)} steps")
        names = _differing(self._first.unsaved, pair[0].unsaved, difference.step, exact=False)
        cause = self._private_generator() or (not names and self._hidden_randomness()) or agree.cause
        if not cause and names:
            cause = f"state in a plain attribute, {names[0]}, which each rank changes by the micro-batches it holds."
        fallback = (
            "something depends on which micro-batches a rank holds. Read them through self.update and self.measure."
        )
        return difference.as_failure(check, promise, "one rank and two", cause or fallback)

    def _check_bits(self, precision: str | None, check: str, promise: str) -> CheckResult:
        """In the task's own precision, and with enough micro-batches for the order of their sum to matter."""
        batch_size = self._settings["batch_size"]
        size = max(2, batch_size // 4)
        most_ranks = min(3, math.ceil(batch_size / size))
        if most_ranks < 2:
            return CheckResult(check, promise, "skipped", "the batch is too small; raise --batch-size")
        alone, *shared = (
            self._run(f"bits on {ranks}", ranks, precision=precision, micro_batch_size=size)[0]
            for ranks in range(1, most_ranks + 1)
        )
        for ranks, trace in enumerate(shared, 2):
            if difference := _first_difference(alone, trace, exact=True):
                cause = (
                    "the task adds up values in an order that depends on the ranks, as reduce and all_reduce do, or "
                    "keeps state from its own micro-batches. Take sums and means from self.update and self.measure."
                )
                return difference.as_failure(check, promise, f"1 rank and {ranks}", cause)
        return CheckResult(check, promise, detail=f"on 1 to {most_ranks} ranks, in {precision or 'fp32'}")

    def _check_workers(self, check: str, promise: str) -> CheckResult:
        if difference := _first_difference(self._first, self._run("workers", self._ranks, workers=2)[0], exact=True):
            cause = f"a batch depends on the process that loads it. {_WORKER_ADVICE}"
            return difference.as_failure(check, promise, "0 workers and 2", cause)
        return CheckResult(check, promise)

    def _check_batch_halves(self, check: str, promise: str) -> CheckResult:
        cuts = self._cut_results
        for step, names, result in cuts:
            # The tolerance is that of float32, because a loss may call `.float()`.
            if not isinstance(result, str) and not math.isclose(*result, rel_tol=1e-5, abs_tol=1e-7):
                whole, halves = result
                detail = f"in step {step}, the loss for {names} is {whole:.6g} whole and {halves:.6g} in two halves."
                cause = (
                    "the loss depends on how the batch is cut. Return a mean over samples; for a mean over tokens, "
                    "pixels or class weights, give their count as Loss(weight=); to compare samples, use self.gather."
                )
                return CheckResult(check, promise, "failed", detail, f"the loss for {names}", step, cause)
        reasons = {f"not for {names}, as {result}" for _, names, result in cuts if isinstance(result, str)}
        tried = any(not isinstance(result, str) for _, _, result in cuts)
        return CheckResult(check, promise, "passed" if tried else "skipped", "; ".join(sorted(reasons)))

    def _check_resume(self, check: str, promise: str) -> CheckResult:
        checkpoints = self._checkpoints()[:-1]
        if not checkpoints:
            return CheckResult(check, promise, "skipped", "the run is too short; raise --steps")
        steps = [int(checkpoint.name.removeprefix("step-")) for checkpoint in checkpoints]
        for checkpoint, step in zip(checkpoints, steps, strict=True):
            later = {each.name for each in self._checkpoints() if each > checkpoint}
            shutil.copytree(self._folder / "first", self._folder / "resumed", ignore=shutil.ignore_patterns(*later))
            resumed = self._run("resumed", self._ranks)[0]
            discard(self._folder / "resumed")
            # An attribute that still differs one step after resuming is lost state, even if the results agree so far.
            # Lists and dicts are often caches, so they are blamed only if the results differ too.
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
                randomness = self._private_generator() or (not names and self._hidden_randomness())
                return found.as_failure(check, promise, between, randomness or cause)
        return CheckResult(check, promise, detail=f"bit for bit, from step {', '.join(map(str, steps))}")

    def _check_sharded_resume(self, check: str, promise: str) -> CheckResult:
        first, *later = (each.name for each in self._checkpoints())
        if not later:
            return CheckResult(check, promise, "skipped", "the run is too short; raise --steps")
        shutil.copytree(self._folder / "pair", self._folder / "in shards", ignore=shutil.ignore_patterns(*later))
        if difference := _first_difference(self._traces["pair"][0], self._run("in shards", 2)[0], exact=True):
            cause = "state that each rank keeps apart, such as a part of a sharded weight. Keep the sharded tensor."
            return difference.as_failure(check, promise, f"the unbroken run and one resumed from {first}", cause)
        return CheckResult(check, promise, detail="bit for bit, on two ranks")

    def _check_saved_metrics(self, check: str, promise: str) -> CheckResult:
        step = max(self._first.logged)
        logged = self._first.logged[step]
        for weights, suffix in [("model", "/"), ("ema", "_ema/")][: 1 + self._settings["model_ema"]]:
            work = partial(evaluate_saved, self._subject, self._settings, self._checkpoints()[-1], weights)
            metrics = run_ranks(1, work, self._timeout)[0]
            found = {
                name.replace("/", suffix, 1): digest(x if math.isfinite(x) else None) for name, x in metrics.items()
            }
            if difference := _earliest({step: found}, {step: logged}, exact=False):
                cause = "evaluation reads state that is in a plain attribute. Keep it in self.state, or in a buffer."
                randomness = self._private_generator() or self._hidden_randomness()
                return difference.as_failure(check, promise, "the log and the loaded checkpoint", randomness or cause)
        return CheckResult(check, promise)

    def _check_eval_batch_size(self, check: str, promise: str) -> CheckResult:
        work = partial(evaluate_in_other_batches, self._subject, self._settings, self._checkpoints()[-1])
        baseline, in_threes, reseeded = run_ranks(1, work, self._timeout)[0]

        def differing(one: dict[str, float], other: dict[str, float]) -> list[str]:
            return [name for name in one if not np.isclose(one[name], other[name], 1e-5, 1e-7, equal_nan=True)]

        random_metrics = differing(in_threes, reseeded)
        for name in (name for name in differing(baseline, in_threes) if name not in random_metrics):
            detail = f"{name} is {baseline[name]:.6g}, and {in_threes[name]:.6g} in batches of 3."
            cause = (
                "it is a mean of the batches' means, or compares the samples of a batch. Have eval_step return sums "
                "and their count as weight, or Rows(...) that compute_metrics reduces."
            )
            return CheckResult(check, promise, "failed", detail, name, cause=cause)
        detail = f"not for {', '.join(random_metrics)}, as it is random" if random_metrics else ""
        return CheckResult(check, promise, detail=detail)

    def _check_no_warnings(self, check: str, promise: str) -> CheckResult:
        if problems := self._first.problems:
            detail = "\n        ".join(["training stops, or warns, because:", *problems])
            return CheckResult(check, promise, "failed", detail, cause="what each of those warnings names.")
        return CheckResult(check, promise)

    @property
    def _evaluates(self) -> bool:
        logged = self._first.logged[max(self._first.logged)]
        return any(name.endswith("/samples") and not name.startswith("train/") for name in logged)

    def _run(self, name: str, ranks: int, cuts: bool = False, **changes: Any) -> list[Trace]:
        settings = self._settings | {"output": str(self._folder / name), **changes}
        self._traces[name] = run_ranks(ranks, partial(trace_run, self._subject, settings, cuts), self._timeout)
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
            return f"randomness from a private generator, or other hidden state: {UNSTEADY}. {_RNG_ADVICE}"
        return None

    def _private_generator(self) -> str | None:
        first, *_, last = self._first.unsaved.values()
        for name, state in last.items():
            if state.kind == GENERATOR and (name not in first or first[name].exact != state.exact):
                return f"randomness from a private generator, {name}. {_RNG_ADVICE}"
        return None


def _first_difference(one: Trace, other: Trace, exact: bool) -> _Difference | None:
    """The first difference in the saved state, or else in the logged metrics."""
    return _earliest(one.saved, other.saved, exact) or _earliest(one.logged, other.logged, exact)


def _earliest(one: Snapshots, other: Snapshots, exact: bool) -> _Difference | None:
    for step in sorted(one.keys() & other.keys()):
        for name in _differing(one, other, step, exact):
            distance = one[step][name].distance(other[step][name]) if name in other[step] else math.inf
            return _Difference(step, name, distance)
    return None


def _differing(one: Snapshots, other: Snapshots, step: int, exact: bool, in_both: bool = False) -> list[str]:
    """The names in `one` whose values differ from those in `other` at that step."""
    mine, theirs = one.get(step, {}), other.get(step, {})

    def differs(name: str) -> bool:
        if name not in theirs:
            return not in_both
        return mine[name].exact != theirs[name].exact if exact else mine[name].distance(theirs[name]) > TOLERANCE

    return list(filter(differs, mine))
