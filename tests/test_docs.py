"""Every example in the docs runs."""

import re
import runpy
import sys

import pytest
from processes import ROOT, command, on_ranks, start
from toys import read_metrics

EXAMPLES = ROOT / "docs/examples"


def script(path, *arguments):
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


def test_the_readmes_python(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 90


def test_own_model():
    ended = start(2, script, EXAMPLES / "own_model.py")
    assert ended.statuses == [0, 0], ended.err
    assert float(ended.out.split()[-1]) > 85


def test_own_loop():
    for _ in range(2):  # The second start finds nothing left to do.
        on_ranks(2, script, EXAMPLES / "own_loop.py")
        rows = read_metrics("runs/own_loop")
        assert len(rows) == 4 and rows[-1]["val/top1"] > 80


def test_distill():
    small = "--model-kwargs", "channels=[16,16,32,32]", "--img-size", 16
    assert command("train", "digits", *small, "--epochs", 3, "--output", "runs/teacher").statuses == [0]
    on_ranks(2, script, EXAMPLES / "distill.py", "digits", *small, "--epochs", 2, "--output", "run")
    first, *_, last = read_metrics()
    assert last["train/soft"] < first["train/soft"]
    ended = command("eval", "run", "--task", f"{EXAMPLES}/distill.py:Distill")
    assert f"top1 {max(row['val/top1'] for row in (first, last)):.4g}" in ended.out, ended.err


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
