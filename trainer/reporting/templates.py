"""The HTML pages' templates. A page is a single file, with no scripts and nothing to fetch."""

import functools
import json
from pathlib import Path

import jinja2


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = _format_number
    environment.filters["setting"] = lambda x: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)
    return environment.get_template(name)


def _format_number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}"
