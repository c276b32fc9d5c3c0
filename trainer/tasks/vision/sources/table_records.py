"""The records of images that lie in folders or tars, from the tables beside them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer.core.errors import UsageError, suggestion
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.labelling import find_split_groups, locate, may_label, store_of
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import plain, split_in
from trainer.tasks.vision.sources.records import Records
from trainer.tasks.vision.sources.tables import Lookup, NoLabelsError, OpenTable, open_table, parse_split


class ListedRecord(NamedTuple):
    image: int
    """Its place in the listing."""
    cells: Sequence[Any]
    source: Any
    line: int | None = None


def as_records(listing: Listing, place: str, listed: list[ListedRecord]) -> Records:
    """The images are sorted by name, so the order of a table's rows makes no difference."""
    images = sorted({record.image for record in listed}, key=listing.images.__getitem__)
    rows = {image: row for row, image in enumerate(images)}

    def where(at: int) -> str:
        _, _, source, line = listed[at]
        return f"{source}, row {line}," if line else str(source)

    cells = [record.cells for record in listed]
    return Records(store_of(listing, place, images), [rows[record.image] for record in listed], cells, where)


def table_records(
    listing: Listing, settings: SourceSettings, only_table: Path | None, columns: list[str], flag: str
) -> tuple[dict[str, Records], list[str]]:
    """With no columns and no `only_table`, every image is a record."""
    groups = find_split_groups(listing)
    split_of = {at: group.split for group in groups for at in group.indices}
    listed: dict[str, list[ListedRecord]] = defaultdict(list)
    notes: list[str] = []
    if columns or only_table:
        lookup = Lookup(listing.images, split_of)
        paths = [only_table] if only_table else [listing.root / n for n in listing.others if may_label(n, groups)]
        seen: dict[int, str] = {}
        for path in map(listing.watch, paths):
            try:
                table = open_table(path, lookup.__contains__, settings.image_column, columns)
                for split, record in _read(table, listing, lookup, columns, flag):
                    split = split or split_of[record.image]
                    if seen.setdefault(record.image, split) != split:
                        raise UsageError(
                            f"{path}, row {record.line}, puts {listing.images[record.image]} in {split}, and another "
                            f"row puts it in {seen[record.image]}. Remove one."
                        )
                    listed[split].append(record)
                notes.append(f"The {'labels ' + ', '.join(columns) if columns else 'images'} come from {path}.")
            except NoLabelsError as reason:
                notes.append(str(reason))
        if listed and (unused := len(split_of) - len(seen)):
            notes.append(f"{unused:,} images in {listing.root} are in no table, and are not used.")
    else:
        for image, split in split_of.items():
            listed[split].append(ListedRecord(image, (), listing.root))
    if not listed:
        lacked = f"table that has the {flag} {', '.join(columns)} for its images" if columns else "images"
        raise NoLabelsError(" ".join([f"{listing.root} has no {lacked}.", *notes]))
    places = {group.split: str(listing.root / group.prefix) for group in groups if group.prefix or len(listed) == 1}
    found = {split: as_records(listing, places.get(split, f"The {split} split"), listed[split]) for split in listed}
    return found, notes


def _read(
    table: OpenTable, listing: Listing, lookup: Lookup, columns: list[str], flag: str
) -> Iterator[tuple[str | None, ListedRecord]]:
    path, header = table.path, table.header
    own_split = split_in(path.relative_to(listing.root).as_posix())
    places = [_places(header, name) for name in columns]
    for name, found in zip(columns, places, strict=True):
        if len(found) > 1:
            raise UsageError(f'{path} has several columns named "{name}". Give each a heading of its own.')
        if not found:
            may_be_passed_over = not any(places) and (own_split != "val" or flag != "--label-column")
            problem = f"{flag} has {name}, but {path} has {', '.join(header) or 'no headings'}."
            raise (NoLabelsError if may_be_passed_over else UsageError)(problem + suggestion(name, header))
    usual_width = max(len(header), min((len(cells) for _, cells in table.file), default=0))
    for line, cells in table.file if header else ():
        if len(cells) > usual_width or any(cells[len(header) :]):
            raise UsageError(
                f"{path}, row {line}, has more cells than headings. If a cell holds the table's separator, as a "
                "decimal comma or a list of tags may, put the cell in quotes."
            )
    for line, cells in table.lines():
        split = own_split if table.split is None else parse_split(path, line, cells[table.split])
        image = locate(listing, lookup, cells[table.image], split, f"{path}, row {line},")
        yield split, ListedRecord(image, [cells[found[0]] for found in places], path, line)


def _places(header: list[str], name: str) -> list[int]:
    """A heading may differ from the name in case and punctuation, unless another is the very name."""
    exact = [place for place, heading in enumerate(header) if heading == name]
    return exact or [place for place, heading in enumerate(header) if plain(name) and plain(heading) == plain(name)]
