"""The product deletes and replaces only files that it wrote, wherever a user keeps others."""

import ast
import json
import os
import random
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from object_store import be_quick
from processes import ROOT
from toys import assert_same_run, fit, last_checkpoint, points, read_summary, write_images

from trainer import RunLog, Trainer, UsageError, cli
from trainer.core.ownership import RECORD, Record

FLAGS = shlex.split("--data data --model test_resnet --img-size 16 --batch-size 8 --eval-every 2 --keep 1 --workers 0")
LIKELY_NAMES = f"""
    notes.txt README.md labels.csv best.pth ema.safetensors results.json fig.png config.json train-000000.tar
    step-99999999.png step-notes.txt model.unfinished .unfinished-notes .notes.{"0" * 32} .gitignore {"a" * 32}
    {"b" * 32}.json photos/cat.jpg shards/train-000000.tar claims/2024.json claims/2024.lock .leases/flat-2024
""".split()


def trainer(*words):
    cli.main([str(word) for word in words])


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    be_quick(monkeypatch.setattr)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("home"))


class UsersFiles:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.files = {}

    def write(self, file, content=None):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        self.files[Path(file)] = content or f"the user's {file}"
        Path(file).write_text(self.files[Path(file)])

    def scatter(self, *roots):
        """Into each folder that is there by now, but not into those that were scattered themselves."""
        folders = {each for root in roots for each in (Path(root), *Path(root).rglob("*")) if each.is_dir()}
        for folder in sorted(folders):
            is_users = any(file.parent == folder for file in self.files) and all(
                each in self.files for each in folder.iterdir()
            )
            for name in [] if is_users else self.random.sample(LIKELY_NAMES, 8):
                if not (folder / name).exists():
                    self.write(folder / name)

    def assert_unchanged(self):
        assert {file: file.read_text() if file.exists() else None for file in self.files} == self.files


class Drawing(Trainer):
    def end_evaluation(self):
        self.log.media.images("samples", self.progress.step, torch.rand(2, 3, 4, 4))


@pytest.mark.parametrize("seed", [0, 1])
def test_scattered_files_outlast_every_command(seed):
    write_images("data", each=10)
    users = UsersFiles(seed)
    store = f"file://{Path.cwd()}/store"
    trainer("pack", "data", "pack", "--size", 16, "--shard-size", "8KB")
    streamed = "--data", f"file://{Path.cwd()}/pack", "--cache-dir", "cache", "--cache-size", "400KB", "--report=false"
    commands = [
        ("train", *FLAGS, "--steps", 4, "--output", "out/run"),
        ("train", *FLAGS, "--steps", 8, "--output", "out/run", "--accept-changes", "--keep", 2),
        ("train", "--fork", "out/run", "--steps", 10, "--output", "out/fork", "--report=false"),
        ("eval", "out/run", "--predictions", "out/predictions.csv"),
        ("eval", "out/fork", "--predictions", "out/predictions.csv"),
        ("report", "out/run"),
        ("report", "out/run", "out/fork", "--output", "out/both.html"),
        ("export", "out/run", "out/export"),
        ("average", "out/run", "--last", 2, "--output", "out/mean", "--batches", 1),
        ("train", *FLAGS, *streamed, "--steps", 4, "--output", f"{store}/run"),
        ("eval", f"{store}/run", "--cache-dir", "cache"),
        ("train", *FLAGS, *streamed, "--steps", 8, "--output", f"{store}/run", "--accept-changes", "--cache-dir", "b"),
        ("train", *FLAGS, *streamed, "--steps", 12, "--output", f"{store}/run", "--accept-changes"),
        ("eval", f"{store}/run", "--cache-dir", "cache"),
        ("report", f"{store}/run", "--cache-dir", "cache"),
        ("report", f"{store}/run", "--cache-dir", "cache"),
    ]
    for folder in "out/run", "cache":
        Path(folder).mkdir(parents=True)
    for command in commands:
        users.scatter("out", "home", "store")
        users.scatter(*(each for each in Path().glob("cache/*") if each.name != "runs" and "." not in each.name))
        trainer(*command)
        users.assert_unchanged()
    assert read_summary("store/run")["step"] == 12
    for run in "out/run", "store/run":  # The product still removes its own.
        assert len(list(Path(run).glob("checkpoints/*/model.safetensors"))) <= 3


@pytest.mark.parametrize("place", ["out", "file://{}/out"])
def test_a_quick_run_replaces_only_the_last_quick_run(place):
    users, output = UsersFiles(), place.format(Path.cwd())
    for _ in range(2):
        fit(Drawing, val_data=points(9), output=output, quick=True)
        for name in "photos/cat.jpg", "notes.txt", "checkpoints/best.pth", "media/samples/step-00000007.png":
            users.write(f"out/quick/{name}")
    users.assert_unchanged()
    assert len(Path("out/quick/provenance.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("place", ["out", "file://{}/out"])
def test_a_recipe_that_says_quick_does_not_make_its_folder_a_quick_run(place):
    users = UsersFiles()
    users.write("out/quick/config.yaml", "quick: true\ndata: out/quick/photos\n")
    users.write("out/quick/photos/cat.jpg")
    with pytest.raises(UsageError, match=r"config\.yaml"):
        fit(output=place.format(Path.cwd()), quick=True)
    users.assert_unchanged()


def test_a_users_file_in_a_quick_runs_checkpoint_is_set_aside_for_the_next():
    fit(quick=True)
    (last_checkpoint("run/quick") / ".DS_Store").write_text("the user's")
    assert fit(quick=True).progress.step == 2
    assert [file.read_text() for file in Path("run/quick").glob("checkpoints/kept-step-*/*")] == ["the user's"]


def test_a_quick_run_whose_removal_was_cut_short_is_still_replaced(monkeypatch):
    def interrupted(path, unlink=Path.unlink, **options):
        if path.name == "provenance.jsonl":
            raise KeyboardInterrupt
        unlink(path, **options)

    fit(quick=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", interrupted)
        fit(quick=True)
    fit(quick=True)
    assert len(Path("run/quick/provenance.jsonl").read_text().splitlines()) == 1


def test_a_real_run_whose_recipe_was_edited_is_not_taken_for_a_quick_one():
    fit(output="out/quick")
    with Path("out/quick/config.yaml").open("a") as recipe:
        recipe.write("quick: true\n")
    with pytest.raises(UsageError, match="holds a real run"):
        fit(output="out", quick=True)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("labels.csv", "eval test_resnet --predictions labels.csv"),
        ("fig.png", "report run --output fig.html"),
        ("fig.html", "report run --output fig.html"),
        ("fig.png", "report run --output file://{}/fig.html"),
        ("run/curves.png", "report run"),
        ("lr-find.png", "lr-find digits"),
        ("trace.json", "bench digits --profile"),
    ],
)
def test_an_output_is_refused_in_place_of_a_users_file(name, command, capsys):
    fit(val_data=points(9))
    (users := UsersFiles()).write(name)
    with pytest.raises(SystemExit):
        trainer(*command.format(Path.cwd()).split())
    users.assert_unchanged()
    assert f"{Path(name).name} would be lost" in capsys.readouterr().err
    assert [file.name for file in Path().glob("*.html")] == ["fig.html"] * (name == "fig.html")


def test_an_output_is_replaced_until_the_user_has_edited_it(capsys):
    for run, steps in ("a", 4), ("b", 6):
        fit(val_data=points(9), output=run, steps=steps)
    pages = []
    for run in "ab":
        trainer("report", run, "--output", "page.html")
        pages.append(Path("page.html").read_text())
    assert pages[0] != pages[1]
    (users := UsersFiles()).write("page.html", pages[1] + "<p>My conclusion</p>")
    with pytest.raises(SystemExit):
        trainer("report", "a", "--output", "page.html")
    users.assert_unchanged()


@pytest.mark.parametrize("place", ["run", "file://{}/run"])
def test_a_run_without_its_checkpoints_is_refused_and_keeps_its_results(place):
    fit(val_data=points(9), output=place.format(Path.cwd()))
    shutil.rmtree("run/checkpoints")
    before = {name: Path("run", name).read_text() for name in ("metrics.jsonl", "summary.json")}
    with pytest.raises(UsageError, match="reached step 10, but its checkpoints are gone"):
        fit(val_data=points(9), output=place.format(Path.cwd()))
    assert {name: Path("run", name).read_text() for name in before} == before


@pytest.mark.parametrize("place", ["run", "file://{}/run"])
def test_the_record_of_a_removed_run_covers_nothing(place):
    output = place.format(Path.cwd())
    fit(output=output)
    for entry in Path("run").glob("[!.]*"):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    (users := UsersFiles()).write("run/config.yaml")
    with pytest.raises(UsageError, match=r"config\.yaml"):
        fit(output=output)
    users.assert_unchanged()
    Path("run/config.yaml").unlink()
    name = "bad_images.txt" if place == "run" else "notes.txt"  # A store refuses each name that a run may write.
    users.write(f"run/{name}")
    fit(output=output)
    assert not Record(Path("run")).owns(name)


def test_a_copy_that_was_brought_up_to_date_without_its_hidden_files_goes_on():
    settings = {"val_data": points(9), "eval_every": 2, "keep": 0}
    fit(Drawing, output="unbroken", **settings)
    shutil.copytree("unbroken", "run")
    shutil.rmtree("run/checkpoints/step-00000010")
    Path("run", RECORD).write_text(Path("run", RECORD).read_text().replace("step-00000010.png", ""))
    fit(Drawing, **settings)
    assert_same_run("run", "unbroken")


def test_links_in_a_store_neither_fill_the_cache_nor_stop_the_run():
    settings = {"output": f"file://{Path.cwd()}/run", "keep": 0, "save_every": 4}
    fit(**settings)
    Path("run/data").symlink_to(write_images("photos", each=1).resolve())
    Path("run/best.safetensors").symlink_to("checkpoints/step-00000001/model.safetensors")
    shutil.rmtree("run/checkpoints/step-00000010")
    Path("run/checkpoints/step-00000010").symlink_to("a disk that is not mounted")
    fit(**settings, cache_dir="other", hang_timeout="1s")
    assert (last_checkpoint() / "state.json").exists() and not list(Path("other").rglob("*.png"))
    assert [link.is_symlink() for link in Path("run").glob("checkpoints/damaged-*")] == [True]


def test_a_machines_copy_with_a_damaged_state_json_gives_way_to_the_store():
    settings = {"output": f"file://{Path.cwd()}/run", "val_data": points(9), "save_every": 4}
    fit(**settings)
    (manifest,) = Path("home").rglob("step-00000010/state.json")
    manifest.write_text("{")
    assert fit(**settings).progress.step == 10
    assert manifest.read_text() == (last_checkpoint() / "state.json").read_text()


@pytest.mark.parametrize("place", ["run", "file://{}/run"])
def test_a_checkpoint_that_was_moved_and_linked_back_is_resumed_and_left_alone(place):
    settings = {"keep": 1, "save_every": 2, "sched": "constant", "warmup_steps": 0, "accept_changes": True}
    fit(output="unbroken", **settings)
    fit(output=place.format(Path.cwd()), steps=4, **settings)
    shutil.rmtree("home", ignore_errors=True)
    Path("run/checkpoints/step-00000004").rename("archive")
    Path("run/checkpoints/step-00000004").symlink_to(Path("archive").resolve())
    before = sorted(os.listdir("archive"))
    fit(output=place.format(Path.cwd()), **settings)
    kept = sorted(file.parent.name for file in Path("run").glob("checkpoints/*/model.safetensors"))
    assert kept == ["step-00000004", "step-00000010"]
    assert sorted(os.listdir("archive")) == before
    assert json.loads(Path("run/provenance.jsonl").read_text().splitlines()[-1])["step"] == 4


def test_pruning_leaves_a_users_evaluation_and_what_is_left_counts_as_no_checkpoint():
    fit(keep=2, steps=4, save_every=2)
    (users := UsersFiles()).write("run/checkpoints/step-00000004/evaluation.json")
    fit(keep=2, steps=8, save_every=2, accept_changes=True)
    users.assert_unchanged()
    assert os.listdir("run/checkpoints/step-00000004") == ["evaluation.json"]
    assert sorted(os.listdir("run/checkpoints")) == [f"step-0000000{step}" for step in (4, 6, 8)]


def test_a_run_with_no_record_is_resumed_and_only_its_own_later_media_go():
    settings = {"val_data": points(9), "eval_every": 2, "keep": 0}
    fit(Drawing, output="unbroken", **settings)
    shutil.copytree("unbroken", "run", ignore=shutil.ignore_patterns(RECORD, "step-00000010", "step-00000008"))
    (users := UsersFiles()).write("run/media/samples/step-9.jpg")
    users.write("run/curves.png")
    shutil.copy("run/media/samples/step-00000002.png", "run/media/samples/step-00000009.png")
    fit(Drawing, **settings)
    assert_same_run("run", "unbroken")
    users.assert_unchanged()
    assert not Path("run/media/samples/step-00000009.png").exists()
    assert not Record(Path("run")).owns("curves.png")


def test_a_log_of_your_own_loop_does_not_rewind_another_programs_metrics():
    (users := UsersFiles()).write("logs/metrics.jsonl", '{"step": 5, "loss": 1}\nnot a record\n')
    with pytest.raises(UsageError, match=r"metrics\.jsonl would be lost"):
        RunLog(Accelerator(cpu=True), "logs").rewind(0)
    users.assert_unchanged()


def test_a_record_that_a_kill_has_cut_short_is_added_to():
    Record(Path()).write_text("first", "1")
    with open(RECORD, "a") as record:
        record.write('\n"sec')
    Record(Path()).write_text("third", "3")
    assert list(Record(Path()).names) == ["first", "third"]


def test_nothing_is_removed_or_renamed_outside_the_module_that_decides_it():
    def is_destructive(node):
        if not isinstance(node, ast.Attribute | ast.Call):
            return False
        if isinstance(node, ast.Call):  # A path's `replace` has one argument, and a string's has two.
            is_replace = getattr(node.func, "attr", "") == "replace"
            return is_replace and len(node.args) == 1 and not node.keywords
        of_library = ast.unparse(node) in ("os.remove", "os.replace", "shutil.move")
        return of_library or node.attr in ("unlink", "rmtree", "rmdir", "rename")

    sources = {file: ast.parse(file.read_text(encoding="utf-8")) for file in (ROOT / "trainer").rglob("*.py")}
    assert [file.name for file, tree in sources.items() if any(map(is_destructive, ast.walk(tree)))] == ["ownership.py"]
