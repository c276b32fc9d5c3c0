"""Creating the Accelerator, and reading what the launcher asked for: ranks, precision and cores."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import is_initialized
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    TorchDynamoPlugin,
    parse_flag_from_env,
    patch_environment,
)

from trainer.core.devices import fastest_precision
from trainer.core.errors import UsageError
from trainer.launch.cluster import cores_per_task, least_used, set_ranks_from_slurm, tasks_are_ranks
from trainer.launch.lifetime import follow_launcher, has_launcher
from trainer.launch.rendezvous import join_ranks, show_one_traceback
from trainer.libraries.accelerate_internals import process_state

_PRECISIONS = "fp32", "fp64", "bf16", "fp16"
# The Trainer would silently ignore these settings. Each maps to the end of its error message.
_UNSUPPORTED_LAUNCHER_SETTINGS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed, which is not supported. Use launch_configs/sharded.yaml.",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config. To replicate shards, use --shard-group instead.",
    "FSDP_OFFLOAD_PARAMS": "weights that are offloaded to the CPU, which is not supported. Set it to false.",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM, which is not supported. Use launch_configs/multi_gpu.yaml.",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient accumulation. Use --grad-accum-steps instead.",
}


@dataclass
class _DDPKwargs(DistributedDataParallelKwargs):
    init_sync: bool = True
    """The ranks share their weights already. Writing them again would spoil a graph that came with the first batch."""


class OwnAccelerator(Accelerator):
    """Accelerate keeps one precision for the whole process. This one has its own, beside a user's or another task's."""

    def __init__(self, precision: str, cpu: bool) -> None:
        self._is_on_cpu = cpu
        self.use_precision(precision)

    def use_precision(self, precision: str) -> None:
        """Call it before anything has been prepared, and outside `as_current`."""
        mixed = precision if precision in ("bf16", "fp16") else "no"
        # A weight that was first cast under `no_grad` would stay in autocast's cache, and get no gradient.
        handlers = [AutocastKwargs(cache_enabled=False)]
        # The Trainer shards, also on a CPU, where Accelerate does not. With a dynamo backend, Accelerate would turn
        # TF32 on, and compile outside DDP.
        with _as_process_state({}) as state, patch_environment(accelerate_use_fsdp="false"):
            try:
                super().__init__(
                    mixed_precision=mixed, cpu=self._is_on_cpu, dynamo_backend="no", kwargs_handlers=handlers
                )
                self.ddp_handler = _DDPKwargs(gradient_as_bucket_view=True, init_sync=False)
            except ValueError as error:
                raise UsageError(f"Accelerate cannot run in {precision} here: {error}") from error
            self.state.__dict__ = dict(state)
        if mixed == "fp16" and self.device.type == "cpu":  # Accelerate would run it as fp32.
            self.scaler, self.native_amp = torch.amp.GradScaler("cpu"), True

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Accelerate's own functions, and libraries that use them, see this one's state. Such blocks may nest."""
        with _as_process_state(vars(self.state)):
            yield

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Without a scaler, Accelerate would only divide the loss by its count of micro-batches, which is 1."""
        if self.scaler is None:
            loss.backward(**options)
        else:
            super().backward(loss, **options)

    @contextmanager
    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> Iterator[None]:
        with self.as_current(), super().autocast(autocast_handler):
            yield


@contextmanager
def _as_process_state(state: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The ranks and the device are kept apart from this, in `PartialState`, and stay as they are."""
    shared = process_state()
    before = dict(shared)
    shared.clear()
    shared.update(state)
    try:
        yield shared
    finally:
        if before:
            shared.clear()
            shared.update(before)


def create_accelerator(device: str, least_used_gpu: bool = False, precision: str | None = None) -> OwnAccelerator:
    """An Accelerator on the kind of device named, with as many ranks as were launched."""
    for variable, explanation in _UNSUPPORTED_LAUNCHER_SETTINGS.items():
        if os.environ.get(variable, "no").lower() not in ("no", "false", "0", "1"):
            raise UsageError(f"The launcher ({variable}) asks for {explanation}")
    if device not in ("auto", "cpu") and not torch.get_device_module(device).is_available():
        raise UsageError(f"--device is {device}, but torch finds no such device. Use --device auto or cpu.")
    if is_initialized() and device not in ("auto", PartialState().device.type):
        raise UsageError(
            f"--device is {device}, but Accelerate already runs this process on {PartialState().device.type} "
            "and cannot change that. Start a new process, or restart the notebook."
        )
    if "FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ:
        # The launcher's default has transformers read weights on a node's first rank only, for Accelerate to send on.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    follow_launcher()
    set_ranks_from_slurm()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if device == "mps" and ranks > 1:
        raise UsageError(
            f"--device is mps, which cannot run the {ranks} ranks launched. Launch one, or use --device cpu."
        )
    # Unless told `cpu=True`, CPU ranks each believe that they are alone. MPS has no collectives, so it serves one rank.
    found = torch.accelerator.current_accelerator(check_available=True)
    cpu = device == "cpu" or found is None or (found.type == "mps" and ranks > 1)
    cpu |= parse_flag_from_env("ACCELERATE_USE_CPU")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.accelerator.device_count()
    if not cpu and local_ranks > max(1, gpus):
        raise UsageError(
            f"{local_ranks} ranks were launched on a machine with {gpus} GPUs. Launch fewer, or use --device cpu."
        )
    has_peers = ranks > 1 and os.environ.keys() >= {"RANK", "MASTER_ADDR"}
    if has_peers and not is_initialized() and not dist.is_initialized():
        join_ranks("gloo" if cpu or not found else dist.get_default_backend_for_device(found))
    accelerator = OwnAccelerator(choose_precision(precision, PartialState(cpu=cpu).device), cpu)
    if device not in ("auto", accelerator.device.type):
        raise UsageError(f"--device is {device}, but the launcher chose {accelerator.device.type}.")
    check_ranks(accelerator)
    if accelerator.num_processes > 1:
        show_one_traceback()
    if least_used_gpu:
        if accelerator.device.type != "cuda" or accelerator.use_distributed:
            raise UsageError("--least-used-gpu is for one process on a machine with GPUs. Remove it.")
        torch.cuda.set_device(least_used([torch.cuda.get_device_properties(n).uuid for n in range(gpus)]))
    return accelerator


def check_ranks(accelerator: Accelerator) -> None:
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise UsageError(
            f"WORLD_SIZE is {launched}, but Accelerate sees {accelerator.num_processes} process. Launch with "
            "accelerate or torchrun, and on CPU ranks create any Accelerator of your own with cpu=True."
        )


def cpu_ranks_were_asked_for() -> bool:
    """Whether this looks like `accelerate launch --cpu --num_processes N`, which starts one process."""
    return "MASTER_ADDR" in os.environ and parse_flag_from_env("ACCELERATE_USE_CPU")


def launcher_sharding() -> dict[str, Any]:
    """The settings that a launch config for FSDP2 switches on."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return {}
    if os.environ.get("FSDP_VERSION") != "2":
        raise UsageError(
            "The launcher (ACCELERATE_USE_FSDP) asks for FSDP1, which is not supported. Set fsdp_version: 2, as "
            "launch_configs/sharded.yaml does."
        )
    return {"shard": True} | (
        {"grad_checkpointing": True} if parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING") else {}
    )


def launcher_compiling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A launcher's dynamo backend switches --compile on, in the launcher's mode unless the flag names one."""
    launcher = TorchDynamoPlugin()
    if launcher.backend == "NO":
        return {}
    for name in "bitwise", "shard":
        if settings[name]:
            raise UsageError(f"The launcher asks for a dynamo backend, which cannot be used with --{name}. Remove one.")
    return {"compile": launcher.mode} if settings["compile"] in (True, False) else {}


def launcher_block_classes() -> list[str]:
    """The classes that a launch config names as the blocks to shard."""
    return os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()


def choose_precision(asked: str | None, device: torch.device) -> str:
    name = (
        launcher_precision() or (fastest_precision(device) if asked else "fp32") if asked in (None, "auto") else asked
    )
    if name not in _PRECISIONS:
        raise UsageError(f"The launcher asks for {name}. Use one of {', '.join(_PRECISIONS)}.")
    if name == "fp64" and device.type == "mps":
        raise UsageError("MPS has no float64. Use --device cpu with --precision fp64.")
    return name


def launcher_precision() -> str | None:
    name = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    return None if name == "no" else name  # The launcher says "no" when nothing was asked for, too.


def cores_per_rank() -> int:
    """This rank's share of the node's cores. A rank that is bound to cores of its own has all of those."""
    if tasks_are_ranks():
        share = cores_per_task()
    else:
        # A launcher may bind each rank to some of its own cores, as `torchrun --numa-binding` does.
        node_cores = max(_usable_cores(0), _usable_cores(os.getppid()) if has_launcher() else 0)
        share = node_cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share, _usable_cores(0)))


def _usable_cores(pid: int) -> int:
    return len(os.sched_getaffinity(pid)) if sys.platform == "linux" else os.cpu_count() or 1
