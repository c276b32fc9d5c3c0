"""Which image a table's cell means."""

import os
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

_END = "\0"  # No file name holds it.


class Lookup:
    """A cell may give an image's whole name, its end, or a longer path from another machine, with no extension.

    Each image has one key: its name reversed, and then its extension. The keys are sorted, so the names that end
    alike are neighbours. A dict of every form of every name would take a kilobyte for each image.
    """

    def __init__(self, names: Sequence[str], places: Iterable[int]) -> None:
        unsorted = array("i", places)
        keys = [_key(*os.path.splitext(_tidy(names[place]))) for place in unsorted]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._keys = [keys[number] for number in order]
        self._places = array("i", map(unsorted.__getitem__, order))

    def __contains__(self, cell: str) -> bool:
        return next(self._best_matches(cell), None) is not None

    def find(self, cell: str) -> list[int]:
        """Every image that fits equally well."""
        return sorted(self._best_matches(cell))

    def _best_matches(self, cell: str) -> Iterator[int]:
        cell = _tidy(cell)
        attempts = [(cell, _END), (cell, "/"), *((end, _END) for end in _ends(cell))]
        for name, boundary in attempts:
            matches = self._matches(name, boundary)
            if (first := next(matches, None)) is not None:
                yield first
                yield from matches
                return

    def _matches(self, name: str, boundary: str) -> Iterator[int]:
        """The images with this name if `boundary` is _END, and those whose name ends in it if `boundary` is a slash."""
        stem, extension = os.path.splitext(name)
        yield from self._with_key(name[::-1] + boundary, "")
        if extension:
            yield from self._with_key(stem[::-1] + boundary, _END + extension)

    def _with_key(self, start: str, end: str) -> Iterator[int]:
        number = bisect_left(self._keys, start)
        while number < len(self._keys) and self._keys[number].startswith(start):
            if self._keys[number].endswith(end):
                yield self._places[number]
            number += 1


def _key(stem: str, extension: str) -> str:
    return f"{stem[::-1]}{_END}{extension}"


def _tidy(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _ends(name: str) -> list[str]:
    """a/b/c gives b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
