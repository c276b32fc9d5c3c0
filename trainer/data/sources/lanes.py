"""The order in which training visits a dataset in shards. Like any other, it is arithmetic on the seed and the step.

For each epoch the shards are dealt into one lane for each micro-batch, so a node needs only its own lanes' shards.
A lane is cut into a few tracks, which come from different parts of the source and are read side by side. Each shard's
own samples come in a new order every epoch.

A source that is sorted by class needs more care, as each of these lost up to a point on CIFAR-10: classes whose shares
drift for many steps, and batches that all have exactly the same shares. So if there are tracks enough, none has two
classes; and the samples of several neighbouring micro-batches of a lane are shuffled together.
By default there are tracks enough: one for each class, or for each stretch of like shards if the sorting is partial.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import UsageError
from trainer.core.seeding import derive_seed
from trainer.data.fetching import Fetcher
from trainer.data.mixing import FEWEST_TRACKS_IF_SORTED
from trainer.data.order import Fetched, Job, Order, OrderSettings
from trainer.data.prefetching import Prefetcher, check_cache_size
from trainer.data.shards import SHUFFLE_ONCE, Shards
from trainer.data.sources.source import Fetch, Results, Source
from trainer.launch.lifetime import local_ranks

_MOST_MIXED_STEPS = 32
_TRACKS_IN_STEP_IF_SHUFFLED = 8


class Lanes(Source):
    has_random_access = is_same_everywhere = False  # The index of the shards has their fingerprint.

    def __init__(self, dataset: Any, shards: Shards, repeats: int) -> None:
        super().__init__(dataset, _ShardFetcher(dataset))
        self._shards = shards
        self._repeats = repeats
        self._in_use: int | None = None  # how many shards this rank reads at once, if it trains on them

    def order(self, settings: OrderSettings) -> Order:
        shards, layout = self._shards, settings.layout
        if not settings.as_in_1_1 and not shards.leaves_fair_hold_out:
            raise UsageError(
                f"{shards.place} has no validation split, and its labels are not evenly spread, so its last images "
                "would not be a representative hold-out. Add shards with val in their names, set --val-fraction 0, or "
                f"{SHUFFLE_ONCE}"
            )
        order = LaneOrder(shards, settings, self._repeats)
        lanes_on_node = min(layout.micro_batches, math.ceil(layout.micro_batches / layout.ranks) * local_ranks())
        check_cache_size(shards, order.shards_in_use(lanes_on_node), order.is_shuffled)
        self._in_use = order.shards_in_use(len(layout.held))
        return order

    @property
    def trial_indices(self) -> Sequence[int]:
        """Samples from across the set would need all its shards."""
        firsts, counts = self._shards.used
        shard = counts[:2].argmax()  # A hold-out may begin with the last few samples of a shard.
        return range(firsts[shard], firsts[shard] + counts[shard])

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterable[Job]:
        return super().whole_pass(batch_size, seed, ranks, rank, consecutive=True)  # A rank fetches only its own part.

    @contextmanager
    def fetching(self, jobs: Iterable[Job], fetch: Fetch, warn: Callable[[str], None]) -> Iterator[Results]:
        # Once it is closed, workers that wait for a shard give up, and can be ended.
        with closing(Prefetcher(self._shards, jobs, self._in_use, warn)) as prefetcher:
            yield map(prefetcher.finish_job, fetch(prefetcher.jobs()))

    def fingerprints(self, name: str, is_trained_on: bool) -> dict[str, Any]:
        return {"in shards": True} if is_trained_on else {}


class _ShardFetcher(Fetcher):
    def fetch(self, job: Job) -> Fetched:
        self.dataset.shards.claim = job.claim
        try:
            return super().fetch(job)
        finally:
            self.dataset.shards.claim = None


class _Track(NamedTuple):
    """Pieces of shards, which are read one after another. A piece is a range of its shard's shuffled samples."""

    shards: np.ndarray
    stops: np.ndarray
    """Where each piece stops in its shard."""
    ends: np.ndarray
    """Where each piece stops in the track."""


class LaneOrder(Order):
    def __init__(self, shards: Shards, settings: OrderSettings, repeats: int = 1) -> None:
        batch_size = self.batch_size = settings.batch_size
        layout = self._layout = settings.layout
        self.steps_per_epoch = settings.steps_in(len(shards))
        self._seed = settings.seed
        self._repeats = repeats
        self._firsts, self._counts = shards.used
        lanes = layout.micro_batches
        mixing = shards.mixing_by_index if settings.as_in_1_1 else shards.mixing
        self.is_shuffled = mixing.is_shuffled
        usual = max(2, math.ceil(_TRACKS_IN_STEP_IF_SHUFFLED / lanes)) if self.is_shuffled else mixing.tracks
        self._tracks_in_lane = shards.open_at_once or usual
        self._files = len(self._counts)
        # Tracks take turns, so with many of them, samples that are shuffled together would be of neighbouring classes.
        self._shuffles_tracks = self._tracks_in_lane > FEWEST_TRACKS_IF_SORTED and not settings.as_in_1_1
        self._class_starts = np.array(mixing.starts, np.int64)
        if 0 < len(self._class_starts) < self._tracks_in_lane:  # A shard with two classes then counts as two shards.
            self._firsts = np.union1d(self._firsts, self._class_starts)
            self._counts = np.diff(self._firsts, append=len(shards))
        # Within half a shard's length, no track comes to a third shard, for which the cache may have no room.
        fitting = self._tracks_in_lane * len(shards) // self._files // 2 // layout.largest(batch_size)
        self._mixed_steps = 1 if self.is_shuffled else max(1, min(fitting, _MOST_MIXED_STEPS))
        # If a sorted source has too few shards for all the tracks, several lanes get a piece of each.
        self._pieces = (
            1 if self.is_shuffled else min(lanes, math.ceil(lanes * self._tracks_in_lane / len(self._counts)))
        )
        self._epoch = -1
        self._lanes: dict[int, list[_Track]] = {}
        self._shuffled = lru_cache(2 * self.shards_in_use(len(layout.held)))(self._shuffle)
        self._mixed = lru_cache(len(layout.held))(self._mix)

    def shards_in_use(self, lanes: int) -> int:
        return min(self._files, lanes * self._tracks_in_lane)

    def jobs(self, steps: range) -> Iterator[Job]:
        for step in steps:
            for lane in self._layout.held:
                yield Job(derive_seed(self._seed, step, lane), self._micro_batch(step, lane), (step, steps.stop))

    def indices(self, step: int) -> list[int]:
        return [index for lane in range(self._layout.micro_batches) for index in self._micro_batch(step, lane)]

    def _micro_batch(self, step: int, lane: int) -> list[int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        size = len(self._layout.span(self.batch_size, lane))
        later = batch % self._mixed_steps
        return self._mixed(epoch, batch - later, lane)[later * size : (later + 1) * size].tolist()

    def _mix(self, epoch: int, batch: int, lane: int) -> np.ndarray:
        """The samples of the lane's micro-batches that are shuffled together, from that one on."""
        size = len(self._layout.span(self.batch_size, lane))
        count = min(self._mixed_steps, self.steps_per_epoch - batch) * size
        start, stop = batch * size // self._repeats, math.ceil((batch * size + count) / self._repeats)
        left = self.steps_per_epoch * size
        parts: list[np.ndarray] = []
        # Each track takes its share of the lane's places that the earlier tracks have left, so all end together.
        for track in self._tracks(epoch, lane):
            length = int(track.ends[-1])
            first, last = start * length // left, stop * length // left
            parts += self._read(epoch, track, first, last)
            start, stop, left = start - first, stop - last, left - length
        indices = np.concatenate(parts).repeat(self._repeats)[:count]
        self._generator("micro-batch", epoch * self.steps_per_epoch + batch, lane).shuffle(indices)
        return indices

    def _read(self, epoch: int, track: _Track, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop:
            piece = track.ends.searchsorted(start, side="right")
            shard, until = int(track.shards[piece]), min(stop, int(track.ends[piece]))
            offset = track.stops[piece] - track.ends[piece]
            yield self._firsts[shard] + self._shuffled(epoch, shard)[start + offset : until + offset].astype(np.int64)
            start = until

    def _shuffle(self, epoch: int, shard: int) -> np.ndarray:
        order = np.arange(self._counts[shard], dtype=np.min_scalar_type(self._counts[shard]))
        self._generator("shard", epoch, shard).shuffle(order)
        return order

    def _tracks(self, epoch: int, lane: int) -> list[_Track]:
        if epoch != self._epoch:
            self._epoch, self._lanes = epoch, {}
        if lane not in self._lanes:
            pieces = self._deal(epoch)
            ends = np.cumsum(self._span_of(pieces)[1])
            for number in {lane, *self._layout.held} - self._lanes.keys():
                self._lanes[number] = self._cut_lane(epoch, number, pieces, ends)
        return self._lanes[lane]

    def _deal(self, epoch: int) -> np.ndarray:
        """All the pieces, lane after lane. Each lane gets one of every few neighbours, and keeps the source's order."""
        random, lanes = self._generator("deal", epoch), self._layout.micro_batches
        count = len(self._counts) * self._pieces
        hands = math.ceil(count / lanes)
        places = random.random_sample((hands, lanes)).argsort(axis=1, kind="stable").astype(np.int32)
        places += np.arange(hands, dtype=np.int32)[:, None] * lanes
        # It begins at another shard in each epoch, so that the remainder which an epoch drops falls anywhere.
        return (places.T[count > places.T] + np.int32(random.randint(len(self._counts)) * self._pieces)) % count

    def _span_of(self, pieces: np.ndarray) -> tuple[np.ndarray | int, np.ndarray]:
        """Where each piece begins in its shard, and its length."""
        if self._pieces == 1:
            return 0, self._counts[pieces]
        counts, part = self._counts[pieces // self._pieces], pieces % self._pieces
        starts = counts * part // self._pieces
        return starts, counts * (part + 1) // self._pieces - starts

    def _cut_lane(self, epoch: int, lane: int, pieces: np.ndarray, ends: np.ndarray) -> list[_Track]:
        """A lane has exactly the samples that its micro-batches take, so it may begin and end inside a piece."""
        span = self._layout.span(self.batch_size, lane)
        start, stop = span.start * self.steps_per_epoch, span.stop * self.steps_per_epoch
        first, last = ends.searchsorted([start, stop - 1], side="right")
        own = pieces[first : last + 1]
        starts, lengths = self._span_of(own)
        stops = starts + lengths
        stops[-1] -= ends[last] - stop
        lengths[0] = ends[first] - start
        lengths[-1] -= ends[last] - stop
        random = self._generator("lane", epoch, lane)
        tracks = []
        for places in self._divide(np.flatnonzero(lengths), own // self._pieces):
            random.shuffle(places)
            tracks.append(_Track(own[places] // self._pieces, stops[places], np.cumsum(lengths[places])))
        return [tracks[each] for each in random.permutation(len(tracks))] if self._shuffles_tracks else tracks

    def _divide(self, places: np.ndarray, shards: np.ndarray) -> list[np.ndarray]:
        """The lane's pieces for each track."""
        groups = [places]
        if len(self._class_starts) < self._tracks_in_lane:
            classes = self._class_starts.searchsorted(self._firsts[shards[places]], side="right")
            order = classes.argsort(kind="stable")
            groups = np.split(places[order], np.flatnonzero(np.diff(classes[order])) + 1)
        each = self._tracks_in_lane // len(groups)
        return [track for group in groups for track in np.array_split(group, min(each, len(group)))]

    def _generator(self, *key: int | str) -> np.random.RandomState:
        return np.random.RandomState(derive_seed(self._seed, *key) >> 31)
