"""The Trainer's settings, with one class for each section of `--help`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer.core.errors import UsageError, flag
from trainer.core.files import cache_folder, is_url, local_path
from trainer.core.stores import check_url
from trainer.settings.base import (
    CHANGES_SCORES,
    FOR_EMA,
    FOR_LENGTH,
    FOR_LOSS,
    FOR_OPTIMIZER,
    FOR_SCHEDULE,
    MAY_CHANGE,
    NEW_RUN_ONLY,
    PER_NODE,
    TRAINING_ONLY,
    DefaultInt,
    DefaultStr,
    Settings,
    byte_count,
    seconds,
    step_range,
)

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Schedule = Literal["cosine", "linear", "step", "multistep", "constant", "onecycle", "plateau", "wsd"]


@dataclass(kw_only=True)
class RunSettings(Settings):
    """The run, its logs and its checkpoints"""

    output: str | None = field(default=None, metadata=MAY_CHANGE | PER_NODE)
    """The run's folder, or a URL such as s3://bucket/run. The same command resumes the run there. By default, a new
    folder is made under runs/."""
    seed: int = 0
    """Decides the initial weights, the order of samples, augmentation and dropout."""
    log_every: int = field(default=50, metadata=MAY_CHANGE)
    """Steps between lines of training metrics."""
    eval_every: int | None = field(default=None, metadata=MAY_CHANGE)
    """Steps between evaluations. A checkpoint is saved at each. The default is once an epoch."""
    save_every: int | None = field(default=None, metadata=MAY_CHANGE)
    """Steps between extra checkpoints."""
    keep: int = field(default=3, metadata=MAY_CHANGE)
    """How many of the newest checkpoints to keep, besides the best. 0 keeps them all."""
    save_frozen: bool = True
    """Whether checkpoints and the EMA hold frozen weights. If not, resuming and loading need the same base model."""
    eval_metric: str | None = field(default=None, metadata=CHANGES_SCORES)
    """The logged metric that picks the best checkpoint, such as macro_f1, balanced_accuracy, loss, val_ema/top1 or
    train/loss. The default is the first metric that the evaluation gives."""
    lower_is_better: bool | None = field(default=None, metadata=CHANGES_SCORES)
    """Whether a lower --eval-metric is better. It must be given unless the metric has a well-known name, such as
    loss, mse or top1, or comes from torchmetrics."""
    patience: int | None = None
    """Stop early, or end the phase, after this many evaluations in a row with no new best."""
    tracker: list[str] | None = field(default=None, metadata=MAY_CHANGE)
    """Also log to wandb, tensorboard or another of Accelerate's trackers. By default, only a wandb run or sweep that is
    already open is logged to."""
    project: str | None = field(default=None, metadata=MAY_CHANGE)
    """The tracker's project. The default is WANDB_PROJECT, or else accel-trainer."""
    report: bool = field(default=True, metadata=MAY_CHANGE)
    """Keep report.html and curves.png up to date."""
    watch: list[Literal["grads", "weights", "activations"]] | None = field(
        default=None, metadata=MAY_CHANGE | TRAINING_ONLY
    )
    """Any of grads, weights and activations. Each layer's norm of those is logged, as layers/KIND/NAME."""
    profile_steps: str | None = field(default=None, metadata=MAY_CHANGE | TRAINING_ONLY)
    """Profile these steps, given as A:B with both ends, and print where their time went."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("log_every eval_every save_every patience", lambda steps: steps >= 1, "at least 1")
        self.require("profile_steps", lambda text: bool(step_range(text)), "steps such as 10:15, counted from 1")
        self.require("keep", lambda count: count >= 0, "at least 0")

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        yield from self.changed_without("project", self.tracker, "--tracker")


@dataclass(kw_only=True)
class StartSettings(Settings):
    """Starting from earlier work"""

    initial_checkpoint: str | None = field(default=None, metadata=PER_NODE | TRAINING_ONLY | NEW_RUN_ONLY)
    """Weights for a new run's first model: a run, checkpoint or export, or a safetensors, .pth or HDF5 file."""
    initial_weights: str | None = field(
        default=None, metadata=TRAINING_ONLY | NEW_RUN_ONLY | {"belongs_to": "initial_checkpoint"}
    )
    """Which weights to take if there are several sets: ema, a model's name, or a key of the file."""
    initial_prefix: str | None = field(
        default=None, metadata=TRAINING_ONLY | NEW_RUN_ONLY | {"belongs_to": "initial_checkpoint"}
    )
    """A prefix to remove from the keys of the initial weights, such as backbone."""
    partial_weights: bool = field(
        default=False, metadata=MAY_CHANGE | TRAINING_ONLY | {"belongs_to": "initial_checkpoint"}
    )
    """Let --initial-checkpoint leave tensors outside the head unfilled."""
    fork: str | None = field(default=None, metadata=MAY_CHANGE | TRAINING_ONLY)
    """Start a new run from the whole state of this checkpoint, or of this run's newest. With no RECIPE, its settings
    are the defaults."""
    accept_changes: bool = field(default=False, metadata=MAY_CHANGE)
    """Resume although the settings, the data or the program have changed, and record that."""
    restart: bool = field(default=False, metadata=MAY_CHANGE | TRAINING_ONLY)
    """If --output holds another run, move that to OUTPUT.1, OUTPUT.2 and so on, and begin anew. A run that can be
    resumed is resumed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            "initial_weights initial_prefix",
            lambda _: bool(self.initial_checkpoint),
            "unset without --initial-checkpoint",
        )
        if self.restart and self.accept_changes:
            raise UsageError("--restart begins a changed run anew, and --accept-changes goes on with it. Give one.")

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        yield from self.changed_without("partial_weights", self.initial_checkpoint, "--initial-checkpoint")


@dataclass(kw_only=True)
class CacheSettings(Settings):
    """The local disk, for runs and data at URLs"""

    cache_dir: str | None = field(default=None, metadata=MAY_CHANGE | PER_NODE | TRAINING_ONLY)
    """The folder in which a run at a URL works, and where shards and downloads are kept. The default is
    ~/.cache/accel-trainer."""
    cache_size: int | str | None = field(default=None, metadata=MAY_CHANGE | PER_NODE | TRAINING_ONLY)
    """The most disk space that streamed shards take on each node, such as 50GB. The default is half of the free
    space."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cache_root(self)
        cache_limit(self)


def cache_root(settings: Any) -> Path:
    is_ours = isinstance(settings, CacheSettings)
    return local_path(settings.cache_dir, "--cache-dir").resolve() if is_ours and settings.cache_dir else cache_folder()


def download_folder(given: Mapping[str, Any]) -> Path:
    """The cache's folder before there is a Config, from the settings that were given to `load`."""
    return cache_root(CacheSettings(cache_dir=given.get("cache_dir")))


def cache_limit(settings: Any) -> int | None:
    is_ours = isinstance(settings, CacheSettings)
    return byte_count(settings.cache_size, "--cache-size") if is_ours and settings.cache_size is not None else None


@dataclass(kw_only=True)
class FaultSettings(Settings):
    """Preemption and faults, with times as 90s, 15m, 4h or HH:MM:SS"""

    save_interval: float | str = field(default="15m", metadata=MAY_CHANGE)
    """The time between extra checkpoints. 0 turns them off."""
    time_limit: float | str | None = field(default=None, metadata=MAY_CHANGE)
    """Save and stop after this long, with the status "stopped" and exit status 0."""
    hang_timeout: float | str = field(default="10m", metadata=MAY_CHANGE)
    """End the job when a rank has waited this long for another, or has made no progress. At the default, one process
    only warns. Finding, downloading and staging data before training do not count."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("save_interval", lambda time: seconds(time) >= 0, "a time such as 15m, or 0")
        self.require("time_limit hang_timeout", lambda time: seconds(time) > 0, "a time such as 90s, 15m or 23:30:00")


@dataclass(kw_only=True)
class BatchSettings(Settings):
    """Length and batches"""

    epochs: int = field(default=10, metadata=FOR_LENGTH)
    """Passes over the training set, each of floor(samples / batch size) steps."""
    steps: int | None = field(default=None, metadata=FOR_LENGTH | {"alternative_to": ["epochs"]})
    """Optimizer steps in all. Overrides --epochs."""
    batch_size: int = field(default=DefaultInt(128))
    """The global batch: the samples in one optimizer step, over all ranks together. With a DataLoader, the default is
    one of its batches for each rank."""
    micro_batch_size: int | Literal["auto"] | None = field(default=None, metadata=MAY_CHANGE)
    """The most samples in one forward pass. With it, any number of ranks makes the same run. auto finds the largest
    that fits in memory at the first start, and the run then keeps it."""
    grad_accum_steps: int | None = field(default=None, metadata=MAY_CHANGE | {"alternative_to": ["micro_batch_size"]})
    """Gradient accumulation: the micro-batches for each rank in one step. It is an alternative to --micro-batch-size.
    The default is 1."""
    validation_batch_size: int | None = field(default=None, metadata=MAY_CHANGE)
    """The most samples in one forward pass of an evaluation. The default is the micro-batch size."""
    quick: bool = field(default=False, metadata=TRAINING_ONLY)
    """Try every stage in seconds: two steps of each phase, and two batches of each evaluation, in OUTPUT/quick."""
    overfit: int | None = field(default=None, metadata=TRAINING_ONLY | CHANGES_SCORES)
    """Train and evaluate on this many fixed batches, which are then an epoch. A sound model learns them by heart."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = "epochs steps batch_size micro_batch_size grad_accum_steps validation_batch_size"
        self.require(counts, lambda count: count == "auto" or count >= 1, "at least 1")
        self.require(
            "grad_accum_steps", lambda _: self.micro_batch_size != "auto", "unset with --micro-batch-size auto"
        )
        self.require("overfit", lambda count: count >= 1, "at least 1")

    @property
    def micro_batch_limit(self) -> int | None:
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        yield from self.overridden("epochs", by="steps")


@dataclass(kw_only=True)
class OptimizerSettings(Settings):
    """Optimizer and loss"""

    opt: str = field(default="adamw", metadata=FOR_OPTIMIZER)
    """The name of any of timm's optimizers. As in timm, sgd has Nesterov momentum, and the one named momentum has plain
    momentum."""
    lr: float | None = field(default=None, metadata=FOR_OPTIMIZER)
    """The peak learning rate. It is never scaled by the batch size. The default is 0.1 for sgd and momentum, and 0.001
    for other optimizers."""
    weight_decay: float = field(default=0.0, metadata=FOR_OPTIMIZER)
    """Weight decay. It is not applied to biases and norm layers."""
    momentum: float = field(default=0.9, metadata=FOR_OPTIMIZER)
    """Momentum, for the optimizers that have it."""
    opt_kwargs: dict[str, Any] = field(default_factory=dict, metadata=FOR_OPTIMIZER | {"belongs_to": "opt"})
    """Further arguments of the optimizer, as in eps=1e-6 betas=[0.9,0.95]."""
    layer_decay: float | None = field(default=None, metadata=FOR_OPTIMIZER)
    """Each layer of a timm model gets this fraction of the next layer's learning rate."""
    freeze: list[str] | None = field(default=None, metadata=TRAINING_ONLY)
    """Layers or parameters that do not learn, by names or patterns such as stem or 'blocks.[0-5]'."""
    unfreeze: list[str] | None = field(default=None, metadata=TRAINING_ONLY | {"belongs_to": "freeze"})
    """Exceptions to --freeze, as in --freeze '*' --unfreeze fc."""
    clip_grad: float | None = None
    """Gradient clipping: the largest norm that the global batch's gradient may have."""
    smoothing: float = field(default=0.0, metadata=FOR_LOSS)
    """Label smoothing of the training loss."""
    bce_loss: bool = field(default=False, metadata=FOR_LOSS)
    """Train a classifier by binary cross-entropy, averaged over the classes."""
    bce_target_thresh: float | None = field(default=None, metadata=FOR_LOSS)
    """With --bce-loss, a smoothed or mixed target becomes 1 if it is above this, and 0 otherwise."""
    model_ema: bool = False
    """Keep an exponential moving average (EMA) of the weights, which is evaluated as val_ema."""
    model_ema_decay: float = field(default=0.9998, metadata=FOR_EMA)
    """The decay that the moving average warms up to."""
    skip_steps: list[str] | None = field(default=None, metadata=TRAINING_ONLY)
    """Take no update in these steps, each given as A:B with both ends. With --fork, it steps over a spike."""
    max_skips: int = field(default=10, metadata=MAY_CHANGE)
    """Stop when this many steps in a row are skipped because a loss or gradient is not finite; or when more than this
    many, and over a tenth of the steps, have been skipped in all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("lr weight_decay momentum", lambda value: value >= 0, "at least 0")
        self.require("skip_steps", lambda texts: all(map(step_range, texts)), "steps such as 10:15, counted from 1")
        self.require("clip_grad max_skips", lambda value: value > 0, "above 0")
        self.require(
            "smoothing bce_target_thresh model_ema_decay", lambda value: 0 <= value < 1, "at least 0 and below 1"
        )
        self.require("layer_decay", lambda share: 0 < share <= 1, "above 0 and at most 1")
        self.require("unfreeze", lambda _: bool(self.freeze), "unset without --freeze")
        for name in self.opt_kwargs.keys() & {"opt", "lr", "weight_decay", "momentum", "layer_decay"}:
            raise UsageError(f"--opt-kwargs has {name}, which is the flag {flag(name)}. Use that.")

    def warnings_about_unused(self) -> Iterator[str]:
        from timm.optim import get_optimizer_info, list_optimizers  # `--help` does without timm.

        yield from super().warnings_about_unused()
        yield from self.changed_without("model_ema_decay", self.model_ema, "--model-ema")
        yield from self.changed_without("bce_target_thresh", self.bce_loss, "--bce-loss")
        name = self.opt.lower().removeprefix("lookahead_")  # It is not checked if a task builds its own optimizer.
        has_momentum = name not in list_optimizers() or get_optimizer_info(name).has_momentum
        yield from self.changed_without("momentum", has_momentum, "an optimizer that has it")

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        return 0.1 if self.opt.lower() in ("sgd", "momentum", "nesterov") else 1e-3


@dataclass(kw_only=True)
class ScheduleSettings(Settings):
    """Learning-rate schedule"""

    sched: Schedule = field(default=DefaultStr("cosine"), metadata=FOR_SCHEDULE)  # type: ignore[arg-type]
    """The learning-rate schedule after the warm-up. If you pass in an optimizer of your own, the default is
    constant."""
    warmup_epochs: float = field(default=0.0, metadata=FOR_SCHEDULE)
    """Length of the linear warm-up."""
    warmup_steps: int | None = field(default=None, metadata=FOR_SCHEDULE | {"alternative_to": ["warmup_epochs"]})
    """Length of the warm-up in steps. Overrides --warmup-epochs."""
    warmup_lr: float = field(default=0.0, metadata=FOR_SCHEDULE)
    """The learning rate at which the warm-up begins."""
    min_lr: float = field(default=0.0, metadata=FOR_SCHEDULE)
    """The learning rate at which the cosine or linear schedule ends, and a floor for the other schedules."""
    decay_epochs: float | None = field(default=None, metadata=FOR_SCHEDULE | {"belongs_to": "sched"})
    """For step: the epochs between decays."""
    decay_milestones: list[float] | None = field(default=None, metadata=FOR_SCHEDULE | {"belongs_to": "sched"})
    """For multistep: the epochs after which the rate decays."""
    milestone_steps: list[int] | None = field(
        default=None, metadata=FOR_SCHEDULE | {"alternative_to": ["decay_milestones"], "belongs_to": "sched"}
    )
    """For multistep: the steps after which the rate decays. Overrides --decay-milestones."""
    decay_rate: list[float] = field(default_factory=lambda: [0.1], metadata=FOR_SCHEDULE | {"belongs_to": "sched"})
    """The factor of a decay; or, for multistep, one for each milestone."""
    plateau_patience: int = field(default=2, metadata=FOR_SCHEDULE | {"belongs_to": "sched"})
    """For plateau: the rate decays after more than this many evaluations in a row with no new best."""
    decay_fraction: float = field(default=0.1, metadata=FOR_SCHEDULE | {"belongs_to": "sched"})
    """For wsd: the last share of the steps, over which the rate falls linearly to --min-lr."""
    scheduler_interval: Literal["step", "epoch"] | None = None
    """For a torch scheduler that you pass in or build: whether it is stepped after every step or after every epoch. The
    default is step, and a schedule that seems to be written in epochs is then refused."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("warmup_epochs warmup_steps warmup_lr min_lr plateau_patience", lambda n: n >= 0, "at least 0")
        self.require("decay_fraction", lambda share: 0 < share <= 1, "above 0 and at most 1")
        self.require("decay_epochs", lambda value: value > 0, "above 0")
        milestones = self.milestone_steps or self.decay_milestones or []
        if self.sched == "step" and not self.decay_epochs:
            raise UsageError("--sched step needs --decay-epochs.")
        if self.sched == "multistep" and not milestones:
            raise UsageError("--sched multistep needs --decay-milestones or --milestone-steps.")
        if self.sched != "step":
            self.require("decay_epochs", lambda _: False, "unset unless --sched is step")
        if self.sched != "multistep":
            self.require("decay_milestones milestone_steps", lambda _: False, "unset unless --sched is multistep")
        self.require(
            "decay_rate",
            lambda rates: len(rates) in (1, len(milestones) or 1) and min(rates) >= 0,
            "one factor of at least 0, or one for each milestone",
        )

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        decays_in_steps = self.sched in ("step", "multistep", "plateau")
        yield from self.changed_without("decay_rate", decays_in_steps, "--sched step, multistep or plateau")
        yield from self.changed_without("plateau_patience", self.sched == "plateau", "--sched plateau")
        yield from self.changed_without("decay_fraction", self.sched == "wsd", "--sched wsd")
        warms_up = self.warmup_epochs or self.warmup_steps or self.sched == "onecycle"
        yield from self.changed_without("warmup_lr", warms_up, "a warm-up")
        yield from self.changed_without("min_lr", self.sched != "constant", "a schedule that decays")
        yield from self.overridden("warmup_epochs", by="warmup_steps")
        yield from self.overridden("decay_milestones", by="milestone_steps")


@dataclass(kw_only=True)
class DeviceSettings(Settings):
    """Device and speed"""

    device: Literal["auto", "cpu", "cuda", "mps"] = field(default="auto", metadata=MAY_CHANGE | TRAINING_ONLY)
    """The kind of device. CUDA_VISIBLE_DEVICES chooses among GPUs."""
    least_used_gpu: bool = field(default=False, metadata=MAY_CHANGE | TRAINING_ONLY)
    """For one process on a shared machine: take the GPU with the least memory in use."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] | None = None
    """The default is the launcher's mixed precision, or else fp32. auto also follows the launcher, and otherwise takes
    the fastest precision that the device has natively."""
    channels_last: bool | None = field(default=None, metadata=MAY_CHANGE)
    """Use the channels-last memory format for weights and images. By default it is on for models that are given by
    name, and off for your own."""
    compile: bool | CompileMode = field(default=False, metadata=MAY_CHANGE | TRAINING_ONLY)
    """Run the models and the loss through torch.compile in training. It may name a mode: reduce-overhead adds CUDA
    graphs."""
    grad_checkpointing: bool = field(default=False, metadata=MAY_CHANGE | TRAINING_ONLY)
    """Save memory in models of timm and transformers by computing activations again. The run stays the same."""
    tf32: bool | None = None
    """Let a GPU's float32 products and convolutions round their inputs to TF32. By default torch's switches are left
    as they are, which allows it for convolutions only."""
    deterministic: bool = field(default=False, metadata=MAY_CHANGE)
    """Use repeatable kernels only, which a GPU needs to resume bit for bit."""
    bitwise: bool = False
    """The same bits on any number of ranks, for the same --micro-batch-size, kind of device and versions. It implies
    --deterministic, and each rank uses one CPU thread."""
    shard: bool = field(default=False, metadata=MAY_CHANGE | TRAINING_ONLY)
    """Use FSDP2 to split the weights, the gradients, the optimizer's state and the EMA over the ranks. The run is the
    same up to rounding."""
    shard_group: int | Literal["node"] | None = field(default=None, metadata=MAY_CHANGE | TRAINING_ONLY)
    """With --shard, split within groups of this many consecutive ranks, or within each node. Groups are replicas."""
    init_on_meta: bool = False
    """Build the models on the meta device, where weights take no memory, and then initialise them one block at a
    time."""
    sync_bn: bool = field(default=False, metadata=TRAINING_ONLY)
    """Pool BatchNorm's statistics over the GPUs."""
    sync_bn_group: int | None = field(default=None, metadata=TRAINING_ONLY)
    """With --sync-bn, pool the statistics only within groups of this many consecutive ranks."""
    workers: int | None = field(default=None, metadata=MAY_CHANGE | PER_NODE | TRAINING_ONLY)
    """Data loader processes for each rank. The default follows from the free cores for image files, and is 0 for other
    data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("workers", lambda count: count >= 0, "at least 0")
        self.require("sync_bn_group", lambda size: size >= 1 and self.sync_bn, "at least 1, and needs --sync-bn")
        if self.bitwise and self.sync_bn:
            raise UsageError(
                "--bitwise cannot be used with --sync-bn, whose statistics depend on the number of ranks. Remove one."
            )
        if self.bitwise and self.compile:
            raise UsageError(
                "--bitwise cannot be used with --compile, which chooses its kernels by timing them and by the shapes "
                "that each rank has seen. Remove one."
            )
        self.deterministic = self.deterministic or self.bitwise
        if self.shard and (self.bitwise or self.compile):
            other = "--bitwise, which sums whole gradients in a fixed order" if self.bitwise else "--compile"
            raise UsageError(f"--shard cannot be used with {other}. Remove one.")

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        yield from self.changed_without("shard_group", self.shard, "--shard")


@dataclass(kw_only=True)
class TrainerSettings(
    RunSettings,
    BatchSettings,
    OptimizerSettings,
    ScheduleSettings,
    DeviceSettings,
    StartSettings,
    FaultSettings,
    CacheSettings,
):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("min_lr warmup_lr", lambda rate: rate <= self.peak_lr, f"at most --lr, {self.peak_lr}")
        self.require("micro_batch_size", lambda size: size != "auto" or not self.shard, "a number with --shard")
        self.require("fork", lambda _: not self.quick, "unset with --quick")
        if self.compile and "activations" in (self.watch or ()):
            raise UsageError("--watch activations would have the models compiled anew. Remove it, or --compile.")
        if self.restart and is_url(self.output):
            raise UsageError("--restart cannot move a run in a store. Remove it, and give another --output if need be.")
        for name in "output", "fork", "initial_checkpoint":
            check_url(getattr(self, name) or "", flag(name))

    def refuse_epochs(self, reason: str, has_steps: bool) -> None:
        if not has_steps:
            raise UsageError(f"The run has no epochs, as {reason}. Give --steps, and --eval-every.")
        if self.scheduler_interval == "epoch":
            raise UsageError(f"--scheduler-interval is epoch, and the run has none, as {reason}. Schedule it in steps.")
        in_steps = {"warmup_epochs": "--warmup-steps", "decay_milestones": "--milestone-steps"}
        for name, remedy in (in_steps | {"decay_epochs": "--sched multistep with --milestone-steps"}).items():
            is_overridden = self.warmup_steps is not None if name == "warmup_epochs" else bool(self.milestone_steps)
            if getattr(self, name) and not is_overridden:
                raise UsageError(f"{flag(name)} counts epochs, and the run has none, as {reason}. Use {remedy}.")

    @property
    def memory_is_short(self) -> bool:
        return self.shard or self.micro_batch_size == "auto"
