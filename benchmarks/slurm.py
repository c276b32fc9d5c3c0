"""A real Slurm takes launch_configs/slurm.sbatch through a time limit, a requeue and the finish.

sudo python benchmarks/slurm.py

The result must equal an unbroken run bit for bit. It needs Linux, root, and Debian's slurmctld, slurmd, slurm-client,
munge and iproute2. The cluster is this one machine. It has its own configuration, key and state in a temporary folder,
and its own network namespace, in which there is only the loopback.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS = """digits --img-size 16 --batch-size 64 --micro-batch-size 16 --model-ema --mixup 0.2 --workers 0 --device cpu
--steps 400 --log-every 1 --eval-every 100"""
JOB_MINUTES = 30
TIMEOUT = 900

CONFIGURATION = """
ClusterName=benchmark
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for cred_expire seconds.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=2
{node} NodeAddr=127.0.0.1
PartitionName=all Nodes=localhost Default=YES MaxTime=INFINITE
"""


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=TIMEOUT).stdout.strip()


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {TIMEOUT} seconds for {what}.")
        time.sleep(0.5)


def enter_own_network():
    """Start this script again in new namespaces, as srun and torch's store would listen on every interface."""
    if sys.argv[-1] != "--isolated":
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, *sys.argv, "--isolated"])
    socket.sethostname("localhost")
    output_of("ip", "link", "set", "lo", "up")
    # Slurm's look-ups use AI_ADDRCONFIG, for which glibc wants an IPv4 address other than 127.0.0.1.
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")


@contextmanager
def daemon(folder, *command):
    log = folder / f"{command[0]}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, start_new_session=True)
    try:
        yield
    finally:
        if process.poll() is not None:
            print(f"{command[0]} ended early:\n{log.read_text()}", file=sys.stderr)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


def cancel_jobs():
    """A job's processes would outlive slurmd."""
    with suppress(subprocess.CalledProcessError):
        output_of("scancel", "--partition", "all")
        wait_until(lambda: not output_of("squeue", "--noheader"), "the jobs to be cancelled")


@contextmanager
def cluster(folder):
    folder.chmod(0o755)  # munged wants its socket to be reachable by every user.
    node = output_of("slurmd", "-C").splitlines()[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, node=node))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    for name in "state", "spool":
        (folder / name).mkdir()
    output_of("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:
        stack.enter_context(daemon(folder, "munged", "--foreground", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists, "munged to start")
        stack.enter_context(daemon(folder, "slurmctld", "-D"))
        stack.enter_context(daemon(folder, "slurmd", "-D"))
        stack.callback(cancel_jobs)
        wait_until(lambda: output_of("sinfo", "--noheader", "--format=%T") == "idle", "the node to be idle")
        yield


def run_job(run, time_limit, margin):
    """Submit the script for two CPU ranks, and wait until its last start has ended. Returns how often it started."""
    # The script asks for GPUs, which this node lacks, and no option of sbatch takes that back.
    lines = (ROOT / "launch_configs/slurm.sbatch").read_text().splitlines(keepends=True)
    script = run.with_suffix(".sbatch")
    script.write_text("".join(line for line in lines if not line.startswith("#SBATCH --gpus")))
    log = run.with_suffix(".log")
    options = ["--parsable", "--nodes=1", "--cpus-per-task=2", f"--time={time_limit}", f"--chdir={ROOT}"]
    options += [f"--output={log}", f"--export=ALL,RANKS_PER_NODE=2,MARGIN_SECONDS={margin}"]
    job = output_of("sbatch", *options, script, run, *FLAGS.split())
    state = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
    wait_until(lambda: output_of(*state) not in ("PENDING", "RUNNING", "COMPLETING"), f"job {job} to end")
    if output_of(*state) != "COMPLETED":
        sys.exit(f"Job {job} is {output_of(*state)}:\n{log.read_text()}")
    for line in (run / "log.txt").read_text().splitlines():
        if "Saved and stopped" in line or "Finished" in line:
            print(f"job {job}: {line.split(maxsplit=2)[2].partition(', after')[0]}")
    return len((run / "provenance.jsonl").read_text().splitlines())


def result(run):
    summary = json.loads((run / "summary.json").read_text())
    files = [run / "metrics.jsonl", *(run / summary["last"]["checkpoint"]).glob("*.safetensors")]
    return summary["status"], {file.name: file.read_bytes() for file in files}


def main():
    programs = "unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch"
    if missing := [name for name in programs if not shutil.which(name)]:
        sys.exit(f"Not on PATH: {', '.join(missing)}. Install slurmctld, slurmd, slurm-client, munge and iproute2.")
    if os.geteuid() != 0:
        sys.exit("slurmd and the network namespace need root. Run this with sudo.")
    enter_own_network()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # The daemons are stopped then too.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name, cluster(folder := Path(name)):
        print(output_of("sinfo", "--version"))
        began = time.monotonic()
        if run_job(folder / "unbroken", "UNLIMITED", margin=0) != 1:
            sys.exit("The job with no time limit was requeued.")
        # The margin leaves each start too little time to finish the run, however fast the machine is.
        seconds_per_start = round(0.6 * (time.monotonic() - began))
        starts = run_job(folder / "requeued", JOB_MINUTES, margin=JOB_MINUTES * 60 - seconds_per_start)
        if starts == 1:
            sys.exit("The run finished before its time limit. Raise --steps in FLAGS.")
        if result(folder / "requeued") != result(folder / "unbroken"):
            sys.exit("The requeued run differs from the unbroken one.")
        print(f"After {starts - 1} requeue(s), the metrics and all tensors equal the unbroken run's bit for bit.")


if __name__ == "__main__":
    main()
