"""Memory follows the tags that are present, and the labels are those of a plain array."""

import hashlib
import os
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from toys import write_image

from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.find import training_splits
from trainer.tasks.vision.sources.folds import held_by_position
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels
from trainer.tasks.vision.sources.sparse_labels import SparseLabels
from trainer.tasks.vision.targets import Multilabel

ROWS, TAGS = 3000, 9000


def write_many_tags():
    """Image n has the tags n, n + ROWS and n + 2 * ROWS. The tags of every tenth one are not known."""
    write_image("photos/0.png")
    content = Path("photos/0.png").read_bytes()
    for number in range(1, ROWS * 10 // 9 + 1):
        Path(f"photos/{number}.png").write_bytes(content + str(number).encode())
    lines = [f"{n}.png,t{n}|t{n + ROWS}|t{n + 2 * ROWS}" for n in range(ROWS)]
    lines += [f"{n}.png,n/a" for n in range(ROWS, ROWS * 10 // 9)]
    Path("photos/labels.csv").write_text("\n".join(["file,tags", *lines]))
    for path in "photos", "photos/labels.csv":
        os.utime(path, (0, 0))


@contextmanager
def less_memory_than_half_an_array_of_labels():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < ROWS * TAGS / 2
    finally:
        tracemalloc.stop()


def test_no_array_of_images_by_tags_is_made_from_a_table_or_from_its_index(monkeypatch):
    write_many_tags()
    for division in {}, {"folds": 3, "fold": 1}:
        settings = DataSettings(data="photos", target="multilabel", label_column="tags", **division)
        with less_memory_than_half_an_array_of_labels():
            images = training_splits(settings).train
            images.fingerprint()
            weights = Multilabel().balanced_weights(images.compact_labels, TAGS)
            backwards = images.numbered_as(images.classes[::-1], "the model", are_tags=True)
            number = int(Path(images.sample_name(0)).stem)
            (row,) = backwards.targets_of([0])
        assert np.flatnonzero(row[::-1]).tolist() == [number, number + ROWS, number + 2 * ROWS]
        assert weights[number] == (images.labels[:, number] == 0).sum()
        monkeypatch.setattr("trainer.tasks.vision.sources.find._scan", None)


def random_labels(seed):
    random = np.random.RandomState(seed)
    labels = random.choice([0, 1, -1], (200, random.randint(1, 30)), p=[0.8, 0.15, 0.05]).astype(np.int8)
    labels[random.rand(200) < 0.1] = -1
    return labels


@pytest.mark.parametrize("seed", range(4))
def test_sparse_labels_are_the_array_that_they_stand_for(seed):
    labels = random_labels(seed)
    sparse = SparseLabels.of(labels)
    for rows in slice(None), slice(7, 90), [5, 3, 5], labels[:, 0] == 1, []:
        np.testing.assert_array_equal(np.asarray(sparse[rows]), labels[rows], strict=True)
    np.testing.assert_array_equal(sparse.counts(), [(labels == 1).sum(0), (labels == 0).sum(0)])
    order = np.random.RandomState(seed).permutation(labels.shape[1])
    np.testing.assert_array_equal(np.asarray(sparse.renumbered(order, len(order)))[:, order], labels)


@pytest.mark.parametrize("seed", range(4))
def test_folds_and_fingerprints_are_those_that_stored_runs_have_from_the_array(seed):
    labels = random_labels(seed)
    images = ImageSet.whole(Pixels("", np.zeros((200, 1), np.uint8)), labels, [])
    bits = np.packbits(labels[:, np.argsort((labels == 1).sum(0), kind="stable")] == 1, axis=1)
    order = np.lexsort([np.random.RandomState(0).permutation(200), *bits.T[::-1]])
    assert np.flatnonzero(held_by_position(images, DataSettings(folds=5, fold=2))).tolist() == sorted(order[2::5])
    content = images.store.identity() + np.arange(200).astype("<i8").tobytes() + labels.tobytes()
    assert images.fingerprint() == hashlib.blake2b(content, digest_size=8).hexdigest()
