"""Which of the listed folders are splits, and which are classes."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from trainer.data.sources.listing import Listing
from trainer.data.sources.names import split_folders, split_in
from trainer.errors import UsageError

_PORTION = re.compile(r"(part|batch|shard|chunk|fold|images?|imgs?)[\W_]*\d+$", re.IGNORECASE)


class Part(NamedTuple):
    """A split's folder, or the whole of data that has none."""

    prefix: str
    split: str
    classes: list[str]
    places: Sequence[int]

    @property
    def has_classes(self) -> bool:
        """Whether its folders may be preferred to a table. A lone images/ may not, nor part_1/ and part_2/."""
        return len(self.classes) > 1 and not all(map(_PORTION.search, self.classes))


def find_parts(listing: Listing) -> list[Part]:
    inside = defaultdict(list)
    for name in listing.folders:
        parent, _, child = name.rpartition("/")
        inside[parent].append(child)
    folders = split_folders(inside[""])
    others = [name for name in inside[""] if not split_in(name) and name.lower() != "meta"]
    # Among "bus" and "car", a "train" that holds images and no folders is a class.
    if not folders or (others and not any(inside[name] for name in folders.values())):
        return [Part("", "train", inside[""], range(len(listing.images)))]
    for first, second in combinations((listing.root / name for name in folders.values()), 2):
        if first.resolve() == second.resolve():
            raise UsageError(f"{first} and {second} are the same folder, so nothing is held out. Remove the link.")
    parts = []
    for split, name in folders.items():
        name = f"{name}/{name}" if inside[name] == [name] else name  # as an archive unpacks into its own name
        places = array("i", (at for at, image in enumerate(listing.images) if image.startswith(f"{name}/")))
        parts.append(Part(f"{name}/", split, inside[name], places))
    return parts
