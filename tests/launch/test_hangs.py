"""A job that hangs ends and says where each rank was, and work that is only slow is left alone."""

import ctypes
import os
import pdb
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from processes import start
from torch.utils.data import Dataset
from toys import assert_same_run, fit, points, read_summary

from trainer import Trainer
from trainer.launch import watchdog
from trainer.launch.command import run_command
from trainer.launch.watchdog import Watchdog
from trainer.run.tensors import Snapshot
from trainer.settings.config import FaultSettings

TIMEOUT = 3


def train(fault=None, **settings):
    """`fault` is called on every rank, in the sixth step."""

    class Faulty(Trainer):
        def after_backward(self, optimizers):
            if fault and self.progress.step == 5:
                fault()

    timeout = 2 * TIMEOUT if "RANK" in os.environ else TIMEOUT  # Ranks also wait for each other's start-up.
    fit(Faulty, **{"micro_batch_size": 4, "save_every": 4, "hang_timeout": timeout} | settings)


def train_as_command(fault):
    run_command(lambda: train(fault))


def sleep_for_ever():
    time.sleep(1000)


def spin_for_ever():
    while True:
        pass


def deadlock(library):
    """Like a call into a driver, this does not return for a signal, so Python runs no handler."""
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        library.pthread_mutex_lock(mutex)


def deadlock_in_c():
    deadlock(ctypes.CDLL(None))


def deadlock_with_the_gil():
    deadlock(ctypes.PyDLL(None))


@pytest.mark.parametrize(
    ("ranks", "program", "fault"), [(1, train, spin_for_ever), (2, train_as_command, sleep_for_ever)]
)
def test_a_job_whose_every_rank_hangs_ends_and_says_where_each_was(ranks, program, fault):
    ended = start(ranks, program, fault)
    assert ended.statuses == [1] * ranks
    for rank in range(ranks):
        assert f"error: Rank {rank} on" in ended.err
    assert ended.err.count(f"in {fault.__name__}") == ranks and "--hang-timeout" in ended.err
    assert read_summary()["status"] == "failed"
    for output in "run", "unbroken":
        assert start(ranks, train, output=output, hang_timeout="10m").statuses == [0] * ranks
    assert_same_run("run", "unbroken")


def hang_on_rank_1():
    if os.environ["RANK"] == "1":
        sleep_for_ever()


def test_a_script_ends_when_one_rank_hangs_and_both_say_where_they_were():
    ended = start(2, train, hang_on_rank_1)
    assert ended.statuses == [1, 1] and "Rank 0 on" in ended.err and "Rank 1 on" in ended.err
    assert "in sleep_for_ever" in ended.err


def test_a_hang_that_holds_the_gil_is_ended_with_its_stack():
    ended = start(1, train, deadlock_with_the_gil)
    assert ended.statuses == [-signal.SIGKILL]
    assert "holding the GIL" in ended.err and "in deadlock_with_the_gil" in ended.err


def hang_in_the_trial_evaluation():
    class Stuck(Trainer):
        def eval_step(self, batch):
            sleep_for_ever()

    fit(Stuck, val_data=points(20), hang_timeout=TIMEOUT)


def test_a_hang_before_the_first_step_is_ended_too():
    ended = start(1, hang_in_the_trial_evaluation)
    assert ended.statuses == [1] and "in eval_step" in ended.err


def train_with_a_short_default(fault):
    FaultSettings.hang_timeout = "1s"
    watchdog._GRACE_SECONDS = 1
    train(fault, hang_timeout="1s")


def wait_for_the_warning():
    while "in wait_for_the_warning" not in Path(os.readlink("/proc/self/fd/2")).read_text():
        time.sleep(0.1)
    time.sleep(1.5)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_by_default_one_process_is_warned_and_goes_on():
    ended = start(1, train_with_a_short_default, wait_for_the_warning)
    assert ended.statuses == [0] and "warning: Rank 0 on" in ended.err and "in wait_for_the_warning" in ended.err
    assert read_summary()["status"] == "finished"


def hang_and_get_sigterm(hang):
    def fault():
        subprocess.Popen(["sh", "-c", f"sleep 4; touch signalled; kill -TERM {os.getpid()}"])
        hang()

    train_with_a_short_default(fault)


@pytest.mark.parametrize(("hang", "status"), [(deadlock_in_c, 1), (deadlock_with_the_gil, -signal.SIGKILL)])
def test_by_default_one_process_that_hangs_is_ended_by_sigterm(hang, status):
    ended = start(1, hang_and_get_sigterm, hang)
    assert ended.statuses == [status] and Path("signalled").exists() and f"in {hang.__name__}" in ended.err


def get_sigterm_in_a_long_step():
    def fault():
        signal.raise_signal(signal.SIGTERM)
        wait_for_the_warning()

    watchdog._REPORT_AFTER_SIGNAL_SECONDS = 1
    train(fault, hang_timeout="10m")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_long_step_after_sigterm_says_where_it_is_and_is_still_saved():
    ended = start(1, get_sigterm_in_a_long_step)
    assert ended.statuses == [128 + signal.SIGTERM] and "It saves and stops when the step ends" in ended.err
    assert (read_summary()["status"], read_summary()["last"]["step"]) == ("stopped", 6)


class SlowDataset(Dataset):
    """Once it is made slow, a pass over it takes longer than the timeout."""

    def __init__(self):
        self.samples = points(40)
        self.seconds = 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.samples[index]


def evaluate_and_measure_slowly():
    data = SlowDataset()

    class Measuring(Trainer):
        def after_backward(self, optimizers):
            data.seconds = (TIMEOUT + 1.5) / len(data)
            self.measure(self.compute_loss, self.loader(data))

    fit(Measuring, val_data=data, steps=1, micro_batch_size=4, hang_timeout=TIMEOUT)


def save_slowly():
    write = Snapshot.write

    def write_slowly(*arguments):
        Snapshot.write = write
        time.sleep(TIMEOUT + 1.5)
        return write(*arguments)

    Snapshot.write = write_slowly
    train()


@pytest.mark.parametrize("program", [evaluate_and_measure_slowly, save_slowly])
def test_slow_work_in_a_run_is_no_hang(program):
    ended = start(1, program)
    assert (ended.statuses, ended.err, read_summary()["status"]) == ([0], "", "finished")


def compile_slowly():
    def backend(graph, inputs):
        time.sleep(3)
        return graph.forward

    compiled = torch.compile(torch.nn.functional.softsign, backend=backend)
    return lambda: compiled(torch.ones(2))


def stop_at_a_breakpoint():
    class Person:
        def readline(self):
            time.sleep(3)
            return "continue\n"

    def work():
        pdb.Pdb(stdin=Person(), stdout=sys.stdout, nosigint=True, readrc=False).set_trace()
        return "continued"

    return work


def get_suspended():
    pid = os.getpid()
    return lambda: subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep 5; kill -CONT {pid}"], check=True)


def watch(prepare, timeout):
    """Returns how long the work took."""
    watchdog._GRACE_SECONDS = 0.5
    work = prepare()
    began = time.monotonic()
    with Watchdog(timeout, warn_only=False, on_hang=()).watching():
        work()
        time.sleep(0.1)
    return time.monotonic() - began


@pytest.mark.parametrize(("prepare", "timeout"), [(compile_slowly, 2), (stop_at_a_breakpoint, 2), (get_suspended, 3)])
def test_a_compile_a_breakpoint_or_a_suspension_is_no_hang(prepare, timeout):
    ended = start(1, watch, prepare, timeout)
    assert (ended.statuses, ended.err) == ([0], "") and ended.results[0] > timeout


def hang_on_a_blocked_console():
    _, pipe = os.pipe()
    os.dup2(pipe, 2)
    train(lambda: sys.__stderr__.write("x" * 1_000_000), hang_timeout=1)


def test_a_blocked_console_does_not_keep_a_hanging_job_alive():
    assert start(1, hang_on_a_blocked_console).statuses == [1]


def leftovers_of_fit():
    fit()
    threads = [thread.name for thread in threading.enumerate() if thread.name == "watchdog"]
    return threads, psutil.Process().children(), signal.set_wakeup_fd(-1)


def test_fit_leaves_no_watchdog_behind():
    assert start(1, leftovers_of_fit).results == [([], [], -1)]
