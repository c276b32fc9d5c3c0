"""SLURM's ranks, cores, networks, groups of ranks and GPUs. Scripts stand in for scontrol and nvidia-smi."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from processes import ROOT, TIMEOUT, on_ranks
from toys import assert_near, fit, last_weights

from trainer import UsageError
from trainer.core import console
from trainer.core.distributed import rank_group
from trainer.launch.accelerator import create_accelerator
from trainer.launch.cluster import least_used, set_ranks_from_slurm
from trainer.tasks.vision.loaders import default_workers

# As Slurm 22.05.8 sets them in task 0 of `srun -n2`. With --pty, it adds SLURM_PTY_PORT.
SRUN = {
    "SLURM_CPUS_ON_NODE": "2",
    "SLURM_JOB_ID": "2",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "MASTER_ADDR": "127.0.0.1",  # This one is ours, and saves asking scontrol.
}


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


@pytest.mark.parametrize(
    ("task", "typed", "ranks"),
    [
        ("bash", "PYTHON ranks.py", 1),
        ("bash --norc", "sh -c 'PYTHON ranks.py'", 1),
        ("PYTHON", "import ranks", 1),
        ("PYTHON ranks.py", "", 2),
        ("bash -c 'PYTHON ranks.py; true'", "", 2),
        ("bash", "sh -c 'SLURM_TASK_PID=$$ exec PYTHON ranks.py'", 2),  # as an srun typed at the prompt starts it
    ],
)
def test_a_command_typed_inside_srun_pty_is_one_process(task, typed, ranks):
    Path("ranks.py").write_text(
        "import os\nfrom trainer.launch.cluster import set_ranks_from_slurm\n"
        "set_ranks_from_slurm()\nprint(os.environ.get('WORLD_SIZE', 1))"
    )
    srun = f"SLURM_TASK_PID=$$ exec {task}".replace("PYTHON", sys.executable)
    environment = os.environ | SRUN | {"SLURM_PTY_PORT": "39879", "PYTHONPATH": str(ROOT)}
    typed = typed.replace("PYTHON", sys.executable)
    ended = subprocess.run(srun, shell=True, input=typed, env=environment, capture_output=True, text=True)
    assert ended.stdout == f"{ranks}\n", ended.stderr


def join_once_rank_0_has_said_that_it_waits():
    console._QUIET_WAIT_SECONDS = 0.2
    if os.environ["RANK"] == "0":
        sys.stderr = open("said", "w")  # noqa: SIM115 (It lasts as long as the process.)
    else:
        wait_for_text("said")
    return create_accelerator("cpu").num_processes


def wait_for_text(file):
    deadline = time.monotonic() + TIMEOUT
    while not (Path(file).exists() and Path(file).read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return Path(file).read_text()


def test_a_rank_says_that_it_waits_for_the_others():
    assert on_ranks(2, join_once_rank_0_has_said_that_it_waits) == [2, 2]
    assert Path("said").read_text().startswith("Rank 0 of 2 is waiting for the other ranks to start, at 127.0.0.1:")


def workers_with_cores(own, launchers):
    os.sched_getaffinity = lambda pid: set(range(launchers if pid else own))
    set_ranks_from_slurm()
    return default_workers(torch.device("cuda"))


EIGHT_TASKS = SRUN | {"SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": 8, "SLURM_CPUS_ON_NODE": 96}
UNEVEN_NODES = {"SLURM_STEP_NUM_TASKS": 20, "SLURM_STEP_NUM_NODES": 3, "SLURM_STEP_TASKS_PER_NODE": "4,8(x2)"}
EIGHT_RANKS = {"TORCHELASTIC_RUN_ID": "a", "RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux binds processes to cores.")
@pytest.mark.parametrize(
    ("variables", "own", "launchers"),
    [
        (EIGHT_TASKS | {"SLURM_CPUS_PER_TASK": 12}, 12, 128),
        (EIGHT_TASKS | {"SLURM_CPUS_PER_TASK": 12}, 128, 128),
        (EIGHT_TASKS, 12, 128),
        (EIGHT_TASKS | UNEVEN_NODES | {"SLURM_NODEID": 2}, 96, 128),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_CPUS_PER_TASK": 96} | EIGHT_RANKS, 96, 96),
        (EIGHT_RANKS, 12, 96),
    ],
    ids=["bound tasks", "unbound tasks", "no -c", "uneven nodes", "a launcher in a task", "a launcher that binds"],
)
def test_a_rank_with_12_cores_has_11_workers(variables, own, launchers):
    assert on_ranks(1, workers_with_cores, own, launchers, env=variables) == [11]


def train_where_mps_exists():
    torch.mps.is_available = lambda: True
    with pytest.raises(UsageError, match="cannot run the 2 ranks"):
        fit(device="mps")
    accelerator = fit().accelerator
    return accelerator.device.type, accelerator.num_processes


def test_two_ranks_use_the_cpu_where_mps_exists():
    assert on_ranks(2, train_where_mps_exists) == [("cpu", 2)] * 2


def join_after_an_nccl_timeout():
    """Returns whether the key is there as the process group is made, which is when NCCL begins to look for it."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set("exception_dump", "0")
    found = []
    init_process_group = dist.init_process_group

    def look_first(*arguments, **keywords):
        found.append(store.check(["exception_dump"]))
        init_process_group(*arguments, **keywords)

    dist.init_process_group = look_first
    create_accelerator("cpu")
    dist.barrier()  # A rank that left at once would break the connections that the others are still making.
    return found


def test_a_restart_does_not_meet_the_key_that_an_nccl_timeout_left():
    assert on_ranks(3, join_after_an_nccl_timeout) == [[False]] * 3


def can_make_nodes():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    return subprocess.run(["unshare", "--net", "--uts", "ip", "link", "add", "type", "veth"]).returncode == 0


def become_a_node(rank):
    """Move to new namespaces, with a host name that leads to the loopback and a cable to the other rank's node."""
    new_network_and_host_name = 0x40000000 | 0x04000000
    assert ctypes.CDLL(None).unshare(new_network_and_host_name) == 0
    socket.sethostname("localhost")
    if rank == 0:
        commands = [f"link add cable0 type veth peer name cable1 netns {wait_for_text('pid')}"]
    else:
        Path("pid").write_text(str(os.getpid()))
        wait_for_text("ready0")
        commands = []
    commands += ["link set lo up", f"address add 10.0.0.{rank + 1}/24 dev cable{rank}", f"link set cable{rank} up"]
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
    Path(f"ready{rank}").write_text("yes")
    wait_for_text("ready1")
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ.update(MASTER_ADDR="10.0.0.1" if rank else "localhost", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def train_on_a_node(own_group):
    rank = int(os.environ["RANK"])
    become_a_node(rank)
    if own_group:  # It stands for NCCL, which finds the interface by itself.
        os.environ["GLOO_SOCKET_IFNAME"] = f"cable{rank}"
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
    return fit(hang_timeout=60).progress.step


@pytest.mark.parametrize("own_group", [False, True])
def test_nodes_whose_host_name_leads_to_the_loopback_find_each_other(own_group):
    if not can_make_nodes():
        pytest.skip("It needs iproute2, and the right to make network namespaces.")
    assert on_ranks(2, train_on_a_node, own_group) == [10, 10]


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
