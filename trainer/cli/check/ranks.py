"""Running a function on fresh CPU ranks."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from trainer.core.errors import TrainerError, UsageError


class RanksFailedError(TrainerError):
    """A rank raised, died or hung. The message is its traceback, or says which."""


def run_ranks(ranks: int, work: Callable[[], Any], timeout: float | None = None) -> list[Any]:
    """Each rank's result. The processes are new, so nothing is left in them from an earlier run."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    # So the imports are paid for once.
    context.set_forkserver_preload(["trainer.cli.check.probe", "trainer.tasks.vision.classifier", "sklearn.datasets"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes, pending = [], {}
    results: list[Any] = [None] * ranks
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank, args=(work, rank, ranks, store.port, theirs)))
            processes[-1].start()
            theirs.close()
            pending[ours] = rank
        began = time.monotonic()
        while pending:
            ready: list[Any] = wait(pending, None if timeout is None else max(0, began + timeout - time.monotonic()))
            if not ready:
                raise RanksFailedError("The ranks hung: one of them waits in a collective that the other never calls.")
            rank = pending.pop(ready[0])
            try:
                results[rank] = ready[0].recv()
            except EOFError:
                raise RanksFailedError(f"Rank {rank} died.") from None
            if isinstance(result := results[rank], TrainerError):
                raise result
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(work: Callable[[], Any], rank: int, ranks: int, port: int, parent: Connection) -> None:
    if ranks > 1:  # as torchrun would set them
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # Loader workers then start as they do in a real run.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        parent.send(work())
    except UsageError as error:
        parent.send(error)
    except Exception:
        parent.send(RanksFailedError(traceback.format_exc()))
    # Leaving now would break a collective that another rank is still in, so wait to be ended.
    if starter := multiprocessing.parent_process():
        starter.join()
