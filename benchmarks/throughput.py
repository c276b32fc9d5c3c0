"""Images a second of the Trainer beside a hand-tuned PyTorch loop, on the same device in the same run.

python benchmarks/throughput.py --model resnet50 --precision bf16 [--compile] [--data FOLDER]

The plain loop steps on one batch that is already on the device, with no checks and no logging, so it is a
ceiling. The Trainer is fed uint8 images from the host's memory, and with --data from image files too.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
import time

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from trainer import ImageClassifier

WARM_UP = 15
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now():
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def plain_loop(args):
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(args.model).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, fused=True)
    forward = torch.compile(model) if args.compile else model
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}[args.precision]
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=args.precision == "fp16")
    images = torch.randn(args.batch_size, 3, args.img_size, args.img_size, device=DEVICE)
    images, labels = images.to(memory_format=torch.channels_last), torch.randint(1000, (len(images),), device=DEVICE)
    for step in range(WARM_UP + args.steps):
        if step == WARM_UP:
            began = now()
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            loss = F.cross_entropy(forward(images), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return args.steps * args.batch_size / (now() - began)


class Timed(ImageClassifier):
    def train_step(self, batches):
        if self.progress.step == WARM_UP:
            self.began = now()
        if self.progress.step == self.config.steps - 1:
            self.seconds = now() - self.began
        super().train_step(batches)


def trainer(args, **source):
    steps = WARM_UP + args.steps + 1
    same = {name: getattr(args, name) for name in ("model", "batch_size", "img_size", "precision", "compile")}
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        settings = {
            "opt": "sgd",
            "lr": 0.01,
            "num_classes": 1000,
            "steps": steps,
            "eval_every": steps,
            "val_fraction": 0,
        }
        config = Timed.Config(output=output, data=source.pop("data", None), workers=args.workers, **settings, **same)
        timed = Timed(config, **source)
        timed.fit()
    return args.steps * args.batch_size / timed.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp16", "fp32"])
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--data")
    for name, default in ("batch-size", 256), ("img-size", 224), ("steps", 100), ("repeats", 3), ("workers", None):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    shape = 4 * args.batch_size, 3, args.img_size, args.img_size
    held = TensorDataset(torch.randint(256, shape, dtype=torch.uint8), torch.randint(1000, shape[:1]))
    cases = {"plain loop": lambda: plain_loop(args), "trainer from memory": lambda: trainer(args, train_data=held)}
    if args.data:
        cases["trainer from files"] = lambda: trainer(args, data=args.data)
    rates = {name: [] for name in cases}
    for _ in range(args.repeats):  # interleaved, so that drift falls on all alike
        for name, case in cases.items():
            rates[name].append(round(case()))
            print(name, rates[name][-1], file=sys.stderr, flush=True)
    figures = {name: {"median": statistics.median(rates[name]), "all": rates[name]} for name in cases}
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(json.dumps({"device": device, "torch": torch.__version__, **vars(args), "images a second": figures}))


if __name__ == "__main__":
    main()
