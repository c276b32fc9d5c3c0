"""SLURM's ranks, groups of ranks and the least-used GPU. Scripts stand in for scontrol and nvidia-smi."""

import os
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from processes import on_ranks
from toys import assert_near, fit, last_weights

from trainer import UsageError
from trainer.distributed import rank_group
from trainer.launch.cluster import least_used


def program(name, output):
    """Returns a PATH that finds it."""
    Path(name).write_text(f"#!/bin/sh\nprintf '{output}'\n")
    Path(name).chmod(0o755)
    return f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"


def train_under_srun(port):
    rank = os.environ["RANK"]
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE":
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="1")
    os.environ.update(SLURM_STEP_NODELIST="node[1-2]", SLURM_JOB_ID="7", MASTER_PORT=str(port))
    return fit(precision="fp64").accelerator.num_processes


def test_tasks_that_srun_starts_become_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert on_ranks(2, train_under_srun, port, env={"PATH": program("scontrol", "127.0.0.1\\n")}) == [2, 2]
    fit(output="alone", precision="fp64", grad_accum_steps=2)
    assert_near(last_weights(), last_weights("alone"))


def sum_in_group(size):
    accelerator = Accelerator(cpu=True)
    total = torch.tensor(accelerator.process_index)
    dist.all_reduce(total, group=rank_group(accelerator, size))
    return total.item()


def test_groups_of_ranks():
    assert on_ranks(4, sum_in_group, 2) == [1, 1, 5, 5]
    with pytest.raises(UsageError, match="groups of 3"):
        fit(sync_bn=True, sync_bn_group=3)


def test_the_least_used_of_the_visible_gpus_is_chosen(monkeypatch):
    monkeypatch.setenv("PATH", program("nvidia-smi", "GPU-a, 900\\nGPU-b, 0\\nGPU-c, 40\\nGPU-d, [N/A]\\n"))
    assert least_used(["a", "c"]) == 1
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES"):
        least_used(["d"])
    with pytest.raises(UsageError, match="machine with GPUs"):
        fit(least_used_gpu=True)
