"""--data URL: packs in shards, WebDataset tars and parquet files, streamed from a real S3 server."""

import functools
import http.server
import io
import json
import os
import shutil
import signal
import tarfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from object_store import be_quick, until
from PIL import Image
from processes import ROOT, command, on_ranks, start
from toys import assert_same_run, found, read_metrics, read_summary, write_images

from trainer import ImageClassifier, UsageError, cli, image_loaders
from trainer.core import console
from trainer.data import prefetching
from trainer.fit.runtime import runtime_of

SETTINGS = {"model": "toys:Stateful", "img_size": 12, "batch_size": 12, "micro_batch_size": 3, "steps": 14}
SETTINGS |= {"eval_every": 7, "workers": 0, "report": False, "mixup": 0.2, "cache_dir": "cache", "log_every": 1}
SHARD = r"/train/\d+\.safetensors"


@pytest.fixture(autouse=True)
def photos(own_folder, monkeypatch):
    be_quick(monkeypatch.setattr)
    write_images("photos/train", each=32)
    write_images("photos/val", each=5, seed=1)


def pack(source="photos", folder="pack", *flags, size=6000):
    cli.main(["pack", source, folder, "--shard-size", str(size), "--workers", "0", *flags])
    return folder


def samples(split, shuffled=False):
    files = sorted(Path("photos", split).glob("*/*.png"))
    if shuffled:
        np.random.RandomState(0).shuffle(files)
    return [(file, ["blue", "green", "red"].index(file.parent.name)) for file in files]


def write_tars(folder="tars", splits=("train", "val"), shuffled=False):
    Path(folder).mkdir()
    for split in splits:
        rows = samples(split, shuffled)
        for number, first in enumerate(range(0, len(rows), 8)):
            with tarfile.open(f"{folder}/{split}-{number:03d}.tar", "w") as archive:
                for place, (file, label) in enumerate(rows[first : first + 8], first):
                    fields = {"tags": [file.parent.name, "photo"][: 1 + place % 2], "area": label + place / 100}
                    contents = {
                        "png": file.read_bytes(),
                        "cls": str(label).encode(),
                        "json": json.dumps(fields).encode(),
                    }
                    for ending, content in contents.items():
                        member = tarfile.TarInfo(f"{place:04d}.{ending}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
    return folder


def write_parquet(folder="parquet"):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["blue", "green", "red"]))
    for split, shards in ("train", 6), ("validation", 2):
        rows = samples(split.removesuffix("idation"))
        columns = {
            "image": [{"bytes": file.read_bytes(), "path": None} for file, _ in rows],
            "label": [n for _, n in rows],
        }
        whole = datasets.Dataset.from_dict(columns, features)
        for number in range(shards):
            whole.shard(shards, number).to_parquet(f"{folder}/data/{split}-{number:05d}-of-{shards:05d}.parquet", 5)
    return folder


class Task(ImageClassifier):
    def after_step(self):
        if self.progress.step == int(os.environ.get("KILL_AFTER", 0)):
            os.kill(os.getpid(), signal.SIGKILL)


def train(data, output="run", task=Task, **settings):
    trainer = task(task.Config(data=data, output=output, **SETTINGS | settings))
    trainer.fit()
    return trainer


def train_in_rank(*args, **settings):
    be_quick()
    train(*args, **settings)


def pixels_and_labels(loader):
    return Counter(
        (image.numpy().tobytes(), int(label))
        for images, labels in loader
        for image, label in zip(images, labels, strict=True)
    )


@pytest.mark.parametrize("write", [pack, write_tars, write_parquet])
def test_an_epoch_has_the_sources_images_and_labels_and_a_local_copy_makes_the_same_run(bucket, write):
    folder = write()
    url = bucket.upload(folder, "data")
    options = {"batch_size": 12, "img_size": 20, "no_aug": True, "workers": 0}
    streamed, plain = (image_loaders(Accelerator(cpu=True), data, **options) for data in (url, "photos"))
    for ours, theirs in zip(streamed, plain, strict=True):
        assert pixels_and_labels(ours) == pixels_and_labels(theirs)
    train(url, workers=2, crop_padding=2)
    train(folder if write is pack else f"file://{Path(folder).resolve()}", "local", cache_dir="other", crop_padding=2)
    assert_same_run("run", "local")
    scored = json.loads(
        command(
            "eval",
            "run",
            "--task",
            "test_streaming:Task",
            "--model",
            "toys:Stateful",
            "--json",
            "--predictions",
            "rows.csv",
            env=bucket.env,
        ).out
    )
    assert scored == {name: read_summary()["best"]["metrics"][f"val/{name}"] for name in scored}
    assert Path("rows.csv").read_text().count(f"{url}/") == 15


def test_raw_shards_and_encoded_ones_give_the_same_crops():
    train(f"file://{Path(write_tars()).resolve()}", crop_padding=2)
    train(pack("tars", "raw", "--shuffle=False", size=8 * 20 * 24 * 3), "from raw", crop_padding=2)
    assert_same_run("run", "from raw")


def test_killed_twice_on_bare_machines_with_other_ranks_it_ends_as_the_unbroken_local_run(bucket):
    settings = {"bitwise": True, "save_every": 1, "keep": 2, "model_ema": True, "cache_size": 200_000}
    train(pack(), "local", **settings)
    data, output = pack(folder=f"{bucket.url}/pack"), f"{bucket.url}/run"
    resumed_at = set()
    for kill in range(2):
        ranks = 2 - kill
        env = bucket.env | {"KILL_AFTER": 3 + 6 * kill}
        ended = start(ranks, train_until_the_store_has_a_recent_step, data, output, workers=kill, env=env, **settings)
        assert -signal.SIGKILL in ended.statuses, ended.err
        resumed_at.add(max(bucket.steps(), default=0))
        shutil.rmtree("cache")
    on_ranks(2, train_in_rank, data, output, env=bucket.env, **settings)
    assert_same_run("local", bucket.download("run", "copy"))
    assert len(resumed_at - {0}) == 2


def train_until_the_store_has_a_recent_step(*args, **settings):
    """These steps take milliseconds. So the upload gets time a step before the kill, which then cuts the next one."""
    after_step = Task.after_step

    def patiently(self):
        if self.progress.step == int(os.environ["KILL_AFTER"]) - 1:
            runtime_of(self).run.checkpoints.wait()
            runtime_of(self).run.wait_for_upload()
        after_step(self)

    Task.after_step = patiently
    train_in_rank(*args, **settings)


@contextmanager
def watching_sizes(*folders):
    """The largest size that each folder has had. A listing is no snapshot, so only files that outlast it count."""
    peaks, is_over = dict.fromkeys(folders, 0), threading.Event()

    def watch():
        while not is_over.wait(0.002):
            for folder in folders:
                with suppress(FileNotFoundError):
                    sizes = {file: file.stat().st_size for file in Path(folder).glob("[!.]*")}
                    peaks[folder] = max(peaks[folder], sum(size for file, size in sizes.items() if file.exists()))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        is_over.set()
        thread.join()


def train_on_two_nodes(data, **settings):
    """Ranks 0 and 1 are one node, and ranks 2 and 3 another."""
    node, local_rank = divmod(int(os.environ["RANK"]), 2)
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE="2")
    train_in_rank(data, cache_dir=f"node{node}", **settings)


def test_two_nodes_fetch_the_data_about_once_into_caches_of_a_tenth_of_it_and_a_resume_fetches_little(bucket):
    write_images("many", each=320)
    url = pack("many", f"{bucket.url}/pack", size=8000)
    shards = bucket.listed("pack/train/")
    total = sum(len(bucket.read(key)) for key in shards)
    settings = {"steps": None, "epochs": 1, "eval_every": None, "batch_size": 16, "micro_batch_size": 4, "keep": 0}
    settings |= {"cache_size": total // 10, "save_every": 20, "env": bucket.env}
    with watching_sizes("node0/shards", "node1/shards") as peaks:
        on_ranks(4, train_on_two_nodes, url, **settings)
    assert total * 0.95 <= sum(each.size for each in bucket.fetched(SHARD)) <= total * 1.2
    assert all(total // 20 < peak <= total // 10 for peak in peaks.values())

    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-*[45]?", "summary.json"))
    for node in "node0", "node1":
        shutil.rmtree(node)
    bucket.requests.clear()
    on_ranks(4, train_on_two_nodes, url, output="resumed", time_limit=0.001, **settings)
    assert read_summary("resumed")["step"] == 21
    assert 8 <= len(bucket.fetched(SHARD)) <= 36 < len(shards) / 4


def test_failing_slow_cut_and_damaged_replies_change_nothing(bucket):
    train(pack(), "local")
    url = bucket.upload("pack", "pack")
    turns, faults = count(), [503, None, "flip", None, "cut", None, 500, None, None, "slow", None]
    met = Counter()

    def fault(method, key):
        met[kind := faults[next(turns) % len(faults)] if key.endswith(".safetensors") else None] += 1
        return kind

    bucket.fault = fault
    train(url, workers=2, cache_size=190_000)
    assert_same_run("local", "run")
    assert min(met.values()) >= 2 and len(met) == 6


def test_an_outage_is_said_and_training_goes_on_with_the_data_that_it_has(bucket, capsys):
    steps_in_outage = []

    class InOutage(Task):
        def after_step(self):
            if self.progress.step == 1:
                until(lambda: len(bucket.fetched(SHARD)) >= 18)
                bucket.fault = fail
            if bucket.fault is fail:
                steps_in_outage.append(self.progress.step)

    def fail(method, key):
        if "training goes on while there is data" in Path("run/log.txt").read_text() and len(steps_in_outage) > 2:
            bucket.fault = lambda method, key: None
        return 503

    train(pack(), "local", task=type("InOutage", (Task,), {}))
    train(bucket.upload("pack", "pack"), task=InOutage)
    assert "answers again" in capsys.readouterr().out and len(steps_in_outage) > 2
    assert_same_run("local", "run")


def test_a_frozen_store_is_named_while_it_is_waited_for(bucket, monkeypatch, capsys):
    url, said = pack(folder=f"{bucket.url}/pack"), []

    def freeze_until_said(method, key):
        for ending, words in ("pack.json", f"Waiting for {url}"), ("train/000009.safetensors", "000009.safetensors to"):
            while key.endswith(ending) and words not in "".join(said):
                said.extend(capsys.readouterr())
                time.sleep(0.05)

    monkeypatch.setattr(console, "_QUIET_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(prefetching, "_QUIET_WAIT_SECONDS", 0.5)
    bucket.fault = freeze_until_said
    assert train(url, hang_timeout=60).progress.step == 14
    assert "the next batch has waited" in Path("run/log.txt").read_text()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_that_stays_damaged_or_is_missing_ends_the_run_which_resumes_once_it_is_mended(bucket, workers):
    train(pack(), "local")
    url, key = bucket.upload("pack", "pack"), "pack/train/000009.safetensors"
    good = bucket.read(key)
    bucket.write(key, good[:5000] + bytes([good[5000] ^ 1]) + good[5001:])
    with pytest.raises(UsageError, match=f"{key} is damaged"):
        train(url, workers=workers, skip_bad_images=True, save_every=1)
    bucket.remove(key)
    with pytest.raises(UsageError, match=f"{key} is missing"):
        train(url, workers=workers, skip_bad_images=True)
    bucket.write(key, good)
    train(url, workers=workers)
    assert_same_run("local", "run")


def test_a_local_pack_is_verified_too():
    shard = Path(pack(), "train/000009.safetensors")
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UsageError, match=r"000009\.safetensors is damaged"):
        train("pack")


def test_the_index_is_made_once_and_is_kept_in_the_store_or_else_in_the_run(bucket, capsys):
    url = bucket.upload(write_tars(), "tars")
    pattern = f"{url}/{{train-{{000..011}},val-00{{0,1}}}}.tar"
    train(pattern, time_limit=0.001)
    assert "once to index them" in capsys.readouterr().out and len(bucket.listed("tars/.accel-trainer")) == 1
    train(pattern, cache_dir="bare machine")
    assert "once to index them" not in capsys.readouterr().out and not list(Path("run").glob("shard-index*"))

    bucket.remove("tars/.accel-trainer")
    bucket.fault = lambda method, key: 403 if method == "PUT" and key.startswith("tars/") else None
    output = f"{bucket.url}/run"
    assert on_ranks(4, train_on_two_nodes, pattern, output=output, time_limit=0.001, env=bucket.env)
    assert Path("node1/index").exists()
    train(pattern, output, cache_dir="another bare machine")
    assert "once to index them" not in capsys.readouterr().out and bucket.steps()[-1] == 14

    bucket.write("tars/train-003.tar", bucket.read("tars/train-004.tar"))
    with pytest.raises(UsageError, match="the data's train fingerprint was"):
        train(pattern)


def test_shards_come_over_plain_http_and_by_a_local_pattern():
    write_tars()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(Path.cwd()))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        train(f"{url}/tars/train-{{000..011}}.tar", val_fraction=0)
        train(f"{url}/{pack()}", "from a pack")
        with pytest.raises(UsageError, match=r"train-012\.tar, which does not exist"):
            train(f"{url}/tars/train-{{000..012}}.tar", "other")
        server.shutdown()
    train("tars/train-{000..011}.tar", "local", val_fraction=0)
    assert_same_run("run", "local")


@pytest.mark.parametrize(
    "labels",
    [
        {"target": "multilabel", "label_column": "tags", "class_weights": "balanced"},
        {"target": "regression", "label_column": "area", "mixup": 0},
        {"class_weights": "balanced", "aug_repeats": 3},
    ],
    ids=str,
)
def test_other_kinds_of_label_are_scored_as_from_the_local_files(bucket, labels):
    url = bucket.upload(write_tars(), "tars")
    flags = [word for name in ("target", "label_column") if name in labels for word in (f"--{name}", labels[name])]
    local = train("tars", "local", **labels)
    for name, data in ("tars", url), ("pack", pack("tars", f"{bucket.url}/pack", *flags)):
        streamed = train(data, f"from {name}", **labels)
        assert streamed.classes == local.classes
        torch.testing.assert_close(streamed._label_kind.facts(), local._label_kind.facts())
        torch.testing.assert_close(streamed.class_weights, local.class_weights)
        scores = [Task.load("local", model="toys:Stateful", data=each).evaluate() for each in (data, "tars")]
        assert scores[0] == scores[1]


def test_without_a_validation_split_shuffled_shards_hold_out_their_last_images_and_sorted_ones_are_refused(bucket):
    trainer = train(pack("photos/train"), val_fraction=0.25)
    train_rows, val_rows = (each.shards.rows for each in trainer.datasets[:2])
    assert (train_rows, val_rows) == (range(72), range(72, 96)) and len(set(trainer.datasets.val.labels)) == 3
    assert Task.load("run", model="toys:Stateful").evaluate()["val/top1"] == read_summary()["best"]["score"]
    with pytest.raises(UsageError, match="hold out different ones"):
        Task.load("run", model="toys:Stateful", data="photos/train").evaluate()
    train(bucket.upload(write_tars("mixed", ["train"], shuffled=True), "mixed"), "from tars")
    assert read_metrics("from tars")[-1]["val/samples"] == 10
    for data in bucket.upload(write_tars("sorted", ["train"]), "sorted"), pack("photos/train", "p", "--shuffle=False"):
        with pytest.raises(UsageError, match="not evenly spread"):
            train(data, "other")


def test_what_a_stream_cannot_do_is_refused_before_training(bucket):
    url = pack(folder=f"{bucket.url}/pack")
    cli.main(["pack", "photos", "whole", "--workers", "0"])

    class AtRandom(Task):
        def build_loaders(self):
            return {
                "train": self.image_loader(torch.utils.data.Subset(self.datasets.train, range(50)), training=True)
            }, {}

    for message, settings in {
        "needs a cache of .* Raise --cache-size": {"cache_size": "20KB"},
        "must be a size such as": {"cache_size": "lots"},
        "Use --class-weights balanced": {"balanced_sampling": True},
        "--folds is 3": {"folds": 3, "fold": 0},
        "Remove --stage": {"stage": "disk"},
        "cannot be read in any order": {"task": AtRandom},
        "is a pack without shards": {"data": bucket.upload("whole", "whole")},
        "To stream a folder of images, pack it": {"data": bucket.upload("photos/val", "photos")},
        "its bucket does not exist": {"data": "s3://no-such-bucket/data"},
        "is not expanded": {"data": f"{bucket.url}/train-*.tar"},
        "braces do not match": {"data": f"{bucket.url}/train-{{0..9.tar"},
    }.items():
        with pytest.raises(UsageError, match=message):
            train(**{"data": url} | settings)
        assert not Path("run").exists()
    bucket.fault = lambda method, key: 403
    with pytest.raises(UsageError, match="Check the credentials"):
        train(url)
    bucket.fault = lambda method, key: None
    for arguments in [url, "again", "--shard-size", "1MB"], ["photos", url, "--shard-size", "1MB"]:
        assert command("pack", *arguments, env=bucket.env).statuses == [2]


def test_the_tools_work_on_streamed_data(bucket):
    url = pack(folder=f"{bucket.url}/pack")
    assert train(url, quick=True).progress.step == 2
    assert train(url, "overfitted", overfit=1, report=True).progress.step == 14
    flags = "--data", url, "--model", "toys:Stateful", "--img-size", 12, "--batch-size", 12, "--workers", 0
    for tool in ["lr-find"], ["bench", "--steps", 3]:
        ended = command(*tool, *flags, env=bucket.env)
        assert ended.statuses == [0], ended.err


def test_a_stored_pack_of_format_3_gives_its_images_and_its_order():
    stored = ROOT / "tests/fixtures/pack_v3"
    splits = found(str(stored))
    images = [splits.train[index] for index in range(len(splits.train))]
    assert splits.train.classes == ["blue", "green", "red"] and len(splits.val) == 3
    for image, label in images:
        assert (
            isinstance(image, Image.Image)
            and np.asarray(image)[0, 0].tolist() == [[0, 0, 200], [0, 200, 0], [200, 0, 0]][label]
        )
    loader, _ = image_loaders(Accelerator(cpu=True), stored, batch_size=6, img_size=4, workers=0)
    assert [labels.tolist() for _, labels in loader] == [[1, 2, 2, 0, 0, 0], [2, 1, 2, 0, 1, 1]]
