"""Sphinx's settings for `make docs`. The site is made from the repository's own Markdown, with the README first."""

import re

project = "accel-trainer"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = ["bench.md", "gpu-check.md"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = project
html_show_copyright = False


def add_sidebar(app, name, source):
    """Its pages are those of the README's table, in that order."""
    if name == root_doc:
        pages = re.findall(r"\]\(([\w/-]+)\.md\)", source[0].partition("## Manual")[2])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", "", *pages, "```"])


def setup(app):
    app.connect("source-read", add_sidebar)
