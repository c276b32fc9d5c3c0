"""Which image a table's cell means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable


class Lookup:
    """A cell may give an image's whole name, its end, or a longer path from another machine, with no extension."""

    def __init__(self, names: Iterable[tuple[int, str]]) -> None:
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._ends: dict[str, list[int]] = defaultdict(list)
        for place, name in names:
            name = _tidy(name)
            for form in name, os.path.splitext(name)[0]:
                self._whole[form].append(place)
                for end in _ends(form):
                    self._ends[end].append(place)

    def __contains__(self, cell: str) -> bool:
        return bool(self.find(cell))

    def find(self, cell: str) -> list[int]:
        """Every image that fits equally well."""
        cell = _tidy(cell)
        if found := self._whole.get(cell) or self._ends.get(cell):
            return found
        return next((self._whole[end] for end in _ends(cell) if end in self._whole), [])


def _tidy(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _ends(name: str) -> list[str]:
    """a/b/c gives b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
