"""The steps of one phase: their batches, seeds, learning rates and figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.core.errors import UsageError, blame_size, suggestion
from trainer.core.progress import Progress
from trainer.core.seeding import derive_seed, seed_generators
from trainer.data.loader import Streams
from trainer.data.order import Part
from trainer.engine.meters import Meters
from trainer.engine.optimizers import LearningRates
from trainer.engine.update import Skips, Updater


class Stepper:
    def __init__(
        self,
        streams: Streams,
        optimizers: Mapping[str, Optimizer],
        updater: Updater,
        progress: Progress,
        meters: Meters,
        skips: Skips,
        seed: int,
    ) -> None:
        self.optimizers = dict(optimizers)
        self.streams, self.updater, self._progress = streams, updater, progress
        self._meters, self._skips, self._seed = meters, skips, seed
        self._layout, self._batch_size = streams.lead.layout, streams.lead.batch_size
        self.seconds_waited = 0.0
        """For batches, by the host, so far."""
        self._rates = {name: LearningRates(name, optimizer) for name, optimizer in optimizers.items()}
        self._sizes: list[int] = []
        self._updates = 0

    @contextmanager
    def steps(self, lr_factor: Callable[[str], float]) -> Iterator[Iterator[list[Any]]]:
        """Each step's micro-batches, to the phase's end, with the rates set and the generators seeded."""
        progress = self._progress

        def prepared() -> Iterator[list[Any]]:
            while not progress.phase_ended:
                began = perf_counter()
                batches, self._sizes = next(source)
                self.seconds_waited += perf_counter() - began
                self._updates = 0
                self._seed_between_updates()
                for name, rates in self._rates.items():
                    rates.set(lr_factor(name))
                yield batches

        source = self.streams.batches(range(progress.phase_step, progress.phase_length))
        with closing(source), blame_size("a micro-batch", self._layout.largest(self._batch_size), "--micro-batch-size"):
            yield prepared()

    def update(
        self, names: Sequence[str], loss_fn: Callable[[Any], Any], batches: Sequence[Any], hook: Callable[[], None]
    ) -> Tensor:
        for name in names:
            if name not in self.optimizers:
                known = ", ".join(self.optimizers)
                raise UsageError(
                    f"update takes names of optimizers ({known}), not {name!r}.{suggestion(str(name), self.optimizers)}"
                )
        parts = self.parts(batches, "update", self._updates)
        label = "+".join(names)
        shared_seed = derive_seed(self._seed, self._progress.step, "global gradient", self._updates)
        optimizers = [self.optimizers[name] for name in names]
        outcome = self.updater.update(label, optimizers, loss_fn, parts, hook, shared_seed)
        for name in names:
            self._rates[name].note_step()
        suffix = "" if len(names) == len(self.optimizers) else f"_{label}"
        ok = bool(outcome.ok) if outcome.ok.is_cpu else outcome.ok
        for value, logs, weight in outcome.losses:  # A skipped update counts for nothing.
            self._meters.update({f"loss{suffix}": value, **logs}, ok * weight)
        if self._layout.rank == 0:
            self._meters.update({f"grad_norm{suffix}": outcome.grad_norm}, ok)
        self._skips.note(self._progress.step + 1, label, ok, outcome.scale_can_fall)
        self._updates += 1
        self._seed_between_updates()
        return outcome.loss

    def parts(self, batches: Sequence[Any], *purpose: int | str) -> list[Part]:
        """This step's micro-batches, each with its size and its seed for that purpose."""
        held = self._layout.held
        if not isinstance(batches, list) or len(batches) != len(held):
            raise UsageError(f"Expected the list of this rank's {len(held)} micro-batch(es), as train_step gets it.")
        seed = derive_seed(self._seed, self._progress.step, *purpose)
        return [
            Part(number, derive_seed(seed, number), size, batch)
            for number, size, batch in zip(held, self._sizes, batches, strict=True)
        ]

    def check_skips(self) -> list[int]:
        """The steps skipped since the last check. This waits for the device."""
        return self._skips.settle(lambda step: self.streams.sample_names(step - 1 - self._progress.phase_start))

    def close_window(self) -> dict[str, float]:
        """The training figures since the last call."""
        figures = self._meters.compute()
        self._meters.reset()
        rates = {"lr" if len(self._rates) == 1 else f"lr_{name}": each.highest for name, each in self._rates.items()}
        figures = dict(sorted(figures.items(), key=lambda item: not item[0].startswith("loss")))
        return {f"train/{name}": value for name, value in (figures | rates | {"skipped": self._skips.total}).items()}

    def _seed_between_updates(self) -> None:
        """What a task draws outside its loss is then the same on every rank, and after a resume."""
        seed_generators(derive_seed(self._seed, self._progress.step, "task", self._updates), self.streams.device)
