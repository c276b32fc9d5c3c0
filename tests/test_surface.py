"""What is public is chosen, documented, and stays."""

import ast
import inspect
import re

import pytest
from processes import ROOT
from reference_pages import FILES
from surface import EXPORTS, TASKS, surface

from trainer import ImageClassifier, Trainer

PINNED = (ROOT / "tests/surface.txt").read_text().splitlines()
METHODS = [task for task in TASKS if ".methods." in task.__module__]


def test_the_public_surface_is_the_pinned_one():
    """A line that changes or goes needs its upgrade step in the changelog."""
    assert sorted(surface()) == sorted(PINNED)


def test_each_export_has_the_name_that_it_is_exported_under():
    assert [export.__name__ for export in EXPORTS.values()] == list(EXPORTS)


def test_the_references_have_every_public_name():
    words = {*re.findall(r"[\w-]+", (ROOT / "docs/api.md").read_text() + (ROOT / "docs/settings.md").read_text())}
    names = {re.split(r"[ .]", re.split(r"\(| =", line)[0])[-1] for line in PINNED}
    assert names - words == set()


@pytest.mark.parametrize("file", ["docs/settings.md", "docs/api.md"])
def test_a_generated_page_is_up_to_date(file):
    """`make reference` writes it again."""
    assert (ROOT / file).read_text() == FILES[file]()


@pytest.mark.parametrize("method", METHODS)
def test_a_method_uses_only_what_a_users_subclass_may(method):
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(method)))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("trainer.")}
    assert all(".networks" in module or module == "trainer.tasks.methods" for module in modules)
    private = {node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)}
    ours = {*re.findall(r"(?:self\.|def )(_\w+)", inspect.getsource(Trainer) + inspect.getsource(ImageClassifier))}
    assert private & ours == set()
