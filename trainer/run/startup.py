"""The summary that a run prints before its first step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.data.loader import Loader
from trainer.data.plan import Layout
from trainer.launch.accelerator import cpu_ranks_were_asked_for
from trainer.optim import is_fused, warmup_length
from trainer.progress import Phase, Progress
from trainer.reporting.log import RunLog
from trainer.run.folder import Run
from trainer.run.identity import in_words
from trainer.settings.config import TrainerSettings


def announce(
    log: RunLog,
    config: TrainerSettings,
    run: Run,
    device: torch.device,
    models: Mapping[str, nn.Module],
    loaders: Mapping[str, Loader],
) -> None:
    layout = run.layout
    start = f", forked from {config.fork}" if run.is_forking else f", resumed at step {run.progress.step}"
    log.info(
        f"Run        {run.folder}{start if run.resumed else ''}",
        *([f"Changes    {in_words(run.changes)}"] if run.changes else []),
        f"Devices    {_device(config, device, layout.ranks)}",
        f"Batch      {_batch(config.batch_size, layout)}",
        f"Data       {_data(loaders, config.workers or 0)}",
        f"Model      {_models(models, config.model_ema_decay if config.model_ema else None)}",
    )
    for warning in config.without_effect():
        log.warning(warning)
    if layout.micro_batches % layout.ranks:
        log.warning(f"{layout.ranks} ranks do not divide {layout.micro_batches} micro-batches, so some wait each step.")
    if layout.ranks == 1 and cpu_ranks_were_asked_for():
        log.warning("accelerate launch --cpu starts one process only. For more, see launch_configs/cpu_2_ranks.yaml.")


def announce_phase(
    log: RunLog, config: TrainerSettings, progress: Progress, phases: list[Phase], optimizers: Mapping[str, Optimizer]
) -> None:
    if len(phases) > 1:
        log.info(f"Phase      {progress.phase + 1} of {len(phases)}: {phases[progress.phase].name}")
    log.info(f"Optimizer  {_optimizers(optimizers)}", f"Schedule   {_schedule(config, progress)}")
    if progress.phase == 0:
        for warning in _past_the_end(config, progress):
            log.warning(warning)


def _past_the_end(config: TrainerSettings, progress: Progress) -> Iterator[str]:
    length, per_epoch = progress.phase_length, progress.steps_per_epoch
    decays: dict[str, dict[Any, float]] = {
        "--decay-epochs": {config.decay_epochs: config.decay_epochs * per_epoch} if config.decay_epochs else {},
        "--decay-milestones": {epoch: epoch * per_epoch for epoch in config.decay_milestones or ()},
        "--milestone-steps": {step: step for step in config.milestone_steps or ()},
    }
    for name, steps in decays.items():
        if late := [f"{given:g}" for given, step in steps.items() if step > length - 1]:
            yield f"{name} {' '.join(late)} has no effect: the run ends first, after {_count(length, 'step')}."
    if warmup_length(config, per_epoch) >= length:
        yield "the warm-up does not end before the run does, so --lr is never reached."


def _device(config: TrainerSettings, device: torch.device, ranks: int) -> str:
    name = device.type
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"CPU ({_count(torch.get_num_threads(), 'thread')})"
    switches = [
        key
        for key in ("channels_last", "compile", "grad_checkpointing", "deterministic", "sync_bn")
        if getattr(config, key)
    ]
    return ", ".join([f"{ranks} × {name}", str(config.precision), *(key.replace("_", "-") for key in switches)])


def _batch(batch_size: int, layout: Layout) -> str:
    count, ranks = layout.micro_batches, layout.ranks
    return (
        f"{batch_size} = {_count(ranks, 'rank')} × {_share(count, ranks)} "
        f"micro-batch{'es' if count > ranks else ''} × {_share(batch_size, count)} samples"
    )


def _data(loaders: Mapping[str, Loader], workers: int) -> str:
    sizes = ", ".join(f"{name} {len(loader.dataset):,}" for name, loader in loaders.items())
    return f"{sizes} samples; {_count(workers, 'worker')} a rank"


def _models(models: Mapping[str, nn.Module], ema_decay: float | None) -> str:
    def describe(name: str, model: nn.Module) -> str:
        total = sum(parameter.numel() for parameter in model.parameters())
        frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
        kind = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
        label = kind if len(models) == 1 else f"{name}: {kind}"
        return f"{label}, {total:,} parameters" + (f" ({frozen:,} frozen)" if frozen else "")

    lines = [describe(name, model) for name, model in models.items()]
    return "; ".join(lines + ([] if ema_decay is None else [f"EMA with decay {ema_decay}"]))


def _optimizers(optimizers: Mapping[str, Optimizer]) -> str:
    def describe(name: str, optimizer: Optimizer) -> str:
        peak, decay = (
            max(group.get(key, 0) for group in optimizer.param_groups) for key in ("initial_lr", "weight_decay")
        )
        kind = f"{'fused ' if is_fused(optimizer) else ''}{type(optimizer).__name__}"
        return f"{kind if len(optimizers) == 1 else f'{name}: {kind}'}, lr {peak:g}, weight decay {decay:g}"

    return "; ".join(describe(name, optimizer) for name, optimizer in optimizers.items())


def _schedule(config: TrainerSettings, progress: Progress) -> str:
    length, per_epoch = progress.phase_length, progress.steps_per_epoch
    warmup = warmup_length(config, per_epoch)
    shape = f"{_count(warmup, 'step')} of warm-up, then {config.sched}" if warmup else config.sched
    return f"{_count(length, 'step')} = {_count(length / per_epoch, 'epoch')} of {per_epoch}; {shape}"


def _count(number: float, noun: str) -> str:
    return f"{round(number, 2):,.12g} {noun}{'' if number == 1 else 's'}"


def _share(total: int, parts: int) -> str:
    least, most = total // parts, math.ceil(total / parts)
    return str(most) if least == most else f"{least}–{most}"
