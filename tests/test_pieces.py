"""The functions that also work in a plain Accelerate loop."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
import torchvision.transforms as T
from accelerate import Accelerator
from PIL import Image
from processes import on_ranks, start
from safetensors.torch import load_file
from torch import nn
from toys import assert_near, mlp, write_images

from trainer import Checkpoints, Meters, RunLog, UsageError, gather, image_loaders, reduce
from trainer.run.tensors import Snapshot, load_nested


def collectives():
    accelerator = Accelerator(cpu=True)
    rank = accelerator.process_index
    values = {"tensor": torch.tensor([rank + 1.0, -rank]), "number": rank + 1}
    reduced = {op: reduce(accelerator, values, op) for op in ("mean", "sum", "min", "max")}
    rows = torch.full((rank, 2), float(rank), requires_grad=True)
    joined = gather(accelerator, {"rows": rows})["rows"]
    (joined.sum() * (rank + 1)).backward()
    return reduced, values["tensor"], joined.detach(), rows.grad


def test_reduce_and_gather_with_unequal_rows_and_gradients():
    for rank, (reduced, untouched, joined, gradient) in enumerate(on_ranks(3, collectives)):
        found = {op: [*result["tensor"].tolist(), result["number"]] for op, result in reduced.items()}
        assert found == {"mean": [2, -1, 2], "sum": [6, -3, 6], "min": [1, -2, 1], "max": [3, 0, 3]}
        assert untouched.tolist() == [rank + 1, -rank]
        assert joined[:, 0].tolist() == [1, 2, 2]
        assert gradient.tolist() == [[6, 6]] * rank


def test_an_unknown_reduction_is_refused():
    with pytest.raises(UsageError, match="no operation 'median'"):
        reduce(Accelerator(cpu=True), 1, "median")


def metered():
    accelerator = Accelerator(cpu=True)
    meters = Meters(accelerator)
    for value, weight in [[(1.0, 1), (9.0, 2)], [(4.0, 5), (math.nan, 0)], []][accelerator.process_index]:
        meters.update({"loss": torch.tensor(value, requires_grad=True)}, weight)
    log = RunLog(accelerator, "logs")
    log.record(3, meters.compute())
    return [meters.compute(statistic) for statistic in ("mean", "median", "max")]


def test_meters_are_exact_across_ranks_and_logged_once():
    ended = start(3, metered)
    assert ended.results == [[{"loss": 39 / 8}, {"loss": 4}, {"loss": 9}]] * 3
    assert ended.out == "step 3  loss 4.875\n"
    assert json.loads(Path("logs/metrics.jsonl").read_text()) == {"step": 3, "loss": 4.875}


def load_epochs(workers):
    accelerator = Accelerator(cpu=True)
    train, val = accelerator.prepare(*image_loaders(accelerator, "data", batch_size=8, img_size=16, workers=workers))
    torch.manual_seed(3)
    epochs = [list(train), list(train)]
    untouched = torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(3))
    train.set_epoch(1)
    return [*epochs, list(train)], list(val), len(train), train.classes, untouched


def test_image_loaders_in_a_plain_loop():
    write_images("data/train", each=7)
    files = sorted(write_images("data/val", each=3).glob("*/*"))
    results = on_ranks(2, load_epochs, 1)
    for (first, second, again), _, length, classes, untouched in results:
        assert [tuple(images.shape) for images, _ in first] == [(4, 3, 16, 16)] * 2
        assert (length, classes, untouched) == (2, ["blue", "green", "red"], True)
        assert not torch.equal(first[0][0], second[0][0])
        torch.testing.assert_close(second, again)
    torch.testing.assert_close(on_ranks(2, load_epochs, 0)[1][0], results[1][0])

    normalise = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    plain = T.Compose([T.Resize(18, T.InterpolationMode.BICUBIC), T.CenterCrop(16), T.ToTensor(), normalise])
    (a, c), (b,) = results[0][1], results[1][1]
    torch.testing.assert_close(torch.cat([a[0], b[0], c[0]]), torch.stack([plain(Image.open(file)) for file in files]))
    assert torch.cat([a[1], b[1], c[1]]).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def load_as_if_alone():
    image_loaders(Accelerator(), "data")


def test_cpu_ranks_that_each_believe_they_are_alone_are_refused():
    assert "WORLD_SIZE is 2, but Accelerate sees 1" in start(2, load_as_if_alone).err


def own_loop(folder, until):
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)).to(memory_format=torch.channels_last)
    bare[1].weight = bare[0].weight
    model, optimizer = accelerator.prepare(bare, torch.optim.AdamW(bare.parameters(), lr=0.1, fused=True))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    objects = {"model": torch.compile(model), "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = Checkpoints(accelerator, folder)
    done = checkpoints.load(latest, objects)["step"] if (latest := checkpoints.latest()) else 0
    for step in range(done, until):
        optimizer.zero_grad()
        accelerator.backward(
            model(torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(step))).square().mean()
        )
        optimizer.step()
        scheduler.step()
        checkpoints.save(step + 1, objects)
        checkpoints.prune(2, spare=[1])
    return bare.state_dict()


def test_checkpoints_resume_a_plain_loop_with_tied_channels_last_weights_and_fused_adamw():
    expected = on_ranks(2, own_loop, "unbroken", 6)[0]
    on_ranks(2, own_loop, "broken", 3)
    Path("broken/.unfinished-step-00000004").mkdir()
    assert_near(on_ranks(2, own_loop, "broken", 6)[1], expected, tolerance=0)
    assert_near(load_file("broken/step-00000006/model.safetensors"), expected, tolerance=0)
    assert sorted(os.listdir("broken")) == ["step-00000001", "step-00000005", "step-00000006"]


def test_a_save_that_fails_leaves_no_checkpoint():
    checkpoints = Checkpoints(Accelerator(cpu=True), "saved")
    with pytest.raises(UsageError, match="without a pickle"):
        checkpoints.save(1, {"model": mlp(), "extra": {"function": print}})
    assert checkpoints.latest() is None


def test_a_damaged_file_and_a_newer_format_are_named():
    checkpoints = Checkpoints(Accelerator(cpu=True), "saved")
    saved = checkpoints.save(1, {"model": mlp()})
    (saved / "model.safetensors").write_bytes(b"half")
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        checkpoints.load(saved, {"model": mlp()})
    (saved / "state.json").write_text('{"format_version": 3}')
    with pytest.raises(UsageError, match="format version 3"):
        checkpoints.load(saved, {})


def test_a_nest_comes_back_as_it_was_in_a_file_that_follows_the_umask():
    tensor = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    plain = {3: (1, [None, "a"], math.inf), "tensor": {"dict": torch.bfloat16}, "empty": {}}
    Snapshot("nest", {"a": {"b": tensor.T}, "a/b": tensor[:0], "plain": plain}).write(Path("nest"))
    loaded = load_nested(Path("nest"))
    assert loaded.pop("plain") == plain
    torch.testing.assert_close(loaded, {"a": {"b": tensor.T}, "a/b": tensor[:0]})
    Path("folder").mkdir()
    Snapshot("nest", {}).write(Path("folder/nest"))
    Path("folder/other").touch()
    assert Path("folder/nest").stat().st_mode == Path("folder/other").stat().st_mode
