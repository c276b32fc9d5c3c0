"""Shared machines: ranks that SLURM started, and GPUs that others are using."""

import os
import subprocess
from collections.abc import Sequence

from trainer.errors import UsageError


def adopt_slurm_ranks() -> None:
    """Under `srun python train.py` with several tasks, set the variables that torchrun would have."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))  # Unlike SLURM_NTASKS, it is not set in the batch script itself.
    if tasks == 1 or "RANK" in env:
        return
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = _ask("scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"])[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))  # Jobs may share a node.
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(tasks))
    env["LOCAL_WORLD_SIZE"] = str(-(-tasks // int(env["SLURM_STEP_NUM_NODES"])))


def least_used(uuids: Sequence[object]) -> int:
    """The place, among these GPUs, of the one with the least memory in use.

    Asking torch would open a context, and so take memory, on every one of them.
    """
    rows = [
        row.split(",") for row in _ask("nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
    ]
    used = {uuid.removeprefix("GPU-"): int(memory) for uuid, memory in rows if memory.strip().isdigit()}
    if not used.keys() >= set(map(str, uuids)):
        raise UsageError("nvidia-smi does not give the memory of these GPUs. Choose one with CUDA_VISIBLE_DEVICES.")
    return min(range(len(uuids)), key=lambda place: used[str(uuids[place])])


def _ask(*command: str) -> list[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(f"`{' '.join(command)}` failed: {error}") from error
