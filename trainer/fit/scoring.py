"""Running a task over whole sets: evaluating, predicting and measuring. Each sample is scored once, on one rank."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, takewhile
from typing import Any

import torch

from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError
from trainer.core.layout import MicroBatch, count_micro_batches
from trainer.core.rows import lengths_in, with_rows
from trainer.core.seeding import derive_seed, seeded
from trainer.data.fingerprints import Fingerprint
from trainer.data.loader import Loader, Loaders
from trainer.data.order import Job, jobs_that_reveal_means, trial_job
from trainer.data.sources.contiguous import Contiguous
from trainer.data.sources.drawn import Drawn
from trainer.evaluation.evaluator import eval_mode
from trainer.fit.runtime import Runtime
from trainer.step.label_means import LabelMeans, problem_with_means


def evaluate(runtime: Runtime, data: Any) -> dict[str, float]:
    task = runtime.task
    if data is None:
        runtime.set_up()
    sets = runtime.data.evaluation if data is None else {"eval": runtime.loader_to_score("eval", data)}
    if not sets:
        raise UsageError("There is nothing to evaluate on. Pass val_data=, or give data with a validation split.")
    if task.loaded_from and "loss_fn" in task.loaded_from.info.get("given", {}) and not task.given_loss:
        raise UsageError("The run was trained with a loss_fn, and is evaluated by it. Give load that loss_fn= too.")
    models = runtime.models
    with models.evaluation_point.evaluating():
        for name, loader in sets.items() if runtime.session is None else ():  # `fit` has done so before training.
            check_set_is_repeatable(runtime, name, loader)
            check_label_means(runtime, name, loader)
        # A task that reads results of its own afterwards may be accumulating them, so it gets no extra batches here.
        if not (runtime.is_users("compute_metrics") or runtime.overrides("evaluate", "end_evaluation")):
            for name in filter(runtime.pitfalls.may_give_means, sets):
                check_sums(runtime, name, sets[name])
        metrics = score_sets(runtime, sets)
        if models.ema:
            with models.ema.swapped_in():
                metrics |= score_sets(runtime, sets, suffix="_ema")
    return metrics


def score_sets(runtime: Runtime, sets: Loaders, suffix: str = "", is_trial: bool = False) -> dict[str, float]:
    """A trial scores a single batch, if that is enough for the metrics."""
    task = runtime.task
    all_metrics: dict[str, float] = {}
    for name, loader in sets.items():
        size, seed = size_and_seed(runtime, name, loader)
        score = partial(runtime.models.evaluator.score, task.eval_step, task.compute_metrics, seed=seed)
        metrics = None
        if is_trial:
            with scoring(runtime, name, is_trial):
                one_batch = loader.micro_batches([trial_job(loader.trial_indices, size, seed)], trial=True)
                metrics, totals = score(one_batch, may_fail=True)
        if metrics is None:
            with scoring(runtime, name + suffix, is_trial):
                metrics, totals = score(loader.whole_pass(task.accelerator, size, seed, runtime.parallel.keeps_order))
        all_metrics |= {f"{name}{suffix}/{metric}": value for metric, value in (metrics or {}).items()}
        if found := task.describe_predictions(totals, loader):
            runtime.predictions[name + suffix] = found
    return all_metrics


@contextmanager
def scoring(runtime: Runtime, name: str, is_trial: bool) -> Iterator[None]:
    """For one pass of `eval_step` over a set, which the task's torchmetrics objects begin empty."""
    task = runtime.task
    runtime.eval_set = name
    attributes = ChainMap(task.models, *(dict(vars(owner)) for owner in type(task).__mro__), vars(task))
    keeps_results = not is_trial and not name.endswith("_ema") and runtime.is_users("eval_step")
    with runtime.models.evaluator.metric_objects.emptied(attributes, keeps_results):
        if name != "predict" and runtime.overrides("start_evaluation"):
            seed = derive_seed(task.config.seed, "start_evaluation", name, task.progress.step)
            with eval_mode(task.models.values()), runtime.precision.autocast(), seeded(seed, task.device):
                torch.no_grad()(runtime.hook("start_evaluation"))(name)
        yield


def check_sums(runtime: Runtime, name: str, loader: Loader) -> None:
    """Look for an `eval_step` that returns a batch's means where sums are needed."""
    task = runtime.task
    size, seed = size_and_seed(runtime, name, loader)
    if size > 1 and runtime.is_users("eval_step"):
        jobs = jobs_that_reveal_means(loader.trial_indices, size, seed)
        batches = (
            _one_batch_doubled(loader, jobs[0]) if loader.makes_own_batches else loader.micro_batches(jobs, trial=True)
        )
        with runtime.trial_state(), scoring(runtime, name, is_trial=True):
            outcome = runtime.models.evaluator.look_for_means(
                task.eval_step, task.compute_metrics, batches, seed, is_trained=task.progress.step > 0
            )
        runtime.pitfalls.report_means(name, outcome)


def _one_batch_doubled(loader: Loader, job: Job) -> Iterator[MicroBatch]:
    """The three batches of `jobs_that_reveal_means`, from one that is made already, if its samples can be told."""
    for one in loader.micro_batches([job], trial=True):
        if set(lengths_in(one.batch)) == {one.samples}:
            rows = list(range(one.samples))
            for seed, chosen in (one.seed, rows), (one.seed + 1, rows), (one.seed, rows * 2):
                indices = [one.indices[row] for row in chosen]
                batch, carry = (with_rows(each, one.samples, chosen) for each in (one.batch, one.carry))
                yield MicroBatch(0, seed, len(chosen), batch, indices, carry=carry)


def check_set_is_repeatable(runtime: Runtime, name: str, loader: Loader) -> None:
    job = trial_job(loader.trial_indices, *size_and_seed(runtime, name, loader))
    check_repeatable(runtime, name, loader, job, is_evaluated=True)


def check_repeatable(runtime: Runtime, name: str, loader: Loader, job: Job, is_evaluated: bool) -> None:
    if loader.runs_user_code:
        with _loading_as_a_trial(runtime, loader, is_evaluated):
            runtime.pitfalls.check_repeatable(name, loader, job, is_evaluated)


@contextmanager
def _loading_as_a_trial(runtime: Runtime, loader: Loader, is_evaluated: bool) -> Iterator[None]:
    """It leaves the task as it is, though a function may use the models, and keep things in the task."""
    with runtime.trial_state(), runtime.task.meters.paused():
        if not loader.source.is_drawn:
            yield
            return
        put_back = runtime.attributes.remember()
        evaluated = runtime.models.by_name.values() if is_evaluated else ()
        with runtime.parallel.inference(), runtime.carries.lent(held=True), eval_mode(evaluated):
            yield
        put_back()


def fingerprints_of_functions(runtime: Runtime, sets: Loaders) -> dict[str, dict[str, Any]]:
    """Of the evaluation sets that a function draws without a model. A training function has the witness."""
    found = {}
    for name, loader in sets.items():
        if isinstance(source := loader.source, Drawn):
            if source.checksums is None:
                with _loading_as_a_trial(runtime, loader, is_evaluated=True):
                    source.checksums = source.draws.checksums(runtime.task.models.values())
            if source.checksums:
                found[name] = Fingerprint([], source.checksums)._asdict()
    return found


def check_label_means(runtime: Runtime, name: str, loader: Loader) -> None:
    """For a task that is evaluated by its loss, over several batches."""
    task, evaluator = runtime.task, runtime.models.evaluator
    size, seed = size_and_seed(runtime, name, loader)
    is_by_hand = runtime.is_users("compute_loss") or (task.given_loss and not task.given_loss.is_over_labels)
    if (
        not is_by_hand
        or runtime.is_users("eval_step")
        or (loader.source.has_indices and len(loader.indices) * loader.samples_in_item <= size)
    ):
        return
    watched = LabelMeans()
    jobs = [Job(seed, part, None, number) for number, part in enumerate(loader.source.few_batches(3, size))]
    with closing(loader.micro_batches(jobs, trial=True)) as batches, runtime.trial_state():
        try:
            evaluator.label_means = watched
            with scoring(runtime, name, is_trial=True):
                evaluator.totals(
                    task.eval_step, takewhile(lambda each: watched.found or not each.number, batches), seed
                )
        finally:
            evaluator.label_means = None
    refuse_label_means(runtime, watched)


def refuse_label_means(runtime: Runtime, watched: LabelMeans) -> None:
    if problem := problem_with_means([*chain(*gather_objects(runtime.accelerator, watched.found))]):
        runtime.pitfalls.refuse(problem)


def totals(runtime: Runtime, function: Callable[[Any], Any], data: Any) -> dict[str, Any]:
    loader = runtime.loader_to_score("prediction", data)
    size, seed = size_and_seed(runtime, "predict", loader)
    with closing(loader), runtime.models.evaluation_point.evaluating(), scoring(runtime, "predict", is_trial=True):
        return runtime.models.evaluator.totals(function, loader.whole_pass(runtime.accelerator, size, seed), seed)


def measure(runtime: Runtime, function: Callable[[Any], Any], loader: Loader) -> Any:
    task = runtime.task
    runtime.share_models()
    runtime.examine_sources({"measured": loader}, is_evaluated=True)
    size = _evaluation_batch_size(runtime, loader)
    if runtime.session:  # Models in training mode must see micro-batches of the size that they train on.
        size = runtime.session.plan.layout.largest(task.config.batch_size)
    size = loader.sampled_batch_size or size
    seed = derive_seed(task.config.seed, "measure", task.progress.step)
    batches = loader.whole_pass(task.accelerator, size, seed, runtime.parallel.keeps_order)
    return runtime.models.evaluator.mean(function, batches)


def details_for_report(runtime: Runtime, best_set: str) -> dict[str, Any] | None:
    """A classifier's confusions and mistakes on that set; or on the first one, if a training metric decides."""
    name = best_set if best_set in runtime.predictions else next(iter(runtime.predictions), "")
    if not runtime.accelerator.is_main_process or name.removesuffix("_ema") not in runtime.data.evaluation:
        return None
    return {"set": name, **runtime.predictions[name].details()}


def size_and_seed(runtime: Runtime, eval_set: str, loader: Loader) -> tuple[int, int]:
    size = loader.batch_size or loader.sampled_batch_size or _evaluation_batch_size(runtime, loader)
    return size, derive_seed(runtime.task.config.seed, "evaluate", eval_set)


def _evaluation_batch_size(runtime: Runtime, loader: Loader) -> int:
    config, ranks = runtime.task.config, runtime.accelerator.num_processes
    if config.validation_batch_size:
        return config.validation_batch_size
    if isinstance(loader.source, Contiguous):  # as a run's plan has it
        return config.batch_size
    count = count_micro_batches(config.batch_size, config.micro_batch_limit, config.grad_accum_steps, ranks)
    return math.ceil(config.batch_size / count)
