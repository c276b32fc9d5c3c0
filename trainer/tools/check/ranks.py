"""Running a function on fresh CPU ranks."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from trainer.core.errors import TrainerError, UsageError

_PRELOAD = "trainer.tools.check.probe", "trainer.tasks.vision.classifier", "sklearn.datasets"


class RanksFailedError(TrainerError):
    """A rank raised, died or hung. The message is its traceback, or says which."""


@contextmanager
def started_ranks(works: Sequence[Callable[[], None]], preload: Sequence[str]) -> Iterator[list[BaseProcess]]:
    """Start a process for each function, with the variables and the store that torchrun gives a rank.

    The processes are forked from a server that has imported `preload`, and are killed when the block ends.
    """
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(list(preload))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes = []
    try:
        for rank, work in enumerate(works):
            process = context.Process(target=_become_rank, args=(work, rank, len(works), store.port))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def without_main_module() -> Iterator[None]:
    """A new process would import it, and so run a script that has no `if __name__ == "__main__"`."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _become_rank(work: Callable[[], None], rank: int, ranks: int, port: int) -> None:
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # Loader workers then start as they do in a real run.
    gc.freeze()  # A collection would otherwise visit, and so copy, every object that the server has imported.
    work()


def run_ranks(ranks: int, work: Callable[[], Any], timeout: float | None = None) -> list[Any]:
    """Each rank's result. The processes are new, so nothing is left in them from an earlier run."""
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(ranks)]
    pending = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
    results: list[Any] = [None] * ranks
    with started_ranks([partial(_send_result, work, sender) for _, sender in pipes], _PRELOAD):
        for _, sender in pipes:
            sender.close()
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


def _send_result(work: Callable[[], Any], parent: Connection) -> None:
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
