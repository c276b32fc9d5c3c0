"""Real launchers: several nodes on the loopback, restarts, signals, and the SLURM script."""

import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from processes import ROOT, TIMEOUT, command, launch, start
from toys import Killable, assert_near, assert_same_run, fit, last_weights, read_metrics, read_summary, write_images

from trainer import ImageClassifier, Trainer, cli
from trainer.fit.runtime import runtime_of
from trainer.launch.command import run_command
from trainer.settings.flags import parse_config

FLAGS = shlex.split(
    "test_nodes:Task --data data --model toys:Stateful --img-size 12 --batch-size 12 --micro-batch-size 3 --steps 9 "
    "--precision fp64 --model-ema --mixup 0.3 --device cpu --workers 0 --log-every 1 --eval-every 3"
)


class Task(Killable, ImageClassifier):
    """While a file named hold exists, it waits in its fifth step. With one named crash, the last rank raises there."""

    def train_step(self, batches):
        if self.progress.step == 4:
            runtime_of(self).run.checkpoints.wait()
            Path("held").touch()
            while Path("hold").exists():
                time.sleep(0.05)
            if self.accelerator.is_last_process and Path("crash").exists():
                Path("crash").unlink()
                raise RuntimeError("a passing fault")
        super().train_step(batches)


class Elastic(ImageClassifier):
    """It waits for a second node at step 1, for that node's death at step 4, and for its return at step 7."""

    def train_step(self, batches):
        step, ranks = self.progress.step, self.accelerator.num_processes
        Path(f"{ranks} ranks at step {step}").touch()
        while not Path("unhindered").exists() and not runtime_of(self).session.stops._received_signal:
            waits_for_a_node = ranks == 1 and step in (1, 7)
            if not (waits_for_a_node or (step == 4 and not Path("go on from step 4").exists())):
                break
            time.sleep(0.05)
        super().train_step(batches)


@pytest.fixture(autouse=True)
def data(own_folder, monkeypatch):
    write_images("data")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests{os.pathsep}{Path(__file__).parent}", prepend=os.pathsep)
    yield
    for process in started_here():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def started_here():
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("STARTED_IN") == os.getcwd()]


def begin(*arguments, nohup=False):
    with open("launch.log", "a") as log:
        environment = os.environ | {"STARTED_IN": os.getcwd()}
        words = [*(["nohup"] if nohup else []), sys.executable, *map(str, arguments)]
        return subprocess.Popen(words, stdout=log, stderr=log, env=environment, start_new_session=True)


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        # A process shows no environment while it execs, as nohup does, so one look cannot tell that it has ended.
        was_running = started_here()
        time.sleep(0.05)
        is_running = was_running or started_here()
        assert (is_running or condition()) and time.monotonic() < deadline, Path("launch.log").read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def two_nodes():
    words = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "launch_configs/multi_node.yaml"]
    words += ["--num_processes", 4, "--main_process_port", free_port()]
    return [begin(*words, "--machine_rank", node, ROOT / "train.py", *FLAGS, "--output", "run") for node in (0, 1)]


def assert_as_one_process():
    assert command("train", *FLAGS, "--output", "alone").statuses == [0]
    for name in "model", "model_ema":
        assert_near(last_weights("run", name), last_weights("alone", name))
    for ours, theirs in zip(read_metrics("run"), read_metrics("alone"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-9)


def test_two_nodes_of_two_ranks_lose_one_and_go_on_as_the_same_run():
    Path("hold").touch()
    first, second = two_nodes()
    until(Path("held").exists)
    for process in [node := psutil.Process(second.pid), *node.children(recursive=True)]:
        process.kill()
    Path("hold").unlink()
    assert first.wait(TIMEOUT) != 0
    assert [node.wait(TIMEOUT) for node in two_nodes()] == [0, 0], Path("launch.log").read_text()
    assert "resumed at step 3" in Path("run/log.txt").read_text()
    assert_as_one_process()
    assert command("train", *FLAGS, "--output", "unbroken", ranks=4).statuses == [0] * 4
    assert_same_run("run", "unbroken")


def test_an_elastic_run_loses_a_node_and_gets_it_back_and_ends_with_the_unbroken_runs_bits(monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # as docs/scaling.md explains
    flags = [*FLAGS, "--bitwise", "--precision", "bf16", "--steps", 12, "--output"]
    flags[0] = "test_nodes:Elastic"
    elastic = "-m torch.distributed.run --nnodes 1:2 --nproc-per-node 1 --max-restarts 9 --local-addr 127.0.0.1"
    elastic += f" --rdzv-backend c10d --rdzv-id test --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf"
    timing = "last_call_timeout=1,keep_alive_interval=2,keep_alive_max_attempt=3"

    def node(is_host):
        return begin(*elastic.split(), f"{timing},is_host={is_host}", "-m", "trainer", "train", *flags, "run")

    first, second = node(True), node(False)
    until(Path("2 ranks at step 4").exists)
    for process in [launcher := psutil.Process(second.pid), *launcher.children(recursive=True)]:
        process.kill()
    Path("go on from step 4").touch()
    until(Path("1 ranks at step 7").exists)
    second = node(False)
    assert [first.wait(TIMEOUT), second.wait(TIMEOUT)] == [0, 0], Path("launch.log").read_text()
    assert Path("2 ranks at step 11").exists()
    Path("unhindered").touch()
    assert command("train", *flags, "unbroken").statuses == [0]
    assert_same_run("run", "unbroken")


def test_a_run_begun_on_4_ranks_goes_on_as_itself_on_2_and_then_1():
    at = FLAGS.index("--micro-batch-size")
    flags = FLAGS[:at] + FLAGS[at + 2 :]
    for ranks, after in (4, 4), (2, 7), (1, -1):
        ended = command("train", *flags, "--output", "run", ranks=ranks, env={"KILL_AFTER": after})
    assert "resumed at step 6" in ended.out
    assert_as_one_process()


def test_max_restarts_continues_the_run():
    Path("crash").touch()
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-port"
    ended = launch(*torchrun.split(), free_port(), "-m", "trainer", "train", *FLAGS, "--output", "run")
    assert ended.returncode == 0 and "a passing fault" in ended.stderr and "resumed at step 3" in ended.stdout
    assert_as_one_process()


@pytest.mark.parametrize(("config", "number"), [("cpu", signal.SIGTERM), ("cpu_2_ranks", signal.SIGKILL)])
def test_ranks_save_and_end_when_their_launcher_is_ended(config, number):
    Path("hold").touch()
    words = ["-m", "accelerate.commands.launch", "--config_file", ROOT / f"launch_configs/{config}.yaml"]
    launcher = begin(*words, ROOT / "train.py", *FLAGS, "--output", "run")
    until(Path("held").exists)
    launcher.send_signal(number)
    time.sleep(1)
    Path("hold").unlink()
    assert launcher.wait(TIMEOUT) != 0
    until(lambda: not started_here())
    assert (read_summary()["status"], read_summary()["last"]["step"]) == ("stopped", 5)


def train_with_other_flags_on_rank_1(others):
    cli.main(["train", *FLAGS, "--output", "run", *(others.split() if os.environ["RANK"] == "1" else [])])


@pytest.mark.parametrize(
    ("others", "named"),
    [
        ("--lr 0.5", "--lr is 0.5 against 0.001"),
        ("--data other", "train fingerprint"),
        ("--data fewer", "classes"),
        ("--output further", "has step 9 in further, which rank 0 lacks"),
    ],
)
def test_nodes_that_disagree_are_refused(others, named):
    write_images("other", seed=1)
    write_images("fewer", ["a", "b"])
    command("train", *FLAGS, "--output", "run", "--time-limit", 0.001)
    if "further" in others:
        command("train", *FLAGS, "--output", "further")
    ended = start(2, train_with_other_flags_on_rank_1, others)
    assert ended.statuses == [2, 2] and ended.err.count("Rank 1 on") == 1 and named in ended.err


def run_slurm_script(arguments, end_time, srun=None, **variables):
    """With stand-ins that answer as Slurm 22.05.8 does. Its srun starts the real launcher, unless one is given."""
    Path("bin").mkdir()
    programs = {
        "srun": srun or 'while [ "$1" != bash ]; do shift; done; SLURM_NODEID=0 exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
        "squeue": f'if [ "$SLURM_TIME_FORMAT" = %s ]; then echo {end_time}; else echo 2026-12-26T20:32:38; fi',
    }
    for name, text in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    for name in "train.py", "launch_configs":
        Path(name).symlink_to(ROOT / name)
    job = {"JOB_ID": os.getpid(), "JOB_NODELIST": "a", "JOB_NUM_NODES": 1, "GPUS_ON_NODE": 2, "CPUS_PER_TASK": 64}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in (job | variables).items()}
    environment["PATH"] = os.pathsep.join([os.path.abspath("bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    script = ["bash", "launch_configs/slurm.sbatch", *arguments]
    return subprocess.run(script, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("seconds_left", "flags", "status", "requeued"),
    [(905, ["--steps", "100000"], 0, True), (9999, [], 0, False), (9999, ["--lr", "-1"], 1, False)],
)
def test_the_slurm_script_requeues_only_a_stopped_run(seconds_left, flags, status, requeued):
    if status:
        command("train", *FLAGS, "--output", "run", "--time-limit", 0.001)
    ended = run_slurm_script(["run", *FLAGS, *flags], end_time=f"$(($(date +%s) + {seconds_left}))")
    assert (ended.returncode, Path("requeued").exists()) == (status, requeued), ended.stderr


def words_given_to_srun(arguments, end_time, **variables):
    """The stand-in leaves a stopped run behind."""
    folder = arguments[0]
    srun = f"""printf '%s\\n' "$@"; mkdir -p {folder}; echo '{{"status": "stopped"}}' > {folder}/summary.json"""
    ended = run_slurm_script(arguments, end_time, srun, **variables)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.splitlines()


def value_of(option, words):
    return words[words.index(option) + 1]


@pytest.mark.parametrize("from_squeue", [True, False])
def test_the_slurm_script_stops_the_run_before_the_jobs_end_and_passes_its_cores_on(from_squeue):
    end_time = int(time.time()) + 5000
    variables = {} if from_squeue else {"JOB_END_TIME": end_time}
    words = words_given_to_srun(["run"], end_time if from_squeue else "NONE", **variables)
    assert end_time - time.time() - 900 <= int(value_of("--time-limit", words)) <= 4100
    assert value_of("--cpus-per-task", words) == "64"


def test_the_slurm_script_sets_no_time_limit_for_an_unlimited_job():
    assert words_given_to_srun(["run"], "NONE")[-2:] == ["--output", "run"]


def test_the_slurm_script_requeues_only_its_own_task_of_an_array():
    words_given_to_srun(["run"], "NONE", JOB_ID=7, ARRAY_JOB_ID=7, ARRAY_TASK_ID=3)
    assert Path("requeued").read_text() == "requeue 7_3\n"


@pytest.mark.parametrize(("end_time", "named"), [("$(($(date +%s) + 600))", "lower MARGIN_SECONDS"), ("", "squeue")])
def test_the_slurm_script_refuses_a_job_whose_end_is_too_near_or_unknown(end_time, named):
    ended = run_slurm_script(["run"], end_time)
    assert ended.returncode == 2 and named in ended.stderr


@pytest.mark.parametrize("page", ["launch_configs/slurm.sbatch", "docs/scaling.md"])
def test_the_slurm_example_has_a_micro_batch_for_each_of_the_scripts_ranks(page):
    script = (ROOT / "launch_configs/slurm.sbatch").read_text()
    nodes, gpus = (re.search(rf"#SBATCH --{name}=(\d+)", script)[1] for name in ("nodes", "gpus-per-node"))
    text = re.sub(r"\\\n#?", "", (ROOT / page).read_text())
    example = re.search(r"sbatch launch_configs/slurm.sbatch (.*)", text)[1].split()
    words = words_given_to_srun(example, "NONE", JOB_NUM_NODES=nodes, GPUS_ON_NODE=gpus)
    ranks = int(value_of("--num_processes", words))
    config = parse_config(ImageClassifier.Config, {}, words[words.index("train.py") + 1 :], "train.py")
    micro_batches = math.ceil(config.batch_size / config.micro_batch_size)
    assert ranks == 16 and micro_batches >= ranks and micro_batches % ranks == 0


def test_a_closed_terminal_saves_and_stops_the_run_unless_nohup_ignores_it():
    stopped = start(1, train_through_a_hangup, signal.SIG_DFL)
    assert stopped.statuses == [128 + signal.SIGHUP] and "stopped by SIGHUP at step 5" in stopped.out
    shutil.rmtree("run")
    assert start(1, train_through_a_hangup, signal.SIG_IGN).statuses == [0]
    assert read_summary()["status"] == "finished"


def train_through_a_hangup(disposition):
    class HungUp(Trainer):
        def after_backward(self, optimizers):
            if self.progress.step == 4:
                os.killpg(0, signal.SIGHUP)

    os.setsid()  # The signal then reaches this process and its workers, and no other.
    signal.signal(signal.SIGHUP, disposition)
    run_command(lambda: fit(HungUp, workers=1))


@pytest.mark.parametrize(("nohup", "status"), [(False, "stopped"), (True, "finished")])
def test_a_hangup_under_the_launcher_of_several_ranks(nohup, status, monkeypatch):
    """This launcher handles SIGHUP even under nohup, unless it is told not to in the way that the docs give."""
    if nohup:
        monkeypatch.setenv("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT")
    Path("hold").touch()
    words = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "launch_configs/cpu_2_ranks.yaml"]
    launcher = begin(*words, ROOT / "train.py", *FLAGS, "--output", "run", nohup=nohup)
    until(Path("held").exists)
    os.killpg(launcher.pid, signal.SIGHUP)
    time.sleep(1)
    Path("hold").unlink()
    assert (launcher.wait(TIMEOUT) == 0) == nohup
    assert read_summary()["status"] == status


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_full_or_closed_standard_error_leaves_the_exit_status_alone(redirection):
    if "full" in redirection and not Path("/dev/full").exists():
        pytest.skip("There is no /dev/full.")
    program = "from trainer.core.errors import UsageError\nfrom trainer.launch.command import run_command\n"
    program += "def refuse(): raise UsageError('no')\nrun_command(refuse)"
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", program]
    ended = subprocess.run(shell, capture_output=True, timeout=TIMEOUT)
    assert (ended.returncode, ended.stdout) == (2, b"")


def test_a_short_soak():
    ended = launch(ROOT / "benchmarks/soak.py", "--kills", 3, "--seed", 1, "--output", "soak")
    assert ended.returncode == 0 and "equal bit for bit" in ended.stdout, ended.stdout + ended.stderr
