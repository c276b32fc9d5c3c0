"""The shipped recipes. Each opens with a comment: its purpose, then `Expected:`."""

from itertools import takewhile
from pathlib import Path

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def describe(recipe: Path) -> tuple[str, str]:
    """Its purpose, and the result to expect."""
    header = takewhile(lambda line: line.startswith("#"), recipe.read_text(encoding="utf-8").splitlines())
    purpose, _, expected = " ".join(line.removeprefix("#").strip() for line in header).partition(" Expected: ")
    return purpose, expected
