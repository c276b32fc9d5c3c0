"""One benchmark: a task's own `fit`, with its batches handed out by an experiment."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.cli.bench.measuring import Clock, Timing, flop_counter, watching_memory
from trainer.core.distributed import gather_objects, reduce
from trainer.core.errors import is_out_of_memory
from trainer.core.progress import Phase
from trainer.data.loader import Streams
from trainer.run.folder import Run
from trainer.run.stops import Stopped
from trainer.session import Session
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels
from trainer.trainer import Trainer

_ENDLESS, _WARM_UP, _PROFILED, _SYNTHETIC_SAMPLES = 10**9, 2, 3, 200_000
_NOTHING_BUT_STEPS: dict[str, Any] = {
    "eval_every": _ENDLESS,
    "max_skips": _ENDLESS,
    "save_interval": 0,
    "report": False,
    "tracker": [],
    **dict.fromkeys(("save_every", "time_limit", "patience", "fork")),
}


@dataclass
class Plan:
    seconds: float
    steps: int | None = None
    step_only: bool = False
    profile: Path | None = None


@dataclass
class Trial:
    """What was measured before the end, or before memory ran out."""

    settings: dict[str, Any]
    device: torch.device
    ranks: int
    model: str | None = None
    synthetic: bool = False
    out_of_memory: bool = False
    fitted: bool = False
    """Training has been timed. Counting its arithmetic, which is never compiled, may yet need more memory."""
    timings: dict[str, Timing] = field(default_factory=dict)
    flops: int = 0
    """Of a step, over all ranks."""
    peak_memory: int | None = None


def run_trial(task: type[Trainer], settings: dict[str, Any], plan: Plan) -> Trial:
    timed = type(task.__name__, (_Timed, task), {"__module__": __name__})
    if sides := settings.get("train_img_size"):  # An endless run would never leave the first.
        settings = settings | {"train_img_size": [max(sides)]}
    if settings.get("compile"):  # An earlier trial's shapes would make these dynamic, or use up the recompilations.
        torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        settings = {**settings, **_NOTHING_BUT_STEPS, "output": folder}
        trainer = timed(task.Config(**settings))
        trainer.log.console.quiet = True
        trial = Trial({}, trainer.device, trainer.accelerator.num_processes)
        if isinstance(trainer, ImageClassifier) and not trainer.config.data and trainer.train_data is None:
            trainer.train_data = _synthetic_images(trainer.config)
        with watching_memory(trainer.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) as peak:
            trainer.experiment = partial(_Experiment, plan, trial, peak)
            try:
                trainer.fit()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                trial.out_of_memory = not trial.fitted
    trial.out_of_memory = any(gather_objects(trainer.accelerator, trial.out_of_memory))
    trial.settings = trainer.config.as_dict()
    return trial


class _Timed(Trainer):
    experiment: Callable[..., Session]

    def phases(self) -> list[Phase]:
        return [dataclasses.replace(super().phases()[0], steps=_ENDLESS)]

    def end_epoch(self) -> None:
        pass

    def _open_session(self, run: Run) -> Session:
        return self.experiment(
            self, run, self._precision, self._loaders[0], self._scoring, self._subclassing, self._advisor
        )


class _Experiment(Session):
    def __init__(self, plan: Plan, trial: Trial, peak: Callable[[], int | None], *session: Any) -> None:
        super().__init__(*session)
        self._asked, self._trial, self._peak, self._accelerator = plan, trial, peak, self.task.accelerator

    def rehearse(self, *checks: Any) -> None:
        pass

    def streams(self, phase: Phase) -> Streams:
        streams = super().streams(phase)
        real = streams.batches
        streams.batches = lambda steps: self._experiment(real(steps))  # type: ignore[method-assign]
        return streams

    def _experiment(self, source: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """Each `yield` is one real step of `fit`."""
        plan, trial, timings = self._asked, self._trial, self._trial.timings
        clock, lead = Clock(self._accelerator, plan.seconds, plan.steps), next(iter(self.task.loaders.values()))
        trial.model = type(self.task.model).__name__
        trial.synthetic = isinstance(getattr(getattr(lead.dataset, "images", None), "store", None), _Noise)
        burst = math.ceil(max(1, lead.workers) / (self.run.layout.micro_batches // trial.ranks))

        def held() -> Iterator[Any]:
            yield batches

        def fresh() -> Iterator[Any]:
            yield next(source)

        def loaded() -> Iterator[Any]:
            next(source)
            yield from ()

        with closing(source):
            batches = next(source)
            timings["step"] = yield from clock.time(held, _WARM_UP)
            if not plan.step_only:
                # Each warm-up uses up what the workers have prepared meanwhile.
                timings["loader"] = yield from clock.time(loaded, 3 * burst, burst)
                burst = burst if timings["loader"].seconds > timings["step"].seconds / 2 else 1
                timings["together"] = yield from clock.time(fresh, burst, burst)
                peak = self._peak()
                trial.peak_memory = peak and reduce(self._accelerator, peak, "max")
                if plan.profile:
                    yield from self._profile(fresh, plan.profile)
                trial.fitted = True
                with torch.compiler.set_stance("force_eager"), flop_counter() as counter:
                    yield batches
                trial.flops = reduce(self._accelerator, counter.get_total_flops(), "sum")
            if not plan.step_only and trial.ranks > 1:  # last, as the ranks' weights drift apart
                with self.stepper.updater.gradients.unsynced():
                    timings["unsynced"] = yield from clock.time(held, 1)
        raise Stopped

    def _profile(self, work: Callable[[], Iterator[Any]], file: Path) -> Iterator[Any]:
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            for _ in range(_PROFILED):
                with torch.profiler.record_function("training step"):
                    yield from work()
        if self._accelerator.is_main_process:
            profiler.export_chrome_trace(str(file))


class _Noise(Pixels):
    pass


def _synthetic_images(config: ImageClassifier.Config) -> ImageSet:
    """They are cropped and augmented as real ones are, but need no reading or decoding."""
    side, classes = config.img_size or 224, config.num_classes or 1000
    pixels = np.random.RandomState(0).randint(256, size=(16, side, side, config.in_chans or 3), dtype=np.uint8)
    samples = np.arange(max(_SYNTHETIC_SAMPLES, 16 * config.batch_size))
    return ImageSet(
        _Noise("synthetic", pixels), samples % classes, list(map(str, range(classes))), samples % len(pixels)
    )
