"""`trainer average`: export the mean of several checkpoints' weights, with BatchNorm's statistics measured again."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.cli.arguments import add_loading_flags
from trainer.core.errors import UsageError, flag
from trainer.core.files import is_url
from trainer.core.layout import Layout
from trainer.core.seeding import derive_seed, seed_generators
from trainer.core.stores import RemoteFolder, open_new_folder
from trainer.data.order import OrderSettings
from trainer.data.streams import Streams
from trainer.evaluation.evaluator import eval_mode
from trainer.fit.runtime import runtime_of
from trainer.libraries.torch_internals import BatchNorm
from trainer.reporting.log import format_metrics
from trainer.run.checkpoints import saved_checkpoints
from trainer.run.remote.downloads import checkpoint_name, complete_steps
from trainer.run.resuming import reads_shards_as_in_1_1
from trainer.run.saved import Saved, find_saved
from trainer.settings.config import download_folder
from trainer.settings.flags import Parser
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.tasks.vision.image_data import image_data_of
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.seen_images import SeenImages
from trainer.trainer import Trainer

_ABOUT = (
    "Average the weights of checkpoints, or of runs that began from the same weights, and write them as an export. "
    "BatchNorm's statistics are measured again on the first one's training data."
)
_SAME_SETTINGS = "model", "model_kwargs", "target", "in_chans", "mean", "std"
_SAME_FACTS = "classes", "target mean", "target std"


def main(arguments: Sequence[str]) -> None:
    parser = Parser("trainer average", "SOURCE... --output DIR [flags]", _ABOUT)
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help="a run (its best checkpoint) or a checkpoint")
    parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--last", metavar="N", type=int, help="take each run's N newest checkpoints instead")
    parser.add_argument(
        "--batches",
        metavar="N",
        type=int,
        default=200,
        help="steps over which BatchNorm's statistics are measured (default: 200)",
    )
    task = add_loading_flags(parser, arguments, {"data", "model", "model_kwargs", "device", "workers"})
    settings = parser.parse(arguments)
    sources, output, last, batches, weights, _ = (
        settings.pop(name) for name in ("sources", "output", "last", "batches", "weights", "task")
    )
    if batches < 1 or (last is not None and last < 1):
        raise UsageError("--last and --batches must be at least 1.")
    if is_url(output):
        open_new_folder(output, "--output")
    elif any(Path(output).expanduser().glob("*")):
        raise UsageError(f"{output} is not empty. Give another --output, or remove it.")
    cache = download_folder(settings)
    chosen = [find_saved(each, weights, cache) for source in sources for each in _newest(source, last)]
    first = _check_alike(chosen)

    own_data = {name: first.info["settings"].get(name) for name in ("image_column", "label_column", "group_column")}
    settings = {name: value for name, value in own_data.items() if value} | settings  # --data may only have moved.
    trainer = task(first.config(task.Config, settings, has_model=False))
    has_one_split = len({each.info["data"].get("val fingerprint") for each in chosen}) == 1
    seen = [SeenImages.of(each.info["data"]) for each in chosen]
    if isinstance(trainer, ImageClassifier):  # It divides the data as the runs did, and not as a new run would.
        shared = SeenImages.by_any(seen).facts() if has_one_split else {}
        image_data_of(trainer).earlier_run = EarlierRun(first.info["data"] | shared, first.info["settings"], "resumed")
    runtime_of(trainer).set_up()
    if (data := trainer.describe_data()).get("classes") != first.info["data"].get("classes"):
        raise UsageError(f"{data.get('path') or 'The data'} has other classes than the run was trained on.")
    trainer.progress = first.progress
    stale = _load_mean(trainer, chosen)
    if stale:
        steps = _measure_statistics(trainer, stale, first.info, batches)
        trainer.log.info(f"Measured the statistics of {len(stale)} BatchNorm layers on the batches of {steps} steps.")
    for model in trainer.models.values():
        model.eval()
    if not has_one_split:
        trainer.log.warning("the runs hold out different images, so none is unseen by them all, and none is scored.")
    metrics = trainer.evaluate() if runtime_of(trainer).data.evaluation and has_one_split else {}
    names = [f"{each.place} ({each.label})" for each in chosen]
    trainer.log.info("Averaged:", *(f"  {name}" for name in names), format_metrics(metrics))

    progress = first.info["progress"] | {"metrics": metrics, "best": {}}
    facts = first.info["data"] | ({} if has_one_split else {"has no hold-out": True})
    names = ["/".join(Path(name).parts[-3:]).lstrip("/") for name in names]  # An export holds no path of the machine.
    facts |= SeenImages.by_any([*seen, SeenImages.of(data)]).facts()
    trainer.loaded_from = dataclasses.replace(
        first, info=first.info | {"progress": progress, "data": facts, "averaged": names}
    )
    trainer.export(output)


def _newest(source: str, count: int | None) -> list[str]:
    if count is None:
        return [source]
    if is_url(source):
        store = RemoteFolder(source, "SOURCE")
        folders = [store.url_of(checkpoint_name(step)) for step in complete_steps(store.entries("checkpoints"))]
    else:
        folders = list(map(str, saved_checkpoints(Path(source, "checkpoints").expanduser())))
    if len(folders) < count:
        raise UsageError(f"--last is {count}, but {source} has kept {len(folders)} checkpoint(s). See --keep.")
    return folders[-count:]


def _check_alike(chosen: list[Saved]) -> Saved:
    first = chosen[0]
    if len({(each.checkpoint.resolve(), each.weights) for each in chosen}) < max(2, len(chosen)):
        raise UsageError("Give at least two different checkpoints or runs, each once; or one run with --last N.")
    for each in chosen:
        if each.is_export:
            raise UsageError(f"{each.place} is an export. Give the run or the checkpoint that it came from.")
        for part, names in ("settings", _SAME_SETTINGS), ("data", _SAME_FACTS):
            for name in (name for name in names if name in first.info[part] and name in each.info[part]):
                if first.info[part][name] != each.info[part][name]:
                    what = flag(name) if part == "settings" else name
                    raise UsageError(f"{each.place} and {first.place} differ in their {what}, and cannot be averaged.")
    return first


@torch.no_grad()
def _load_mean(trainer: Trainer, chosen: list[Saved]) -> list[nn.Module]:
    """Returns the BatchNorm layers whose statistics differ between the checkpoints. Frozen ones do not."""
    models = nn.ModuleDict(trainer.models)
    firsts: dict[str, Tensor] = {}
    differences: dict[str, Tensor] = {}  # A weight that is the same in all then stays so, to the last bit.
    for saved in reversed(chosen):  # The first one is loaded last, and gives the counters and `self.state`.
        runtime_of(trainer).restore_weights(saved)
        for key, value in models.state_dict().items():
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                wide = value.to("cpu", torch.promote_types(value.dtype, torch.float64), copy=True)
                differences[key] = differences.get(key, 0) + (wide - firsts.setdefault(key, wide))
    for key, value in models.state_dict().items():
        if key in firsts:
            value.copy_(firsts[key] + differences[key] / len(chosen))
    return [
        layer
        for name, layer in models.named_modules()
        if isinstance(layer, BatchNorm) and layer.track_running_stats and differences[f"{name}.running_mean"].any()
    ]


@torch.no_grad()
def _measure_statistics(trainer: Trainer, layers: list[Any], info: dict[str, Any], most_steps: int) -> int:
    """Every rank takes the same micro-batches, of the size and with the augmentation of training, and no dropout."""
    config = trainer.config
    seed = derive_seed(config.seed, "average")
    loaders = runtime_of(trainer).data.training
    layout = Layout(info["micro_batches"], 1, 0)
    settings = OrderSettings(config.batch_size, layout, seed, steps=most_steps, as_in_1_1=reads_shards_as_in_1_1(info))
    streams = Streams({name: loaders[name] for name in trainer.phase.streams or loaders}, settings)
    steps = min(most_steps, streams.steps_per_epoch)
    has_one_loss = not runtime_of(trainer).overrides("train_step")
    run_models = trainer.compute_loss if has_one_loss else trainer.predict_step
    before = [(layer.momentum, layer.running_mean.clone(), layer.running_var.clone()) for layer in layers]
    with eval_mode(trainer.models.values()), streams.batches(range(steps)) as source, trainer.accelerator.autocast():
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True
        for step, (batches, sizes) in enumerate(source):
            seed_generators(derive_seed(seed, step), trainer.device)
            for batch in (batch for batch, size in zip(batches, sizes, strict=True) if size):
                run_models(batch)
    for layer, (momentum, mean, variance) in zip(layers, before, strict=True):
        layer.momentum = momentum
        if not layer.num_batches_tracked:  # The pass did not reach it, so it keeps the mean of its statistics.
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)
    return steps
