"""For --micro-batch-size auto: finding how many micro-batches each rank must take for one of them to fit in memory."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from trainer.core.containers import named_leaves
from trainer.core.distributed import gather_objects
from trainer.core.errors import OutOfMemory, UsageError, is_beyond_kernels, is_out_of_memory
from trainer.core.memory import limited_memory
from trainer.core.seeding import keep_generators
from trainer.launch.command import release_free_memory
from trainer.models.buffers import Buffers
from trainer.models.preparing import sync_batchnorm_layers

Loaded = TypeVar("Loaded")
_HEADROOM = 0.1  # of the free memory, for fragmentation and for batches that are larger than the first


def find_accumulation(
    accelerator: Accelerator,
    models: Iterable[nn.Module],
    most: int,
    load: Callable[[int], Loaded],
    run: Callable[[Loaded], None],
) -> int:
    """The fewest micro-batches for each rank, up to `most`, with which every rank's forward and backward pass fits.

    `load` gives one micro-batch for such a count, and `run` makes both passes. The ranks try on their own, so one that
    fails keeps none waiting.
    """
    models = list(models)
    if accelerator.num_processes > 1 and sync_batchnorm_layers(models):
        raise UsageError(
            "--micro-batch-size auto tries the model on each rank alone, and its SyncBatchNorm layers would wait for "
            "the others. Give a number; `trainer bench` shows which sizes fit."
        )
    device = accelerator.device
    buffers = Buffers(models)

    def fits(count: int) -> bool:
        try:
            batch = load(count)
            # A rank holds all of a step's batches, and the next ones. The reserve is never written to.
            batches = 2 * count * sum(getattr(leaf, "nbytes", 0) for _, leaf in named_leaves(batch, ""))
            reserve = torch.empty(reserved + batches, dtype=torch.uint8, device=device)
            with buffers.preserved():
                run(batch)
            del reserve
        except Exception as error:
            # What a kernel refuses at the smallest size has another cause, which its own error names.
            if not (is_out_of_memory(error) or (is_beyond_kernels(error) and count < most)):
                raise
            return False
        finally:
            for model in models:
                model.zero_grad()
        return True

    def fits_afresh(count: int) -> bool:
        result = fits(count)
        gc.collect()
        torch.cuda.empty_cache()
        release_free_memory()
        return result

    with limited_memory(device) as free, keep_generators(device), torch.compiler.set_stance("force_eager"):
        reserved = int(_HEADROOM * free) + _bytes_needed_later(models, device)
        too_few, enough = 0, 1
        while too_few < most and not fits_afresh(enough):
            too_few, enough = enough, min(2 * enough, most)
        own = bisect_left(range(enough), True, min(too_few + 1, enough), key=fits_afresh) if too_few < most else None
    counts: list[Any] = gather_objects(accelerator, own)
    if None in counts:
        raise OutOfMemory(
            "--micro-batch-size auto finds no size that fits in memory and leaves room for the optimizer's state. Try "
            "--grad-checkpointing, --precision bf16 or --shard. That room is estimated, so a small size may yet fit."
        )
    return max(counts)


def _bytes_needed_later(models: list[nn.Module], device: torch.device) -> int:
    """Beyond a first pass: Adam's two moments, the gradients' sum, and the optimizer's temporaries.

    On a CPU, a checkpoint's copy of the weights, the EMA and the moments shares the same memory.
    """
    weights = [weight for model in models for weight in model.parameters()]
    learned = sum(weight.nbytes for weight in weights if weight.requires_grad)
    return 4 * learned + (2 * learned + 2 * sum(weight.nbytes for weight in weights) if device.type == "cpu" else 0)
