"""Support for shared machines: ranks that SLURM started, and choosing a GPU that others use least."""

import math
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from trainer.core.errors import UsageError

_INTERACTIVE_PROGRAM = re.compile(r"-?((ba|da|z|k|c|tc|fi)?sh|i?python[\d.]*)")


def set_ranks_from_slurm() -> None:
    """Under `srun python train.py` with several tasks, set the environment variables that torchrun would set."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))  # Unlike SLURM_NTASKS, it is not set in the batch script itself.
    if tasks == 1 or "RANK" in env or _was_started_by_hand():
        return
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = _output_lines("scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"])[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))  # Jobs may share a node.
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(tasks))
    env["LOCAL_WORLD_SIZE"] = str(_tasks_on_this_node())


def tasks_are_ranks() -> bool:
    """Whether srun started each rank, and not a launcher that then started several."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    return tasks != "1" and tasks == os.environ.get("WORLD_SIZE")


def cores_per_task() -> int:
    """How many cores Slurm has allotted to each task, whether or not it has bound the task to them."""
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(cores)
    return int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1) // _tasks_on_this_node()


def _tasks_on_this_node() -> int:
    env = os.environ
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "")):  # as in 8(x2),4
        counts += [int(tasks)] * int(nodes or 1)
    if counts and "SLURM_NODEID" in env:
        return counts[int(env["SLURM_NODEID"])]
    return math.ceil(int(env["SLURM_STEP_NUM_TASKS"]) / int(env.get("SLURM_STEP_NUM_NODES", 1)))


def _was_started_by_hand() -> bool:
    """Whether this command was typed at a prompt inside `srun --pty`, so that the step's other tasks do not run it.

    The environment cannot tell: `srun --pty python train.py`, and an `srun` typed at that prompt, set the same
    variables, but both do run the command in every task.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    with suppress(psutil.Error):
        for process in psutil.Process(), *psutil.Process().parents():
            if _is_prompt(process.cmdline()):
                return True
            if str(process.pid) == os.environ.get("SLURM_TASK_PID"):
                return False
    return True  # The process has left its task, as one under tmux does.


def _is_prompt(command: list[str]) -> bool:
    """Whether this is a shell or a Python that was given nothing to run."""
    if len(command) > 1 and Path(command[1]).name.startswith("ipython"):  # IPython runs as `python ipython`.
        command = command[1:]
    if not command or not _INTERACTIVE_PROGRAM.fullmatch(Path(command[0]).name):
        return False
    # Every word must be an option, or the name of bash's start-up file.
    return all(word.startswith("-") or before in ("--rcfile", "--init-file") for before, word in pairwise(command))


def least_used(uuids: Sequence[object]) -> int:
    """The index in `uuids` of the GPU with the least memory in use.

    This asks nvidia-smi, because torch would open a CUDA context, and so take memory, on every GPU.
    """
    lines = _output_lines("nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
    rows = [line.split(",") for line in lines]
    used = {uuid.removeprefix("GPU-"): int(memory) for uuid, memory in rows if memory.strip().isdigit()}
    if not used.keys() >= set(map(str, uuids)):
        raise UsageError("nvidia-smi does not give the memory of these GPUs. Choose one with CUDA_VISIBLE_DEVICES.")
    return min(range(len(uuids)), key=lambda index: used[str(uuids[index])])


def _output_lines(*command: str) -> list[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(f"`{' '.join(command)}` failed: {error}") from error
