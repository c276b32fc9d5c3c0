"""LoRA on distilgpt2 beside Hugging Face's Trainer, on the same batches with dropout off.

python benchmarks/lora.py [--steps 15] [--rounds 5] [--base NAME]

The contenders take turns, each in a new process. A step accumulates two micro-batches of four paragraphs
of Python's built-in help, in fp32, with AdamW, clipping and a linear schedule. The first three steps are not timed.
"""

import argparse
import contextlib
import io
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from rounds import race, ratio
from torch.utils.data import DataLoader

from trainer import TransformersTrainer
from trainer.reporting.history import read_lines
from trainer.tools.check.ranks import run_ranks

MICRO_BATCH, ACCUMULATION, LEARNING_RATE, WARM_UP = 4, 2, 1e-3, 3


def parts(base, steps):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [
        re.sub(r"\s+", " ", each) for text in topics.values() for each in text.split("\n\n") if len(each) > 80
    ]
    texts = [
        tokenizer(each, truncation=True, max_length=96) for each in paragraphs[: steps * MICRO_BATCH * ACCUMULATION]
    ]
    model = hf.AutoModelForCausalLM.from_pretrained(base, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    # GPT-2 does not name its loss, and Hugging Face's Trainer then counts each text's first token as a target too.
    model.loss_type = "ForCausalLM"
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    return model, texts, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def ours(model, texts, collate, output, ticks):
    class Timed(TransformersTrainer):
        def after_step(self):
            ticks.append(time.perf_counter())

    settings = {"lr": LEARNING_RATE, "sched": "linear", "clip_grad": 1.0, "grad_accum_steps": ACCUMULATION}
    config = Timed.Config(output=output, epochs=1, log_every=1, device="cpu", report=False, **settings)
    Timed(config, model=model, train_data=DataLoader(texts, MICRO_BATCH, collate_fn=collate)).fit()
    return [row["train/loss"] for row in read_lines(Path(output, "metrics.jsonl"))], "checkpoints/step-*/*"


def theirs(model, texts, collate, output, ticks):
    class Timing(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ticks.append(time.perf_counter())

    class InOrder(hf.Trainer):
        def get_train_dataloader(self):
            return DataLoader(texts, MICRO_BATCH, collate_fn=collate)

    batches = {"per_device_train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": ACCUMULATION}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    arguments = hf.TrainingArguments(
        output, num_train_epochs=1, learning_rate=LEARNING_RATE, use_cpu=True, **batches, **quiet
    )
    trainer = InOrder(model, arguments, train_dataset=texts, callbacks=[Timing()])
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], "checkpoint-*/*"


def measure(contender, base, steps, threads):
    torch.set_num_threads(threads)
    model, texts, collate = parts(base, steps)
    ticks = []
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        losses, files = contender(model, texts, collate, output, ticks)
        stored = sum(file.stat().st_size for file in Path(output).glob(files))
    adapter = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    seconds = (ticks[-1] - ticks[WARM_UP - 1]) / (len(ticks) - WARM_UP)
    return {"losses": losses, "seconds": seconds, "stored": stored, "adapter": adapter}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    def in_new_process(contender):
        return run_ranks(1, partial(measure, contender, args.base, args.steps, torch.get_num_threads()))[0]

    contenders = {"TransformersTrainer": ours, "Hugging Face's Trainer": theirs}
    results = race({name: partial(in_new_process, each) for name, each in contenders.items()}, args.rounds)
    for name, runs in results.items():
        run, seconds = runs[0], statistics.median(each["seconds"] for each in runs)
        size = f"{run['stored'] / 1e6:.2f} MB, {run['stored'] / run['adapter']:.1f}× the adapter"
        print(f"{name}: {seconds:.3f} s a step; loss {run['losses'][0]:.6f} to {run['losses'][-1]:.6f}; {size}")
    times = ([run["seconds"] for run in runs] for runs in results.values())
    print(f"Time against the peer's: {ratio(*times)}")
    pairs = zip(*(runs[0]["losses"] for runs in results.values()), strict=True)
    print(f"The largest difference between the losses of a step: {max(abs(own - peer) for own, peer in pairs):.1e}")


if __name__ == "__main__":
    main()
