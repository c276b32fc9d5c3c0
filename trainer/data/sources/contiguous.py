"""A dataset whose samples follow each other, as the pieces of one text do, for models that carry a state along."""

from collections.abc import Iterable, Sequence
from typing import Any

from trainer.core.seeding import derive_seed
from trainer.data.order import CutOrder, Job, Order, OrderSettings
from trainer.data.sources.source import Source


class Contiguous(Source):
    """It is cut into one stretch for each row of a batch, and each step takes the next sample of every stretch."""

    def __init__(self, dataset: Any, batch_size: int | None) -> None:
        """`batch_size` is that of the DataLoader which it came in, if any."""
        super().__init__(dataset)
        self._batch_size = batch_size
        self._length: int | None = None

    def order(self, settings: OrderSettings) -> Order:
        return ContiguousOrder(len(self.indices), settings)

    @property
    def sampled_batch_size(self) -> int | None:
        return self._batch_size

    @property
    def indices(self) -> Sequence[int]:
        return super().indices[: self._length]

    def shorten_epochs(self, samples: int, batches: int) -> None:
        self._length = 2 * samples

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterable[Job]:
        """Each batch needs the one before, so rank 0 takes them all. The remainder is a last stretch of its own."""
        samples = len(self.indices)
        length = samples // batch_size
        stretches = [range(step, length * batch_size, length) for step in range(length)]
        batches = [*map(list, stretches), *([index] for index in range(length * batch_size, samples))]
        return [
            Job(derive_seed(seed, number), indices, None, number, continues=number not in (0, length))
            for number, indices in enumerate(batches if rank == 0 else ())
        ]

    def fingerprints(self, name: str, is_trained_on: bool) -> dict[str, Any]:
        return {f"{name} sampler": "contiguous"}


class ContiguousOrder(CutOrder):
    """Every epoch is the same, and its remainder is dropped."""

    is_contiguous = True

    def __init__(self, samples: int, settings: OrderSettings) -> None:
        super().__init__(settings)
        self.steps_per_epoch = settings.steps_in(samples)

    def indices(self, step: int) -> list[int]:
        length = self.steps_per_epoch
        return list(range(step % length, length * self.batch_size, length))
