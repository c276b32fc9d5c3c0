"""A run's folder: its settings, summary and checkpoints, and the rules for resuming it."""

import dataclasses
import json
import math
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator

from trainer.checkpoint.store import Checkpoints, read_info
from trainer.config import FREE_ON_RESUME, TrainerSettings
from trainer.data.plan import Layout, count_micro_batches
from trainer.distributed import on_main
from trainer.errors import UsageError, flag
from trainer.files import replace_text, to_json
from trainer.progress import Progress
from trainer.reporting.log import RunLog

DEFAULT_TASK = "trainer:ImageClassifier"
_OUR_NAMES = ("config.yaml", "log.txt", "metrics.jsonl", "summary.json", "checkpoints", "media", "diverged")


class Run:
    """Reads the folder at once, but writes nothing before `running`, so a refusal leaves no trace.

    Settles the number of micro-batches, and fills in the settings that follow from it.
    """

    def __init__(
        self, accelerator: Accelerator, log: RunLog, config: TrainerSettings, task: str, data: dict[str, Any]
    ) -> None:
        self._accelerator, self._log, self._config = accelerator, log, config
        self.folder = on_main(accelerator, lambda: _choose_folder(config.output))
        config.output = str(self.folder)
        self.checkpoints = Checkpoints(accelerator, self.folder / "checkpoints")
        self.resumed = self.checkpoints.latest()
        stored = read_info(self.resumed) if self.resumed else None
        self.progress = read_progress(stored) if stored else Progress()
        summary = on_main(accelerator, lambda: _read_summary(self.folder))
        self.finished = (summary.get("status"), summary.get("step")) == ("finished", self.progress.step)
        self._last: dict[str, Any] | None = None
        if stored:
            self._note_last()

        count, accumulation = self._micro_batches(stored), (stored or vars(config))["grad_accum_steps"]
        self.layout = Layout(count, accelerator.num_processes, accelerator.process_index)
        largest = self.layout.largest(config.batch_size)
        config.validation_batch_size = config.validation_batch_size or largest
        settings = {name: value for name, value in config.as_dict().items() if name != "output"}
        if math.ceil(config.batch_size / largest) == count:  # so config.yaml is this run on any number of ranks
            settings |= {"micro_batch_size": largest, "grad_accum_steps": None}
        self._identity: dict[str, Any] = {"task": task, "settings": settings, "data": json.loads(to_json(data))}
        self._identity |= {"micro_batches": count, "grad_accum_steps": accumulation}
        if stored:
            self._refuse_changes(stored)
        self._check_layout()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Create or reopen the folder, and keep its status true whatever happens."""
        on_main(self._accelerator, self._open)
        began = time.monotonic()
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt | SystemExit)
            # Any rank may write this, as the launcher may kill the main rank before it knows.
            with suppress(OSError):
                self._log.note(f"{type(error).__name__}: {error}")
                self._write_summary("stopped" if stopped else "failed")
            raise
        on_main(self._accelerator, lambda: self._write_summary("finished"))
        self._log.info(self._closing_line(time.monotonic() - began))

    def save(self, objects: Mapping[str, Any]) -> None:
        self.checkpoints.save(self.progress.step, objects, self._info())
        self._note_last()

    def save_evaluation(self) -> None:
        """Add the figures to the checkpoint that they were measured on."""
        self.checkpoints.replace_info(self.progress.step, self._info())
        self._note_last()

    def dump(self, models: Mapping[str, Any], samples: dict[str, list[str]]) -> Path:
        """Keep the models of a run that has diverged, and the samples that showed it, apart from its checkpoints."""
        folder = self.folder / "diverged"
        on_main(self._accelerator, lambda: shutil.rmtree(folder, ignore_errors=True))
        return Checkpoints(self._accelerator, folder).save(self.progress.step, models, {"samples": samples})

    def tidy(self) -> None:
        """Point the summary at the newest checkpoints, and only then remove the old."""
        on_main(self._accelerator, lambda: self._write_summary("running"))
        self.checkpoints.prune(self._config.keep, [record["step"] for record in self.progress.best.values()])

    def summary(self, status: str) -> dict[str, Any]:
        def entry(record: dict[str, Any]) -> dict[str, Any]:
            checkpoint = self.checkpoints.path(record["step"]).relative_to(self.folder)
            return {**record, "checkpoint": checkpoint.as_posix()}

        bests = {phase: entry(record) for phase, record in self.progress.best.items()}
        summary = {"status": status, "step": self.progress.step, "output": str(self.folder)}
        summary |= {"last": self._last and entry(self._last), "best": next(reversed(bests.values()), None)}
        return json.loads(to_json(summary | ({"phases": bests} if len(bests) > 1 else {})))

    def _closing_line(self, seconds: float) -> str:
        line = f"Finished at step {self.progress.step}, after {timedelta(seconds=round(seconds))}, in {self.folder}."
        if best := self.summary("finished")["best"]:
            weights = "EMA" if best["weights"] == "ema" else "model"
            line += f" Best: {best['score']:.4g}, by the {weights} of step {best['step']}."
        return line

    def _open(self) -> None:
        task = {} if self._identity["task"] == DEFAULT_TASK else {"task": self._identity["task"]}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write_summary("running")
            recipe = yaml.safe_dump({**task, **self._identity["settings"]}, default_flow_style=None)
            replace_text(self.folder / "config.yaml", recipe)
            self._log.open(self.folder)
            self._log.rewind(self.progress.step - 1)  # The checkpoint holds its own step's line.
            self._log.media.rewind(self.progress.step)
        except OSError as error:
            raise UsageError(f"--output {self.folder} cannot be written: {error.strerror}.") from error

    def _info(self) -> dict[str, Any]:
        return {**self._identity, "progress": dataclasses.asdict(self.progress)}

    def _note_last(self) -> None:
        self._last = {"step": self.progress.step, "metrics": self.progress.metrics}

    def _write_summary(self, status: str) -> None:
        replace_text(self.folder / "summary.json", to_json(self.summary(status), indent=2))

    def _micro_batches(self, stored: dict[str, Any] | None) -> int:
        config = self._config
        if stored and not config.micro_batch_size and config.grad_accum_steps in (None, stored["grad_accum_steps"]):
            return stored["micro_batches"]
        ranks = self._accelerator.num_processes
        return count_micro_batches(config.batch_size, config.micro_batch_size, config.grad_accum_steps, ranks)

    def _refuse_changes(self, stored: dict[str, Any]) -> None:
        def facts(identity: dict[str, Any]) -> dict[str, Any]:
            return {
                "the task": identity["task"].rpartition(":")[2],
                **{flag(name): value for name, value in identity["settings"].items() if name not in FREE_ON_RESUME},
                **{f"the data's {name}": value for name, value in identity["data"].items() if name != "path"},
                "the number of micro-batches": identity["micro_batches"],
            }

        before, now = facts(stored), facts(self._identity)
        changes = [
            f"{name} was {before[name]!s:.60} and is now {value!s:.60}"
            for name, value in now.items()
            if before.get(name, value) != value
        ]
        if changes:
            raise UsageError(
                f"{self.folder} holds another run: {'; '.join(changes)}. "
                "Give the same settings to resume it, or another --output."
            )

    def _check_layout(self) -> None:
        count, ranks = self.layout.micro_batches, self.layout.ranks
        if ranks > count:
            way_out = "start a new run with" if self.resumed else "use"
            raise UsageError(
                f"The batch of {self._config.batch_size} is cut into {count} micro-batch(es), too few for {ranks} "
                f"ranks. Launch at most {count}, or {way_out} a --micro-batch-size of at most "
                f"{self._config.batch_size // ranks or 1}."
            )
        if count % ranks and self._config.sync_bn:
            raise UsageError(
                f"--sync-bn needs every rank to hold as many micro-batches, and {ranks} ranks do not divide {count}. "
                "Change --micro-batch-size or the number of ranks."
            )


def _choose_folder(output: str | None) -> Path:
    # The jobs of a sweep start in the same second, so the time alone would not tell them apart.
    folder = Path(output or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}").expanduser().resolve()
    taken = [name for name in _OUR_NAMES if (folder / name).exists()]
    if taken and not _read_summary(folder) and not any(folder.glob("checkpoints/step-*/state.json")):
        raise UsageError(f"{folder} is not a run's folder, and its {taken[0]} would be lost. Choose another --output.")
    return folder


def _read_summary(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has a summary.json of ours."""
    with suppress(OSError, ValueError, AttributeError):
        summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        return summary if summary.keys() >= {"status", "last", "best"} else {}
    return {}


def read_progress(info: dict[str, Any]) -> Progress:
    if "progress" not in info:
        raise UsageError("That checkpoint was not written by a Trainer. Load it with Checkpoints.load.")
    return Progress(**info["progress"])
