"""The order of a dataset in shards, and the cache that holds them."""

import tracemalloc
from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer import Trainer
from trainer.core.layout import Layout
from trainer.data.mixing import ends_fairly, measure_mixing
from trainer.data.order import OrderSettings
from trainer.data.shard_cache import NoRoomError, ShardCache
from trainer.data.shards import Shards
from trainer.data.sources.lanes import LaneOrder
from trainer.settings.config import cache_limit
from trainer.tasks.vision.sources.sharded_images import looks_shuffled


def shards_with(counts, is_shuffled=False, rows=None):
    counts = np.asarray(counts)
    return Shards("", [], counts, counts, counts, rows or range(int(counts.sum())), is_shuffled, None)


def order_of(shards, batch_size, layout, seed, repeats=1):
    return LaneOrder(shards, OrderSettings(batch_size, layout, seed), repeats)


def epoch_of(stream, epoch=0):
    return list(stream.jobs(range(epoch * stream.steps_per_epoch, (epoch + 1) * stream.steps_per_epoch)))


@settings(deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=90), st.integers(1, 6), st.booleans(), st.data())
def test_an_epoch_gives_each_sample_once_but_for_a_remainder_on_any_number_of_ranks(counts, lanes, is_shuffled, data):
    counts = [*counts, lanes + 1]
    first = data.draw(st.integers(0, sum(counts) - lanes))
    shards = shards_with(counts, is_shuffled, range(first, data.draw(st.integers(first + lanes, sum(counts)))))
    shards.class_starts = [] if is_shuffled else sorted(data.draw(st.sets(st.integers(1, sum(counts)), max_size=20)))
    batch_size = data.draw(st.integers(lanes, min(len(shards), 50)))
    whole = epoch_of(order_of(shards, batch_size, Layout(lanes, 1, 0), 1), epoch=1)
    drawn = list(chain.from_iterable(job.indices for job in whole))
    assert len(set(drawn)) == len(drawn) == len(shards) // batch_size * batch_size
    assert set(drawn) <= set(range(len(shards)))

    ranks = data.draw(st.integers(1, lanes))
    for rank in range(ranks):
        layout = Layout(lanes, ranks, rank)
        last = order_of(shards, batch_size, layout, 1)
        step = 2 * last.steps_per_epoch - 1
        assert list(last.jobs(range(step, step + 1))) == [whole[-lanes:][number] for number in layout.held]


def test_every_micro_batch_of_a_source_in_class_order_has_all_the_classes():
    for counts in [250] * 200, [16_667, 16_667, 16_666]:
        jobs = epoch_of(order_of(shards_with(counts), 512, Layout(4, 1, 0), 0))
        classes = [len({index // 5000 for index in job.indices}) for job in jobs]
        assert np.mean(classes) > 9.5 and min(classes) >= 8


def test_the_shares_of_a_few_classes_vary_as_in_a_full_shuffle_and_do_not_drift():
    shards = shards_with([326] * 153 + [122])
    shards.class_starts = [30_000, 45_000]
    stream = order_of(shards, 200, Layout(2, 1, 0), 0)
    classes = (np.searchsorted(shards.class_starts, stream.indices(step), "right") for step in range(250))
    counts, shares = np.array(list(map(np.bincount, classes))), np.array([0.6, 0.3, 0.1])
    np.testing.assert_allclose(counts.std(0), np.sqrt(200 * shares * (1 - shares)), rtol=0.15)
    assert np.abs(counts.reshape(10, 25, 3).mean(1) - 200 * shares).max() < 2


def shards_of_labels(labels, each):
    shards = shards_with([each] * (len(labels) // each), looks_shuffled(labels, len(labels) // each))
    shards.read_labels = lambda: labels
    return shards


UNSHUFFLED = {
    "100 classes": np.arange(30_000) // 300,
    "more classes than shards": np.arange(30_000) // 30,
    "a long tail": np.sort(np.random.RandomState(0).zipf(1.3, 30_000) % 300),
    "three collections, each sorted": np.arange(30_000) // 200 % 50,
    "tags": np.arange(30_000)[:, None] // 300 == np.arange(100),
}


@pytest.mark.parametrize("name", UNSHUFFLED)
def test_by_default_a_batch_has_as_many_classes_as_in_a_shuffle(name):
    labels = UNSHUFFLED[name]
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    stream = order_of(shards_of_labels(labels, 75), 256, Layout(4, 1, 0), 0)
    streamed = np.concatenate([job.indices for job in epoch_of(stream)])
    shuffled = np.random.RandomState(0).permutation(streamed)
    for size, least in (256, 0.98), (64, 0.9):  # With few shards to a class, a lane may lack it for an epoch.
        ours, fair = ([len(set(row)) for row in classes[order].reshape(-1, size)] for order in (streamed, shuffled))
        assert np.mean(ours) > least * np.mean(fair)


@pytest.mark.parametrize("count", [200, 20_000])
def test_a_shuffled_source_keeps_its_hold_out_whatever_its_labels(count):
    for seed in range(10):
        random = np.random.RandomState(seed)
        tags = (random.random_sample((count, 30)) < random.random_sample((count, 1)) / 2).astype(np.int8)
        for labels in random.randint(2, size=count), random.zipf(1.3, count) % 1000, tags, random.randn(count, 2):
            assert ends_fairly(labels, count // 10) and ends_fairly(labels, count // 100)
            assert measure_mixing(labels, np.arange(0, count, 50), may_be_shuffled=True).is_shuffled


def test_epochs_and_seeds_differ_and_no_sample_is_always_dropped():
    streams = [order_of(shards_with([7] * 30), 16, Layout(2, 1, 0), seed) for seed in (0, 1)]
    epochs = [list(chain.from_iterable(job.indices for job in epoch_of(streams[0], n))) for n in range(30)]
    assert len({tuple(each[:16]) for each in epochs}) == 30 and streams[0].indices(0) != streams[1].indices(0)
    assert min(Counter(chain.from_iterable(epochs)).values()) >= 25


def test_a_lane_reads_few_shards_at_once_and_shares_at_most_one_with_the_next():
    shards = shards_with([50] * 400, is_shuffled=True)
    used = []
    for rank in range(4):
        jobs = epoch_of(order_of(shards, 64, Layout(4, 4, rank), 0))
        numbers = [set(shards.locate(job.indices)[0].tolist()) for job in jobs]
        assert max(map(len, numbers)) <= 4
        used.append(set().union(*numbers))
    assert sum(map(len, used)) <= 400 + 3


def test_repeated_augmentation_gives_each_drawn_sample_that_many_times():
    jobs = epoch_of(order_of(shards_with([30] * 20), 24, Layout(2, 1, 0), 0, repeats=3))
    assert set(Counter(chain.from_iterable(job.indices for job in jobs)).values()) == {3}


def test_a_billion_samples_take_no_memory_of_their_own():
    shards = shards_with(np.full(100_000, 10_000), is_shuffled=True)
    tracemalloc.start()
    stream = order_of(shards, 1024, Layout(8, 8, 3), 0)
    (job,) = stream.jobs(range(900_000, 900_001))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(job.indices)) == 128 and peak < 10e6


def test_the_cache_evicts_what_is_unclaimed_and_then_only_for_an_urgent_shard_what_is_needed_last(tmp_path):
    cache = ShardCache(tmp_path, 300)
    (ours, our_lock), (theirs, their_lock) = cache.begin_claim(), cache.begin_claim()

    def fetch(claim, key, urgent=()):
        draft = cache.reserve(claim, key, 100, urgent)
        draft.write_bytes(bytes(100))
        cache.publish(draft, draft)
        return sorted(file.name for file in cache.folder.glob("[!.]*"))

    cache.update_claim(theirs, ["b", "c"])
    for key in "abc":
        fetch(theirs, key)
    cache.update_claim(ours, ["d", "e"])
    assert fetch(ours, "d") == ["b", "c", "d"]
    with pytest.raises(NoRoomError):
        fetch(ours, "e")
    assert fetch(ours, "e", urgent=["d", "e"]) == ["b", "d", "e"]

    cache.update_claim(ours, [])
    assert cache.reserve(theirs, "c", 200, []) and cache.reserve(ours, "c", 200, []) is None
    their_lock.release()  # as when its process dies
    assert cache.reserve(ours, "c", 200, []) and len(list(cache.folder.glob("[!.]*"))) == 2
    our_lock.release()


def test_a_size_is_in_bytes_however_it_is_spelled():
    sizes = [cache_limit(Trainer.Config(cache_size=each)) for each in ("2GB", "2gb", "2 GB", "2000MB", "2000000000")]
    assert sizes == [2 * 10**9] * 5 and cache_limit(Trainer.Config(cache_size="0.5GiB")) == 2**29
