"""A run on many tags makes no array of images by tags, and is not sent to --shard when its data does not fit."""

import pytest
from tables import train, write_photos, write_table

from trainer import UsageError
from trainer.tasks.vision.sources.sparse_labels import SparseLabels


@pytest.mark.parametrize("balancing", [{"class_weights": "balanced"}, {"balanced_sampling": True}], ids=str)
def test_training_and_balancing_make_the_labels_of_one_batch_at_a_time(monkeypatch, balancing):
    write_table(rows := write_photos())
    monkeypatch.setattr("trainer.tasks.vision.sources.arrays._VALUES_IN_BLOCK", 12)
    sizes, as_array = [], SparseLabels.__array__
    monkeypatch.setattr(SparseLabels, "__array__", lambda self, *_, **__: sizes.append(len(self)) or as_array(self))
    train(label_column="tags", steps=1, batch_size=4, workers=0, **balancing)
    assert 0 < max(sizes) < len(rows) / 2


def test_data_that_does_not_fit_in_memory_is_not_blamed_on_the_weights(monkeypatch):
    write_table(write_photos())
    monkeypatch.setattr(SparseLabels, "of_tags", lambda *_: bytearray(2**60))
    with pytest.raises(UsageError, match="Out of main memory for the data") as refusal:
        train(label_column="tags")
    assert "--shard" not in str(refusal.value)
