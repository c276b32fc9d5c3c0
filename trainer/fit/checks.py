"""What a session says and tries before it trains, after the first step, and at each save."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainer.core.errors import UsageError, flag
from trainer.core.progress import Criterion
from trainer.data.loader import Loader
from trainer.data.order import Job, trial_job
from trainer.fit import scoring
from trainer.fit.runtime import Runtime
from trainer.models.compiling import uses_cuda_graphs
from trainer.models.preparing import LayerFlags, check_finite
from trainer.reporting.display import announce_phase, announce_run
from trainer.step.optimizers import settings_in_use

if TYPE_CHECKING:
    from trainer.fit.session import Session


def check_before_training(session: "Session") -> Criterion | None:
    """Returns the metric that picks the best checkpoint, which is chosen among those of a trial evaluation."""
    runtime, task = session.runtime, session.task
    sets, objects = runtime.data.evaluation, runtime.models.evaluator.metric_objects
    with runtime.unread.paused():
        _announce_run(session)
        check_stage(session)
        for name, loader in sets.items():
            job = trial_job(loader.trial_indices, *scoring.size_and_seed(runtime, name, loader))
            _check_repeatable(runtime, name, loader, job)
            scoring.check_sums(runtime, name, loader)
        with runtime.trial_state():
            metrics = scoring.score_sets(runtime, sets, is_trial=True)
        criterion = Criterion.choose(metrics, runtime.models.ema is not None, task.config, objects.directions)
        for warning in *_warnings_about_run(session, criterion), *task.warnings_before_training():
            task.log.warning(warning)
    if criterion:
        task.log.info(f"Best       by {criterion}")
    for name in session.stage.schedulers.watched_metrics(criterion, metrics):
        task.log.info(f"Plateau    of {name}, at each evaluation")
    if task.given_loss:
        task.given_loss.was_called = False  # It is the training step that must call it.
    return criterion


def check_stage(session: "Session") -> None:
    runtime, task, stage, progress = session.runtime, session.task, session.stage, session.progress
    with runtime.unread.paused():
        announce_phase(task.log, task.config, progress, task.phases(), stage.optimizers, stage.schedulers.by_name)
    for line, warning in stage.streams.describe():
        task.log.info(f"Stream     {line}")
        if warning:
            task.log.warning(warning)
    for warning in stage.schedulers.check_length(progress.phase_length, progress.steps_per_epoch):
        if not task.config.quick:
            task.log.warning(warning)
    runtime.pitfalls.check_optimizer_modes(runtime.models.evaluation_point.optimizers, task.models)
    if not progress.phase_ended:
        for name, job in stage.streams.first_jobs(progress.steps_left).items():
            _check_repeatable(runtime, name, runtime.data.training[name], job)


def check_first_step(session: "Session") -> None:
    """A stage's first step shows which models learn, and which of the given parts and settings are used."""
    runtime, task, progress = session.runtime, session.task, session.progress
    runtime.pitfalls.check_modes(task.models)
    if progress.step == 1 and task.given_loss and not task.given_loss.was_called:
        raise UsageError("loss_fn= would be ignored, as the task overrides compute_loss. Give only one of them.")
    if progress.phase + 1 < len(task.phases()):  # A later phase may read them.
        return
    unread = runtime.unread.end()
    if progress.first_step < progress.phase_start or progress.phase == 0:  # This session has seen every phase.
        in_use = settings_in_use(task.config, session.stage.optimizers.values()) | _smoothing_in_use(runtime)
        for name in (name for name in unread if name not in in_use):
            runtime.pitfalls.report(f"{flag(name)} has no effect, as the task {unread[name]}.")


def check_before_saving(session: "Session", flags: LayerFlags) -> None:
    runtime, task, step = session.runtime, session.task, session.progress.step
    check_finite(runtime.models.with_ema.values(), step)
    runtime.pitfalls.check_before_saving(task.models, task.state, flags, session.stage.optimizers, step)
    for name, loader in runtime.data.training.items():
        runtime.pitfalls.check_sampler(name, loader.source.changed_attribute())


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
        {name: len(loader.indices) if loader.source.has_indices else None for name, loader in loaders.items()},
        batches_are_sampled=next(iter(loaders.values())).sampled_batch_size is not None,
    )
    if task.config.shard and not session.runtime.parallel.splits_weights:
        task.log.info("--shard has nothing to split over a single rank.")


def _warnings_about_run(session: "Session", criterion: Criterion | None) -> Iterator[str]:
    runtime, task, config = session.runtime, session.task, session.task.config
    sets = runtime.data.evaluation
    uses_torchmetrics = runtime.models.evaluator.metric_objects.were_used
    yield from runtime.parallel.warnings(session.plan.layout, not session.plan.start.checkpoint, uses_torchmetrics)
    has_metrics = bool(sets or config.eval_metric)
    yield from config.changed_without("eval_every lower_is_better", has_metrics, "something to evaluate on")
    may_have_scheduler = session.stage.schedulers.by_name or len(task.phases()) > 1
    yield from config.changed_without("scheduler_interval", may_have_scheduler, "a torch scheduler")
    if uses_cuda_graphs(config) and task.device.type != "cuda":
        yield f"--compile {config.compile} records CUDA graphs on a GPU only, and here gives none."
    asked = runtime.given_settings["validation_batch_size"]
    if asked and any(loader.sampled_batch_size not in (None, asked) for loader in sets.values()):
        yield "--validation-batch-size has no effect on a DataLoader, whose own batches are used."
    if runtime.default_loss_was_called and runtime.overrides("compute_loss") and not runtime.overrides("eval_step"):
        yield (
            "compute_loss is overridden, so evaluation reports that loss and no top-1. For top-1, override "
            "eval_step to return classification_sums(self.model(batch[0]), batch[1])."
        )
    if criterion and criterion.is_guessed:
        yield (
            f"is a higher or a lower {criterion.metric} better? Its name does not say, so the highest is taken for "
            "the best. Give --lower-is-better=True or --lower-is-better=False."
        )


def _smoothing_in_use(runtime: Runtime) -> set[str]:
    """A script may have built its criterion from the Config before the Trainer had it."""
    criteria = (each for each in (runtime.given.loss_fn, *vars(runtime.task).values()) if callable(each))
    values = {getattr(each, name, None) for each in criteria for name in ("label_smoothing", "smoothing")}
    return {"smoothing"} if runtime.task.config.smoothing in values else set()


def _check_repeatable(runtime: Runtime, name: str, loader: Loader, job: Job) -> None:
    if loader.runs_user_code:
        with runtime.trial_state():
            runtime.pitfalls.check_repeatable(name, loader.load_twice(job))
