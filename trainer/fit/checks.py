"""What a session says and tries before it trains, after the first step, and at each save."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError, flag
from trainer.core.progress import Criterion
from trainer.core.spelling import for_caller
from trainer.data.loader import Loader
from trainer.fit import scoring
from trainer.fit.runtime import Runtime
from trainer.models.compiling import uses_cuda_graphs
from trainer.models.preparing import LayerFlags, check_finite
from trainer.reporting.display import announce_phase, announce_run
from trainer.settings.base import FOR_EMA, FOR_LOSS, FOR_OPTIMIZER, Contradiction, settings_with, step_range
from trainer.step.label_means import LabelMeans
from trainer.step.optimizers import settings_in_use, settings_of

if TYPE_CHECKING:
    from trainer.fit.session import Session


def check_before_training(session: "Session") -> Criterion | None:
    """Returns the metric that picks the best checkpoint, which is chosen among those of a trial evaluation."""
    runtime, task = session.runtime, session.task
    sets, objects = runtime.data.evaluation, runtime.models.evaluator.metric_objects
    with runtime.unread.paused():
        _announce_run(session)
        for warning in task.config.warnings_about_unused():
            _warn_or_refuse(session, warning)
        check_stage(session)
        for name, loader in sets.items():
            scoring.check_set_is_repeatable(runtime, name, loader)
            scoring.check_label_means(runtime, name, loader)
            scoring.check_sums(runtime, name, loader)
        if (test_set := session.test_set) and test_set.source.is_drawn:  # Its fingerprint has called the function.
            scoring.check_set_is_repeatable(runtime, "test", test_set)
        with runtime.trial_state():
            metrics = scoring.score_sets(runtime, sets, is_trial=True)
        criterion = Criterion.choose(metrics, runtime.models.ema is not None, task.config, objects.directions)
        for warning in *_warnings_about_run(session), *task.warnings_before_training():
            _warn_or_refuse(session, warning)
    if criterion:
        task.log.info(f"Best       by {criterion}")
    for name in session.stage.schedulers.watched_metrics(criterion, metrics):
        task.log.info(f"Plateau    of {name}, at each evaluation")
    if task.given_loss:
        task.given_loss.was_called = False  # It is the training step that must call it.
    # A loss that is written by hand is watched in a new run's first step. The compiler would only trace the watcher.
    is_by_hand = task.given_loss or runtime.is_users("compute_loss") or runtime.is_users("train_step")
    if is_by_hand and not (session.progress.step or task.config.compile):
        session.stage.updater.label_means = LabelMeans()
    return criterion


def check_stage(session: "Session") -> None:
    runtime, task, stage, progress = session.runtime, session.task, session.stage, session.progress
    parts = stage.optimizers, stage.schedulers.by_name, stage.streams.has_epochs
    with runtime.unread.paused():
        announce_phase(task.log, task.config, progress, task.phases(), *parts)
    for line, warning in stage.streams.describe():
        task.log.info(f"Stream     {line}")
        if warning:
            runtime.pitfalls.warn_once(warning)
    # A run that has begun has its interval. No schedule fits the few steps of a trial.
    is_whole = not (task.config.quick or task.config.overfit or runtime.is_under_examination)
    is_unset = is_whole and not progress.phase_step and runtime.given_settings["scheduler_interval"] is None
    for warning in stage.schedulers.check_length(progress.phase_length, progress.steps_per_epoch, is_unset):
        if not task.config.quick:
            runtime.pitfalls.warn_once(warning)
    runtime.pitfalls.check_optimizer_modes(runtime.models.evaluation_point.optimizers, task.models)
    if not progress.phase_ended:
        for name, job in stage.streams.first_jobs(progress.steps_left).items():
            scoring.check_repeatable(runtime, name, runtime.data.training[name], job, is_evaluated=False)


def check_first_step(session: "Session", flags: LayerFlags) -> None:
    """A stage's first step shows which models learn, and which of the given parts and settings are used."""
    runtime, task, progress, updater = session.runtime, session.task, session.progress, session.stage.updater
    runtime.pitfalls.check_modes(task.models)
    _check_that_it_could_resume(session, flags)
    if progress.step == 1 and task.given_loss and not task.given_loss.was_called:
        raise UsageError("loss_fn= would be ignored, as the task overrides compute_loss. Give only one of them.")
    if session.units and not any(gather_objects(task.accelerator, updater.has_seen_weight)):
        unit = session.units.name
        runtime.pitfalls.warn_once(
            f"no {unit} are counted, as the loss has no weight. Return Loss(loss, weight={unit})."
        )
    watched, updater.label_means = updater.label_means, None
    if watched and session.plan.layout.micro_batches > 1:
        scoring.refuse_label_means(runtime, watched)
    if progress.phase + 1 < len(task.phases()):  # A later phase may read them.
        return
    unread = runtime.unread.end()
    if progress.first_step < progress.phase_start or progress.phase == 0:  # This `fit` has seen every phase.
        in_use = settings_in_use(task.config, session.stage.optimizers.values()) | _smoothing_in_use(runtime, watched)
        for name in (name for name in unread if name not in in_use):
            message = f"{flag(name)} has no effect, as the task {unread[name]}."
            # Of any other setting, the script may have made use itself, as of a warm-up for its own scheduler.
            is_contradicted = unread[name] in (role["unread_if"] for role in (FOR_OPTIMIZER, FOR_LOSS, FOR_EMA))
            if is_contradicted and name in runtime.set_by_user and progress.step == 1:
                own = settings_of(session.stage.optimizers.values())
                values = (
                    f" It is {getattr(task.config, name)}, and the optimizer has {own[name]}." if name in own else ""
                )
                runtime.pitfalls.refuse(f"{message[:-1]}; or remove the setting.{values}")
            else:
                runtime.pitfalls.report(message, key=name)


def check_before_saving(session: "Session", flags: LayerFlags) -> None:
    runtime, task, step = session.runtime, session.task, session.progress.step
    check_finite(runtime.models.with_ema.values(), step)
    runtime.parallel.check_before_saving()
    runtime.pitfalls.check_ranks_agree(task.models, task.state, step)
    _check_that_it_could_resume(session, flags)
    for name, loader in runtime.data.training.items():
        runtime.pitfalls.check_sampler(name, loader.source.changed_attribute())


def settings_as_used(session: "Session") -> dict[str, Any]:
    """Those that the task's own optimizers and schedulers have replaced."""
    config, stage = vars(session.task.config), session.stage
    own = {} if session.runtime.has_built_optimizer else settings_of(stage.optimizers.values())
    if config["min_lr"] or config["warmup_lr"]:  # These are shares of --lr.
        own.pop("lr", None)
    used = {name: own[name] for name in stage.settings_left_unread if name in own}
    has_only_schedulers = len(stage.schedulers.by_name) == len(stage.optimizers) and len(session.task.phases()) == 1
    return used | ({"sched": None} if has_only_schedulers else {})


def _check_that_it_could_resume(session: "Session", flags: LayerFlags) -> None:
    session.runtime.pitfalls.refuse_late_objects_in_state(session.task.state)
    session.runtime.pitfalls.check_models(session.task.models, flags, session.stage.optimizers)


def _warn_or_refuse(session: "Session", warning: str) -> None:
    """A setting that the user has given and that would change the run is refused, if no code of theirs may read it.

    A stored run keeps the settings that it has.
    """
    runtime, task = session.runtime, session.task
    name = warning.setting if isinstance(warning, Contradiction) else None
    if name in runtime.set_by_user - settings_with(type(task.config), "may_change_on_resume").keys():
        given = runtime.given.optimizer, runtime.given.scheduler, runtime.given.loss_fn
        has_own_code = not type(task).__module__.startswith("trainer.") or given != (None, None, None)
        if not (has_own_code or session.plan.start.checkpoint or runtime.is_under_examination):
            raise UsageError(f"{warning} Remove it, or give what it needs.")
    runtime.pitfalls.warn_once(warning, key=name)


def _announce_run(session: "Session") -> None:
    task, start = session.task, session.plan.start
    loaders = task.loaders | ({"test": session.test_set} if session.test_set else {})
    announce_run(
        task.log,
        task.config,
        start.describe(session.run.place),
        str(start.changes),
        start.layout,
        task.device,
        task.models,
        {name: _size_of(loader) for name, loader in loaders.items()},
        batches_are_sampled=next(iter(loaders.values())).sampled_batch_size is not None,
        is_resident=all(loader.is_resident for loader in loaders.values()),
    )
    if start.checkpoint:
        reason = session.witness.why_not_verified
        verdict = f"not verified, as {reason}" if reason else "verified: a step gives the loss that was recorded"
        if reason or not start.changes:
            task.log.info(for_caller(f"Program    {verdict}"))
    elif needs := list(_needs_for_repeating(session)):
        task.log.info(for_caller(f"Repeat     {'; '.join(needs)}"))
    if task.config.shard and not session.runtime.parallel.splits_weights:
        task.log.info("--shard has nothing to split over a single rank.")


def _size_of(loader: Loader) -> int | str:
    """Its samples, or else what it is."""
    if loader.source.is_drawn:
        return "drawn by a function"
    if not loader.source.has_indices:
        return "a stream"
    return f"{len(loader.indices):,} batches" if loader.makes_own_batches else len(loader.indices)


def _needs_for_repeating(session: "Session") -> Iterator[str]:
    """What the settings as they were given leave open."""
    runtime, task, config = session.runtime, session.task, session.task.config
    on_any_ranks = f"for this run on another number of ranks, give --batch-size {config.batch_size}"
    if next(iter(runtime.data.training.values())).sampled_batch_size:
        yield from [on_any_ranks] * (not runtime.has_batch_size)
    elif not (config.micro_batch_limit or task.gathers):
        yield f"{on_any_ranks} --micro-batch-size {session.plan.layout.largest(config.batch_size)}"
    if task.device.type != "cpu" and not config.deterministic:
        yield "for the same bits after a resume, give --deterministic"
    if task.given_model is not None and not config.initial_checkpoint:
        yield "the initial weights repeat only if torch was seeded before the model was built"


def _warnings_about_run(session: "Session") -> Iterator[str]:
    runtime, task, config = session.runtime, session.task, session.task.config
    sets = runtime.data.evaluation
    uses_torchmetrics = runtime.models.evaluator.metric_objects.were_used
    yield from runtime.parallel.warnings(uses_torchmetrics)
    has_metrics = bool(sets or config.eval_metric)
    yield from config.changed_without(
        "eval_every lower_is_better", has_metrics, "something to evaluate on", is_harmless=True
    )
    may_have_scheduler = session.stage.schedulers.by_name or len(task.phases()) > 1
    if config.scheduler_interval == "epoch":
        yield from config.changed_without("scheduler_interval", may_have_scheduler, "a torch scheduler")
    yield from _unused_skips(session)
    if uses_cuda_graphs(config) and task.device.type != "cuda":
        yield f"--compile {config.compile} records CUDA graphs on a GPU only, and here gives none."
    asked = runtime.given_settings["validation_batch_size"]
    if asked and any(loader.sampled_batch_size not in (None, asked) for loader in sets.values()):
        yield "--validation-batch-size has no effect on a DataLoader, whose own batches are used."
    wraps_default_loss = runtime.default_loss_was_called and runtime.overrides("compute_loss")
    if sets and wraps_default_loss and not runtime.overrides("eval_step"):
        yield (
            "compute_loss is overridden, so evaluation reports that loss and no top-1. For top-1, override "
            "eval_step to return classification_sums(self.model(batch[0]), batch[1])."
        )


def _unused_skips(session: "Session") -> Iterator[str]:
    """A run or a fork keeps those that it has passed."""
    task, start, progress = session.task, session.plan.start, session.progress
    last = progress.phase_start + progress.phase_length if progress.phase + 1 == len(task.phases()) else math.inf
    stored = start.stored.get("settings", {}).get("skip_steps") or ()
    for text in (text for text in task.config.skip_steps or () if text not in stored):
        if not (step_range(text)[-1] > start.step and step_range(text)[0] <= last):
            yield f"--skip-steps {text} has no effect, as the run has no such steps left."


def _smoothing_in_use(runtime: Runtime, watched: LabelMeans | None) -> set[str]:
    """A script may have built its criterion from the Config before the Trainer had it."""
    criteria = [each for each in (runtime.given.loss_fn, *vars(runtime.task).values()) if callable(each)]
    values = [getattr(each, name, None) for each in criteria for name in ("label_smoothing", "smoothing")]
    values += [getattr(each, "keywords", {}).get("label_smoothing") for each in criteria if isinstance(each, partial)]
    return (
        {"smoothing"} if runtime.task.config.smoothing in (*values, *(watched.smoothings if watched else ())) else set()
    )
