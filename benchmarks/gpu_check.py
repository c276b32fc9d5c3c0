"""The GPU's tests and benchmarks, in under eight minutes and with no network.

python benchmarks/gpu_check.py [--output gpu-check.json]

The JSON is written after each stage. A stage that outlasts its share of the time is ended, and counts as failed.
`--rehearse` runs the benchmarks on a CPU at a tiny size, to try this script.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 460


def run(arguments, limit):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "HF_HUB_OFFLINE": "1"}
    began, pipes = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=max(1, limit))
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (out, err), status = process.communicate(), "out of time"
    stage = {"status": status, "seconds": round(time.monotonic() - began)}
    if status != "passed":
        return stage | {"output": (out + err)[-4000:]}
    return stage | ({"result": json.loads(out)} if out.startswith(("[", "{")) else {})


def write_photos(folder, count):
    """Smooth noise of an ImageNet photo's size. Packed raw, the content makes no difference."""
    for number in range(count):
        file = folder / str(number % 8) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < 8:
            noise = np.random.RandomState(number).randint(256, size=(48, 64, 3), dtype=np.uint8)
            Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(file, quality=90)
        else:
            file.symlink_to(folder / str(number % 8) / f"{number % 8}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    deadline = time.monotonic() + SECONDS
    report = {"device": "CPU" if args.rehearse else torch.cuda.get_device_name(), "torch": torch.__version__}
    size = "resnet50 --batch-size 256 --img-size 224 --seconds 4"
    size = "test_resnet --batch-size 4 --img-size 32 --steps 1" if args.rehearse else size

    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), 16 if args.rehearse else 4096)
        bench = f"-m trainer bench --json --opt sgd --lr 0.01 --data {scratch}/pack --model {size}".split()
        tests = ["-m", "pytest", "-q", "-m", "gpu", str(ROOT / "tests/test_gpu.py"), f"--junitxml={scratch}/tests.xml"]
        stages = {
            "pack": (["-m", "trainer", "pack", f"{scratch}/photos", f"{scratch}/pack", "--format", "raw"], 40),
            "from a pack": ([*bench, "--precision", "bf16", "fp16"], 80),
        }
        if not args.rehearse:
            stages |= {
                "tests": (tests, 230),
                "compiled": ([*bench, "--precision", "bf16", "--compile", "False", "True"], 200),
            }
        for name, (arguments, limit) in stages.items():
            stage = report[name] = run(arguments, min(limit, deadline - time.monotonic()))
            if name == "tests" and Path(scratch, "tests.xml").exists():
                counts = ElementTree.parse(f"{scratch}/tests.xml").find("testsuite").attrib
                stage["result"] = {key: int(counts[key]) for key in ("tests", "failures", "errors", "skipped")}
            args.output.write_text(json.dumps(report, indent=2) + "\n")
            print(f"{name}: {stage['status']} after {stage['seconds']} s", flush=True)
    sys.exit(any(report[name]["status"] != "passed" for name in stages))


if __name__ == "__main__":
    main()
