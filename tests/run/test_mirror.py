"""--output URL: the store holds a run that any machine can resume, whatever the store does meanwhile."""

import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from object_store import be_quick, until
from processes import command, on_ranks, start
from toys import assert_same_run, fit, mlp, points, read_summary, write_images

from trainer import ImageClassifier, Trainer, UsageError, cli, load_weights
from trainer.core import stores
from trainer.fit.runtime import runtime_of
from trainer.run.remote import lease
from trainer.run.removal import UNFINISHED

SETTINGS = {"steps": 12, "eval_every": 3, "micro_batch_size": 4, "model_ema": True, "cache_dir": "cache"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    be_quick(monkeypatch.setattr)


class Task(Trainer):
    """It signals itself after step SIGNAL_AFTER, and waits in step 7 while there is a file named hold."""

    def after_step(self):
        if self.progress.step == int(os.environ.get("SIGNAL_AFTER", 0)):
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        if self.progress.step == 7 and Path("hold").exists():
            Path("held").write_text(str(os.getpid()))
            until(lambda: not Path("hold").exists())

    def end_evaluation(self):
        if self.accelerator.is_main_process and self.progress.step == 3:
            Path(self.config.output, "notes.txt").write_text("the task's own")


def train(output, task=Task, **settings):
    return fit(task, mlp(norm=True, dropout=0.2), val_data=points(30, seed=1), output=output, **SETTINGS | settings)


def train_in_rank(output, **settings):
    be_quick()
    train(output, **settings)


def in_thread(*args, **kwargs):
    """Starts ranks, and returns a function that waits for their end."""
    ended = []
    thread = threading.Thread(target=lambda: ended.append(start(*args, **kwargs)))
    thread.start()
    return lambda: (thread.join(), ended[0])[1]


def working_folder(cache="cache"):
    (folder,) = Path(cache).glob("runs/*/run")
    return folder


def test_the_store_gets_the_run_that_a_local_folder_gets_with_each_state_json_last(bucket):
    train("local", keep=2)
    trainer = train(f"{bucket.url}/run", keep=2)
    assert_same_run("local", bucket.download("run", "copy"))
    local = {str(file.relative_to("local")) for file in Path("local").rglob("*") if file.is_file()} - {".lock"}
    assert {key.removeprefix("run/") for key in bucket.listed()} == local and "notes.txt" in local
    assert read_summary("copy")["output"] == trainer.config.output == f"{bucket.url}/run"
    for step in bucket.steps():
        written = [each.key for each in bucket.requests if each.method == "PUT" and f"step-{step:08d}/" in each.key]
        first = written.index(f"run/checkpoints/step-{step:08d}/state.json")
        assert sum(key.endswith(".safetensors") for key in written[:first]) >= 6
    assert trainer.fit()["status"] == "finished"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stop_waits_for_its_upload_and_a_bare_machine_resumes(bucket, ranks):
    train("local", bitwise=True)
    bucket.fault = lambda method, key: "slow" if method == "PUT" and "checkpoints" in key else None
    env = bucket.env | {"SIGNAL_AFTER": 4, "SIGNAL": int(signal.SIGTERM)}
    ended = start(ranks, train_in_rank, f"{bucket.url}/run", bitwise=True, env=env)
    assert ended.statuses == [143] * ranks, ended.err
    summary = json.loads(bucket.read("run/summary.json"))
    assert summary["status"] == "stopped" and bucket.steps() == [3, summary["step"]]
    assert not bucket.listed("run/.leases")
    shutil.rmtree("cache")
    bucket.fault = lambda method, key: None
    on_ranks(3 - ranks, train_in_rank, f"{bucket.url}/run", bitwise=True, env=bucket.env)
    assert_same_run("local", bucket.download("run", "copy"))
    assert (working_folder() / "notes.txt").read_text() == "the task's own"
    assert len(Path("copy/provenance.jsonl").read_text().splitlines()) == 2


def test_keep_prunes_the_store_also_of_what_this_machine_never_had(bucket):
    env = bucket.env | {"SIGNAL_AFTER": 8, "SIGNAL": int(signal.SIGTERM)}
    start(1, train_in_rank, f"{bucket.url}/run", keep=0, save_every=1, env=env)
    assert bucket.steps() == [1, 2, 3, 4, 5, 6, 7, 8]
    bucket.write(f"run/checkpoints/step-00000009/{UNFINISHED}", bucket.read("run/checkpoints/step-00000008/state.json"))
    bucket.write("run/checkpoints/step-00000009/model.safetensors", b"what a killed job left")
    shutil.rmtree("cache")
    bucket.requests.clear()
    best = train(f"{bucket.url}/run", keep=2, save_every=5).progress.best["train"]["step"]
    assert {int(re.search(r"step-(\d+)", key)[1]) for key in bucket.listed("run/checkpoints")} == {10, 12, best}
    assert len({each.key.split("/")[2] for each in bucket.fetched("checkpoints/.*safetensors")}) <= 2


def test_a_second_job_is_refused_and_a_dead_one_is_replaced(bucket, capsys):
    train("local")
    url = f"{bucket.url}/run"
    Path("hold").touch()
    end = in_thread(1, train_in_rank, url, env=bucket.env)
    until(lambda: Path("held").exists() and 6 in bucket.steps())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "SECONDS", 30)  # A busy machine must not make the first job seem dead.
        for cache in "cache", "other machine":
            with pytest.raises(UsageError, match="Another job is running in s3://"):
                train(url, cache_dir=cache)
    os.kill(int(Path("held").read_text()), signal.SIGKILL)
    assert end().statuses == [-signal.SIGKILL] and len(bucket.listed("run/.leases")) == 1
    Path("hold").unlink()
    train(url, cache_dir="other machine")
    assert "resumed at step 6" in capsys.readouterr().out
    assert_same_run("local", bucket.download("run", "copy"))


def test_of_jobs_that_start_together_one_at_a_time_gets_the_lease(bucket):
    leases = [
        lease.Lease(stores.RemoteFolder(f"{bucket.url}/run", ""), f"{n:032x}", f"{n:032x}", print) for n in range(4)
    ]

    def take(each):
        try:
            return each.take() is None
        except UsageError:
            return False

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "SECONDS", 12)
        taken = stores.in_parallel(take, leases)
        for each in leases:
            each.release()
    assert sum(taken) == 1


def test_a_job_that_was_replaced_while_it_was_frozen_writes_nothing_more(bucket):
    url = f"{bucket.url}/run"
    Path("hold").touch()
    end = in_thread(1, train_in_rank, url, env=bucket.env)
    until(lambda: Path("held").exists() and 6 in bucket.steps())
    time.sleep(1)
    os.kill(frozen := int(Path("held").read_text()), signal.SIGSTOP)
    Path("hold").unlink()

    def stored():
        return {key: bucket.read(key) for key in bucket.listed() if ".leases" not in key}

    class SlowToPrepare(Task):
        def build_models(self):
            before = stored()
            os.kill(frozen, signal.SIGCONT)
            assert "taken over by another job" in end().err and stored() == before
            return super().build_models()

    assert train(url, SlowToPrepare, cache_dir="other machine", accept_changes=True).progress.step == 12


def test_a_local_checkpoint_that_has_lost_a_file_holds_up_no_other(bucket, capsys):
    class Losing(Task):
        def after_step(self):
            if self.progress.step == 2:
                bucket.fault = lambda method, key: 503
            if self.progress.step == 8:
                runtime_of(self).run.checkpoints.wait()
                (working_folder() / "checkpoints/step-00000003/model.safetensors").unlink()
                bucket.fault = lambda method, key: None

    train(f"{bucket.url}/run", Losing, keep=0)
    assert bucket.steps() == [6, 9, 12] and "so that checkpoint is not uploaded" in capsys.readouterr().out


def test_slow_failing_and_cut_replies_are_retried(bucket):
    train("local")
    turns = count()
    faults = [None, 500, None, "cut", None, None, 503, None, None, None, None] * 9 + ["slow"]
    bucket.fault = lambda method, key: faults[next(turns) % len(faults)] if key else None
    env = bucket.env | {"SIGNAL_AFTER": 4, "SIGNAL": int(signal.SIGTERM)}
    assert start(1, train_in_rank, f"{bucket.url}/run", env=env).statuses == [143]
    shutil.rmtree("cache")
    train(f"{bucket.url}/run")
    assert_same_run("local", bucket.download("run", "copy"))


def test_an_outage_stops_neither_training_nor_saving_and_the_mirror_catches_up(bucket, capsys):
    saved_meanwhile = []

    class InOutage(Task):
        def after_step(self):
            if self.progress.step == 2:
                bucket.fault = lambda method, key: 503
            if self.progress.step == 11:
                runtime_of(self).run.checkpoints.wait()
                until(lambda: "Training goes on" in (working_folder() / "log.txt").read_text())
                saved_meanwhile.extend(sorted(path.name[-2:] for path in working_folder().glob("checkpoints/*")))
                assert not bucket.steps()
                bucket.fault = lambda method, key: None

    train("local", keep=0)
    train(f"{bucket.url}/run", InOutage, keep=0)
    assert saved_meanwhile == ["03", "06", "09"] and bucket.steps() == [3, 6, 9, 12]
    assert "accepts uploads again" in capsys.readouterr().out
    assert_same_run("local", bucket.download("run", "copy"))


def test_a_run_that_ends_in_an_outage_says_so_and_the_same_command_uploads_it(bucket):
    class CutOff(Task):
        def after_step(self):
            if self.progress.step == 2:
                bucket.fault = lambda method, key: 500

    train("local")
    with pytest.raises(UsageError, match=r"The run is safe in .*the same command on this machine uploads it"):
        train(f"{bucket.url}/run", CutOff, hang_timeout=3)
    bucket.fault = lambda method, key: None
    assert not bucket.steps()
    train(f"{bucket.url}/run", CutOff)
    assert_same_run("local", bucket.download("run", "copy"))


def test_a_copy_that_is_ahead_of_a_removed_run_is_set_aside(bucket, capsys):
    train(f"{bucket.url}/run")
    bucket.remove("run/")
    assert train(f"{bucket.url}/run", steps=6).progress.step == 6
    assert "this machine's copy is now" in capsys.readouterr().out and bucket.steps() == [3, 6]
    assert read_summary(working_folder().with_name("run-set-aside"))["step"] == 12


def contents(bucket):
    return {key.removeprefix("run/"): bucket.read(key) for key in bucket.listed()}


@pytest.mark.parametrize("has_record", [True, False], ids=["", "made by 1.1"])
def test_an_old_copy_neither_replaces_newer_files_nor_brings_deleted_ones_back(bucket, has_record):
    url = f"{bucket.url}/run"
    train(url, keep=0)
    for name in "export/model.safetensors", "todo.txt":
        bucket.write(f"run/{name}", b"first")
    train(url, keep=0)
    assert (working_folder() / "todo.txt").read_text() == "first"
    if not has_record:
        bucket.remove("run/.accel-trainer-files")
        bucket.remove("run/steps.bin")
        for file in [*Path("cache").rglob(".accel-trainer-*"), *Path("cache").rglob("steps.bin")]:
            file.unlink()
    bucket.write("run/notes.txt", b"the user's newer")
    bucket.write("run/export/model.safetensors", b"newer")
    bucket.remove("run/todo.txt")
    bucket.remove("run/checkpoints/step-00000003")
    train(url, keep=0, steps=15, accept_changes=True)
    stored = contents(bucket)
    assert (stored["notes.txt"], stored["export/model.safetensors"]) == (b"the user's newer", b"newer")
    assert bucket.steps() == [6, 9, 12, 15] and not [name for name in stored if "todo" in name or "conflict" in name]
    assert (working_folder() / "notes.txt").read_text() == "the user's newer"


def test_a_file_that_has_changed_on_both_sides_is_kept_twice(bucket):
    class Noting(Task):
        def after_step(self):
            if self.progress.step == 2:
                bucket.write("run/notes.txt", b"the user's, during the run")

    train(f"{bucket.url}/run", Noting)
    (working_folder() / "plan.txt").write_text("from here")
    bucket.write("run/plan.txt", b"from there")
    train(f"{bucket.url}/run", Noting)
    stored = contents(bucket)
    assert (stored["notes.txt"], stored["plan.txt"]) == (b"the user's, during the run", b"from there")
    assert {content for name, content in stored.items() if "conflict" in name} == {b"the task's own", b"from here"}


def test_weights_that_were_kept_from_a_checkpoint_are_neither_pruned_nor_overwritten(bucket):
    train(f"{bucket.url}/run", keep=0)
    kept = {step: f"run/checkpoints/step-{step:08d}/model.safetensors" for step in (3, 12)}
    for key in kept.values():
        bucket.remove(key.removesuffix("model.safetensors"))
        bucket.write(key, b"kept")
    train(f"{bucket.url}/run", keep=1, cache_dir="other machine")
    assert 12 in bucket.steps() and list(contents(bucket).values()).count(b"kept") == 2


@pytest.mark.parametrize("name", ["summary.json", ".job"])
def test_another_programs_folder_in_a_store_is_refused_untouched(bucket, name):
    for each in name, "config.yaml", "log.txt":
        bucket.write(f"run/{each}", b'{"accuracy": 0.9}')
    with pytest.raises(UsageError, match="is not a run"):
        train(f"{bucket.url}/run")
    assert {each.method for each in bucket.requests} <= {"GET", "HEAD"}


def test_a_download_that_is_damaged_once_is_repeated_and_a_damaged_checkpoint_is_set_aside(bucket, capsys):
    train("local")
    start(1, train_in_rank, f"{bucket.url}/run", env=bucket.env | {"SIGNAL_AFTER": 7, "SIGNAL": int(signal.SIGTERM)})
    shutil.rmtree("cache")
    bucket.write("run/checkpoints/step-00000007/model.safetensors", b"rot")
    seen = set()
    bucket.fault = lambda method, key: (
        (method == "GET" and "06/" in key and not (key in seen or seen.add(key)) and "flip") or None
    )
    train(f"{bucket.url}/run")
    out = capsys.readouterr().out
    assert "resumed at step 6" in out and "step-00000007/model.safetensors is damaged" in out
    assert any("damaged-step-00000007" in key for key in bucket.listed())
    assert_same_run("local", bucket.download("run", "copy"))


@pytest.mark.parametrize("denied", ["PUT", "GET", "DELETE"])
def test_a_missing_right_is_refused_before_training(bucket, denied):
    bucket.fault = lambda method, key: 403 if method == denied else None
    with pytest.raises(UsageError, match=r"AccessDenied.*Check the credentials"):
        train(f"{bucket.url}/run")
    assert not list(Path("cache").glob("runs/*/run"))


def test_a_wrong_bucket_a_dead_server_and_a_folder_in_use_are_refused(bucket, monkeypatch):
    with pytest.raises(UsageError, match="Check the bucket's name"):
        train("s3://no-such-bucket/run")
    assert "no-such-bucket" not in {each["Name"] for each in bucket.client.list_buckets()["Buckets"]}
    bucket.write("photos/cat.jpg", b"mine")
    with pytest.raises(UsageError, match=r"is not a run, and holds cat\.jpg"):
        train(f"{bucket.url}/photos")
    assert bucket.listed() == ["photos/cat.jpg"]
    with pytest.raises(UsageError, match="cannot be opened"):
        train("nonsense://bucket/run")
    bucket.fault = lambda method, key: 503
    with pytest.raises(UsageError, match=r"cannot be read: .*Unavailable"):
        train(f"{bucket.url}/run")


def test_the_missing_extra_is_named():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "s3fs", None)
        patch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
        with pytest.raises(UsageError, match=r"pip install 'accel-trainer\[s3\]'"):
            train("s3://bucket/run")


@pytest.mark.parametrize(
    "url",
    ["s3://id:hun/ter2@bucket/run", "https://hunter2@127.0.0.1/run", "http://127.0.0.1:9/run?X-Amz-Signature=hunter2"],
)
def test_a_credential_in_a_url_is_refused_without_being_repeated(url):
    attempts = [lambda name=name: Trainer.Config(**{name: url}) for name in ("output", "fork", "initial_checkpoint")]
    for attempt in (
        *attempts,
        lambda: Trainer.load(url),
        lambda: ImageClassifier(ImageClassifier.Config(data=url)).fit(),
    ):
        with pytest.raises(UsageError, match="put the credentials in") as refusal:
            attempt()
        assert "ter2" not in str(refusal.value)
    assert not list(Path().iterdir())


def test_no_credential_reaches_the_runs_files(bucket, monkeypatch, capsys):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--database=postgres://me:hunter2@127.0.0.1/db"])
    train(f"{bucket.url}/run", report=True)
    everything = b"".join(map(bucket.read, bucket.listed())) + capsys.readouterr().out.encode()
    assert b"postgres://127.0.0.1/db" in everything
    assert not re.search(b"hunter2|dummy-secret|dummy-id", everything)


def test_quick_has_its_own_place_in_the_store(bucket):
    for _ in range(2):
        assert train(f"{bucket.url}/run", quick=True).progress.step == 2
    assert bucket.steps("run/quick") == [2]
    train(f"{bucket.url}/run")
    assert bucket.steps("run/quick") == [2] and bucket.steps()[-1] == 12


def test_any_file_system_of_fsspec_can_be_the_store():
    train("local")
    url = f"file://{Path.cwd()}/store/run"
    assert start(1, train_in_rank, url, env={"SIGNAL_AFTER": 5, "SIGNAL": int(signal.SIGTERM)}).statuses == [143]
    shutil.rmtree("cache")
    train(url)
    assert_same_run("local", "store/run")


def test_a_long_listing_is_read_to_its_end(bucket):
    store = stores.RemoteFolder(f"{bucket.url}/folder", "")
    stores.in_parallel(lambda number: bucket.write(f"folder/many/{number}", b""), range(1001))
    assert len(store.entries("many")) == 1001


FLAGS = "--data data --model resnet10t --img-size 16 --batch-size 8 --steps 6 --eval-every 2 --model-ema --workers 0"


def test_each_command_reads_a_run_at_a_url_as_it_reads_a_local_one(bucket, capsys):
    write_images("data")

    def run(*words):
        capsys.readouterr()
        cli.main([str(word) for word in words])
        return capsys.readouterr().out

    run("train", *FLAGS.split(), "--output", "run")
    url = bucket.upload("run", "run")
    assert run("eval", url, "--json") == run("eval", "run", "--json")
    assert not bucket.fetched("optimizer")
    last = "checkpoints/step-00000006"
    assert run("eval", f"{url}/{last}", "--json", "--weights", "ema") == run(
        "eval", f"run/{last}", "--json", "--weights", "ema"
    )
    predictions = run("predict", "run", "data/red", "--json")
    assert run("predict", url, "data/red", "--json") == predictions

    run("export", url, f"{bucket.url}/export")
    assert [each.key for each in bucket.requests if each.method == "PUT"][-1] == "export/state.json"
    assert run("predict", f"{bucket.url}/export", "data/red", "--json") == predictions
    assert "is not empty" in command("export", url, f"{bucket.url}/export", env=bucket.env).err
    run("export", url, f"{bucket.url}/onnx", "--format", "onnx")
    labels = [row["label"] for row in json.loads(run("predict", f"{bucket.url}/onnx", "data/red", "--json"))]
    assert labels == [row["label"] for row in json.loads(predictions)]
    run("average", url, "--last", 2, "--output", f"{bucket.url}/mean", "--batches", 1)
    assert "mean/model.safetensors" in bucket.listed()

    bucket.remove("run/report.html")
    run("report", url)
    assert b"data:image/jpeg" in bucket.read("run/report.html") or b"Confusion" in bucket.read("run/report.html")
    assert f"{bucket.name}/run" in run("report", url, "run", "--output", "both.html")
    for missing in ["eval", f"{bucket.url}/none"], ["report", f"{bucket.url}/none"], ["predict", "run", f"{url}/a.png"]:
        ended = command(*missing, env=bucket.env)
        assert ended.statuses == [2] and "Traceback" not in ended.err


def test_what_was_loaded_from_a_store_is_named_by_its_url(bucket, capsys):
    write_images("data")
    cli.main(["train", *FLAGS.split(), "--output", "run"])
    url = bucket.upload("run", "run")
    fourth, last = f"{url}/checkpoints/step-00000004", f"{url}/checkpoints/step-00000006"
    cli.main(["export", last, f"{bucket.url}/onnx", "--format", "onnx"])
    assert f"Loaded the model weights of {last}." in "".join(capsys.readouterr())
    onnx = ImageClassifier.load(f"{bucket.url}/onnx")
    assert f"Loaded {bucket.url}/onnx/model.onnx " in "".join(capsys.readouterr())
    with pytest.raises(UsageError, match=f"^{bucket.url}/onnx is an ONNX export"):
        onnx.export("again")

    cli.main(["average", url, "--last", "2", "--output", "mean", "--batches", "1"])
    assert f"{fourth} (model)" in "".join(capsys.readouterr())
    averaged = json.loads(Path("mean/state.json").read_text())["averaged"]
    assert averaged == [f"run/checkpoints/step-0000000{step} (model)" for step in (4, 6)]

    assert load_weights(ImageClassifier.load("run").model, last).source == f"{last}/model.safetensors"
    bucket.write("notes.pth", b"These are not weights.")
    with pytest.raises(UsageError, match=f"^{bucket.url}/notes.pth "):
        load_weights(mlp(), f"{bucket.url}/notes.pth")


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-00000004"])
def test_a_fork_of_a_url_is_the_fork_of_the_folder_and_outlives_it(bucket, source):
    write_images("data")
    cli.main(["train", *FLAGS.split(), "--output", "run"])
    bucket.upload("run", "run")
    changes = "--steps", "9", "--lr", "0.01"
    cli.main(["train", "--fork", source, "--output", "local", *changes])
    fork = ["train", "--fork", f"{bucket.url}/{source}", "--output", f"{bucket.url}/fork", *changes]
    cli.main([*fork, "--time-limit", "0.001", "--cache-dir", "cache"])
    bucket.remove("run/")
    cli.main([*fork, "--cache-dir", "other machine"])
    assert_same_run("local", bucket.download("fork", "copy"))
    parent = json.loads(Path("copy/provenance.jsonl").read_text().splitlines()[0])["parent"]
    assert parent["checkpoint"].startswith(f"{bucket.url}/run/checkpoints/step-")


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-00000009", "weights.pth"])
def test_initial_weights_come_from_a_url(bucket, source):
    torch.save(train("run").model.state_dict(), "weights.pth")
    bucket.upload("run", "run")
    bucket.write("weights.pth", Path("weights.pth").read_bytes())
    train("local", initial_checkpoint=source)
    train("other", initial_checkpoint=f"{bucket.url}/{source}")
    assert_same_run("local", "other")
