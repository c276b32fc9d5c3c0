"""Reaching a step of a run again. The run is forked into a scratch folder, and trained there as it was."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError, flag
from trainer.core.files import to_json
from trainer.core.ownership import temporary_folder
from trainer.fit.loop import do_what_is_due, take_step
from trainer.fit.session import Session, open_session
from trainer.fit.stage import Step
from trainer.fit.visits import Visits
from trainer.fit.witness import TOLERANCES
from trainer.launch.lifetime import launched_ranks
from trainer.reporting.step_record import NO_UPDATE, TAKEN, incidents_in
from trainer.run.remote.downloads import newest_info_at
from trainer.run.resuming import Changes, changed_values
from trainer.settings.base import settings_with
from trainer.settings.config import download_folder
from trainer.tools.explain.microscope import Findings, examine_step
from trainer.tools.explain.page import with_page
from trainer.tools.stored import StoredRun
from trainer.tools.subjects import NO_OUTPUTS, Subject

_REPLAY: dict[str, Any] = NO_OUTPUTS | {"keep": 1, "max_skips": 10**9, "save_every": None}
_REPLAY |= {"shard": False, "shard_group": None}


def explain(
    subject: Subject, place: str | None, step: int | None, page: Path | None, say: Callable[[str], None]
) -> dict[str, Any]:
    """`place` is the run's, and by default the task's output."""
    if not (place := place or subject.settings.get("output")):
        raise UsageError(
            "The task has no --output, so it is not known which run to explain. Give it that run's, or for a script "
            "add `--run RUN`."
        )
    run = StoredRun(place, download_folder(subject.settings))
    return with_page(*_examine(subject, run, _choose_step(run, step), say), run.place, page)


def visits_of(subject: Subject) -> Visits:
    """For a task that has not been fitted in this process, whether or not its run has begun."""
    place = subject.settings.get("output")
    if place and newest_info_at(place, "--output"):
        run = StoredRun(place, download_folder(subject.settings))
        with reopened(subject, run, max(run.checkpoints)) as session:
            return Visits(session.plan, session.task, run.folder)
    with temporary_folder() as folder, subject.task(NO_OUTPUTS | {"output": str(folder)}) as task:
        task.log.console.quiet = True
        with open_session(task) as session:
            return Visits(session.plan, task, folder)


def _examine(
    subject: Subject, run: StoredRun, step: int, say: Callable[[str], None]
) -> tuple[dict[str, Any], Findings]:
    earlier = [number for number in run.checkpoints if number < step]
    later = [number for number in run.checkpoints if number >= step]
    notes = []
    with reopened(subject, run, earlier[-1] if earlier else None) as session:
        is_exact = bool(earlier) or session.initial_weights == run.last_fact("initial_weights")
        if not is_exact:
            nearest = f"those of step {later[0]}" if later else "the model's as it was built"
            cause = "The model is not built with the run's initial weights, or those were not recorded,"
            notes.append(f"{cause} and no checkpoint comes before step {step}. The weights are {nearest}.")
        if is_exact or not later:
            say(f"Training from step {session.progress.step} to step {step}, in a scratch folder.")
            return _result(session, run, step, _train_up_to(session, step), notes)
    with reopened(subject, run, later[0]) as session:
        return _result(session, run, step, _look_back_at(session, step), notes)


@contextmanager
def reopened(subject: Subject, run: StoredRun, checkpoint: int | None) -> Iterator[Session]:
    """The run at that checkpoint, or at its start, with its batches cut as they were."""
    stored, count, ranks = run.settings, run.last_fact("micro_batches"), launched_ranks()
    changes = _REPLAY | {name: stored[name] for name in ("batch_size", "precision", "validation_batch_size")}
    changes |= {"micro_batch_size": stored["micro_batch_size"], "grad_accum_steps": None}
    if not checkpoint and count and count % ranks == 0:
        changes |= {"micro_batch_size": None, "grad_accum_steps": count // ranks}
    changes["fork"] = run.checkpoints[checkpoint] if checkpoint else None
    with temporary_folder() as folder, subject.task(changes | {"output": str(folder)}) as task:
        task.log.console.quiet = True
        with open_session(task) as session:
            yield session


def _choose_step(run: StoredRun, step: int | None) -> int:
    if step is None:
        found = run.summary.get("incidents") or incidents_in(run.rows)
        if not found:
            raise UsageError(f"{run.place} has had no incident. Name a step to explain.{_sharpest_peak(run.rows)}")
        return found[0]["step"]
    last = max(run.summary["step"], int(run.rows["step"].max(initial=0)))
    last += run.summary["status"] != "finished"  # The next may be the one that has raised an error.
    if not 1 <= step <= last:
        raise UsageError(f"{run.place} has the steps 1 to {last}, and no step {step}.")
    if (run.rows[run.rows["step"] == step]["flags"] & NO_UPDATE).any():
        raise UsageError(f"Step {step} made no update, so there is nothing to explain.")
    return step


def _sharpest_peak(rows: np.ndarray) -> str:
    rows = rows[(rows["flags"] & TAKEN > 0) & (rows["update"] == 0)]
    losses = rows["loss"]
    before = np.concatenate([2 * abs(losses[1:2]), losses[:-2]])  # The first step's is expected to be high.
    heights = losses[:-1] - np.maximum(before, losses[1:])
    if not heights.max(initial=0):
        return ""
    return f" The loss stands furthest above its neighbours' in step {rows['step'][heights.argmax()]}."


def _train_up_to(session: Session, number: int) -> Findings:
    session.check()
    with session.running():
        session.conclude_resumed_step()
        for stage in session.stages():
            _gather_alone_if_need_be(session)
            with session.steps_of(stage) as steps:
                for step in steps:
                    if step.number + 1 == number:
                        return examine_step(session, step)
                    take_step(stage, step)
                    do_what_is_due(session)
    raise UsageError(f"With these settings and this data, the run ends at step {session.progress.step}.")


def _look_back_at(session: Session, number: int) -> Findings:
    progress = session.progress
    if number <= progress.phase_start:
        raise UsageError(
            f"Step {number} lies in an earlier phase than any checkpoint, and the model is not built with the run's "
            "initial weights. Seed torch before you build it, as the run did."
        )
    progress.step = number - 1
    stage = session.stage
    stage.streams = streams = session.plan.streams_of(session.task.phase)
    _gather_alone_if_need_be(session)
    with streams.batches(progress.steps_left) as loaded:
        step = Step(progress.step, session.task.config.seed, streams.held, *next(loaded), streams.samples_in_step)
        return examine_step(session, step)


def _gather_alone_if_need_be(session: Session) -> None:
    """With fewer ranks than the run had, a loss that gathers sees each micro-batch alone, and is not the run's."""
    if session.plan.layout.ranks == 1:
        session.stage.updater.check_gather = lambda may_be_empty: None  # type: ignore[method-assign]


def _changes_since(session: Session, run: StoredRun) -> str:
    """Before the first checkpoint, there are only the settings to compare."""
    start = session.plan.start
    if start.checkpoint:
        return str(start.changes)
    ours = {*_REPLAY, "fork", "micro_batch_size", "grad_accum_steps"}
    ours |= settings_with(type(session.task.config), "may_change_on_resume").keys()
    now = json.loads(to_json({name: value for name, value in start.settings_as_used.items() if name not in ours}))
    return str(Changes({flag(name): pair for name, pair in changed_values(run.settings, now).items()}))


def _result(
    session: Session, run: StoredRun, step: int, findings: Findings, notes: list[str]
) -> tuple[dict[str, Any], Findings]:
    task, rows = session.task, run.rows[run.rows["step"] == step]
    precision = "tf32" if task.config.precision == "fp32" and task.device.type != "cpu" else str(task.config.precision)

    def is_same(row: np.void, loss: float, was_taken: bool) -> bool:
        if not (math.isfinite(loss) or math.isfinite(row["loss"])):
            return True
        tolerance = TOLERANCES[precision]
        is_close = math.isclose(loss, row["loss"], rel_tol=tolerance, abs_tol=tolerance / 100)
        return is_close and was_taken == bool(row["flags"] & TAKEN)

    is_reproduced = bool(len(rows) and findings.losses) and not notes
    is_reproduced &= all(map(is_same, rows, findings.losses, findings.were_taken))
    if not len(rows):
        notes.append(f"The run has no record of step {step} to compare with.")
    elif not (is_reproduced or notes):
        ranks = sum(machine["ranks"] for machine in run.last_fact("hardware") or ())
        changes = f" Since the run, {changes}." if (changes := _changes_since(session, run)) else ""
        other_ranks = f" The run had {ranks} rank(s)." if ranks != session.plan.layout.ranks else ""
        notes.append(f"The program, the data or the rounding is not the run's.{changes}{other_ranks}")
    result = {
        "step": step,
        "reproduced": is_reproduced,
        "losses": findings.losses,
        "recorded_losses": rows["loss"].tolist(),
        "weights_from": session.plan.start.step,
        "notes": notes + findings.notes,
        "samples": findings.samples,
        "not_finite": findings.not_finite,
        "layers": findings.layers,
    }
    return json.loads(to_json(gather_objects(task.accelerator, result)[0])), findings
