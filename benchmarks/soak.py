"""A two-rank run is killed again and again, and must end bit for bit as the unbroken one.

python benchmarks/soak.py [--kills 30] [--seed 0] [--output FOLDER]

Each kill draws its signal, its victim and its moment. The moment is a random delay after the run is seen to be
starting, training, saving or evaluating.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

FLAGS = """digits --img-size 16 --batch-size 64 --micro-batch-size 16 --model-ema --mixup 0.2 --smoothing 0.1
--workers 1 --log-every 1 --save-every 4 --eval-every 10 --keep 2 --validation-batch-size 8"""
OPTIONAL_FLAGS = []
STEPS_PER_KILL = 30
SIGNALS, VICTIMS = [signal.SIGTERM, signal.SIGKILL], ["launcher", "rank 0", "rank 1", "process group"]
MOMENTS = {"saving": 0.002, "evaluating": 0.05, "training": 0.3, "starting": 4.0}
"""With the longest delay."""


def launch(run, steps):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "trainer"]
    command += ["train", *FLAGS.split(), *OPTIONAL_FLAGS, "--steps", str(steps), "--output", str(run)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1", "SOAK_RUN": str(run)}
    with run.with_suffix(".log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)


def processes(run):
    """All that a launch has started, wherever they now hang in the tree."""
    found = psutil.process_iter(["environ", "status"])
    return [each for each in found if (each.info["environ"] or {}).get("SOAK_RUN") == str(run)]


def ranks(launcher):
    with suppress(psutil.Error):
        return {f"rank {each.environ().get('RANK')}": each for each in psutil.Process(launcher.pid).children()}
    return {}


def count_lines(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


def is_evaluating(run):
    with suppress(OSError, ValueError):
        return json.loads(max(run.glob("checkpoints/step-*/state.json")).read_bytes())["progress"]["evaluation_due"]
    return False


def wait_for(condition, launcher):
    while not condition():
        if launcher.poll() is not None:
            sys.exit(f"The run ended by itself, with status {launcher.returncode}. See its .log file.")
        time.sleep(0.001)


def kill_once(run, steps, number, victim, moment, delay):
    """Returns the step of the newest checkpoint afterwards, and whether a half-written one was left."""
    starts, launcher = count_lines(run / "provenance.jsonl"), launch(run, steps)
    wait_for(lambda: ranks(launcher).keys() >= {"rank 0", "rank 1"}, launcher)
    victims = ranks(launcher)
    if moment != "starting":
        before = set(run.glob("checkpoints/step-*"))
        wait_for(lambda: count_lines(run / "provenance.jsonl") > starts, launcher)
        wait_for(lambda: set(run.glob("checkpoints/step-*")) - before, launcher)
    if moment == "saving":
        wait_for(lambda: any(run.glob("checkpoints/.unfinished-step-*")), launcher)
    if moment == "evaluating":
        wait_for(lambda: is_evaluating(run), launcher)
    time.sleep(delay)
    if victim == "process group":
        for process in processes(run):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    else:
        victims.get(victim, launcher).send_signal(number)
    if launcher.wait(60) == 0:
        sys.exit("The launcher exited with 0 after a kill.")
    deadline = time.monotonic() + 30
    while left := processes(run):
        if time.monotonic() > deadline:
            sys.exit(f"Still running: {left}")
        time.sleep(0.1)
    newest = max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)
    return newest, any(run.glob("checkpoints/.unfinished-*"))


def outcome(run):
    summary = json.loads((run / "summary.json").read_bytes())
    files = sorted((run / summary["last"]["checkpoint"]).glob("*.safetensors"))
    best = run / summary["best"]["checkpoint"] / "model.safetensors"
    return {file.name: file.read_bytes() for file in [*files, run / "metrics.jsonl"]} | {
        "best": (summary["status"], summary["best"], best.read_bytes())
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="unset, a temporary folder")
    parser.add_argument("--shard", action="store_true", help="train with --shard")
    options = parser.parse_args()
    OPTIONAL_FLAGS.extend(["--shard"] * options.shard)
    folder = (options.output or Path(tempfile.mkdtemp())).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    steps, draw = STEPS_PER_KILL * (options.kills + 1), random.Random(options.seed)
    kinds = list(itertools.product(SIGNALS, VICTIMS, MOMENTS))
    draw.shuffle(kinds)
    tally = Counter()
    for count, (number, victim, moment) in zip(range(options.kills), itertools.cycle(kinds)):
        step, torn = kill_once(folder / "broken", steps, number, victim, moment, draw.uniform(0, MOMENTS[moment]))
        print(f"{count + 1:3}  {number.name} to the {victim} while {moment}: step {step} is saved", flush=True)
        tally.update([number.name, victim, moment, *["left a half-written checkpoint"] * torn])
    for name in "broken", "unbroken":
        if launch(folder / name, steps).wait():
            sys.exit(f"The {name} run failed. See {folder / name}.log.")
    broken, unbroken = outcome(folder / "broken"), outcome(folder / "unbroken")
    if different := [name for name in broken | unbroken if broken.get(name) != unbroken.get(name)]:
        sys.exit(f"These differ: {', '.join(different)}. See {folder}.")
    if [json.loads(line)["step"] for line in broken["metrics.jsonl"].splitlines()] != list(range(1, steps + 1)):
        sys.exit("The metrics do not hold each step once.")
    print(", ".join(f"{count} {name}" for name, count in sorted(tally.items())))
    print(f"After {options.kills} kills, all {steps} steps are logged once, and the runs are equal bit for bit.")


if __name__ == "__main__":
    main()
