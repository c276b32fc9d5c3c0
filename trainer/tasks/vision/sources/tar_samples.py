"""The images in one tar, and the labels that the files of a WebDataset sample give its image."""

import json
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import filterfalse, groupby
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.names import SEVERAL_LABELS, SYNSET, extension, visible

CLASS = ""
"""Among a sample's fields, its class, which may come from files of several kinds."""
_MOST_PADDING = 1 << 20


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    """It is -1 for a symbolic link, whose content is not in the tar."""

    @property
    def key(self) -> str:
        """WebDataset's name for the sample: the path up to the first dot of the file's name."""
        folder, slash, file = self.name.rpartition("/")
        return folder + slash + file.partition(".")[0]

    @property
    def ending(self) -> str:
        """WebDataset's name for the field: all that follows the key."""
        return self.name[len(self.key) + 1 :].lower()

    def read(self, file: IO[bytes]) -> bytes:
        file.seek(self.offset)
        return file.read(self.size)


def read_tar(
    file: IO[bytes], path: Path, settings: SourceSettings
) -> tuple[list[Member], dict[int, dict[str, Any]], list[str]]:
    """The images; the fields that the settings ask for, by the place of their image; and the names of unread files."""
    members = list(_members(file, 0, path.stem))
    images = [member for member in members if extension(member.name) in EXTENSIONS]
    if column := (settings.image_column or "").lower():
        images = [image for image in images if image.ending == column] or images
    is_image = {*images}.__contains__
    others = list(filterfalse(is_image, members))
    found = {other: fields for other in others if (fields := _fields_in(file, other, path, settings))}
    if not found and settings.target != "none":  # Class folders or a table label each image, whatever its name.
        return _without_copies(file, images), {}, [other.name for other in others]

    images, fields_of, unread = [], {}, []
    for sample in _samples(members, is_image):
        own = list(filter(is_image, sample))
        labels = {member: found[member] for member in sample if member in found}
        if len(own) > 1 and (labels or _are_fields(sample)):
            raise UsageError(
                f'{path} has {own[0].name} and {own[1].name} under the one key "{own[0].key}", which is a name up to '
                "its first dot. Give each sample its own key, choose an image by its ending with --image-column, "
                "or unpack the tar."
            )
        if labels and not own:
            raise UsageError(
                f"{path}/{sample[0].key} has a label, but no image next to it: its files end in "
                f"{', '.join(member.ending for member in sample)}. Add its image, or remove the sample."
            )
        if labels:
            fields_of[len(images)] = _merged(labels, path)
        images += own
        unread += [] if own else [member.name for member in sample]
    return _numbered(images if found else _without_copies(file, images)), fields_of, unread


def _members(file: IO[bytes], start: int, stem: str) -> Iterator[Member]:
    """The files in their order. A tar that is named for a synset stands for that class's folder."""
    file.seek(start)
    archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115 (The file is the caller's.)
    members = archive.getmembers()
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile misses a truncation between members.
        raise tarfile.ReadError("it is cut short")
    if not start and b"ustar" in file.read(_MOST_PADDING):
        raise tarfile.ReadError("another tar follows its end. Keep them apart, or join them with tar --concatenate")
    latest: dict[str, tarfile.TarInfo] = {}
    for member in members:
        content = latest[member.name] = latest.get(member.linkname, member) if member.islnk() else member
        name = PurePosixPath(member.name)
        if member.isdir() or not all(map(visible, name.parts)):
            continue
        if not content.isfile() and extension(name.name) in EXTENSIONS | {".tar"}:
            raise tarfile.ReadError(f"{name} is only a link. Make it again with tar --dereference")
        if name.suffix == ".tar":
            yield from _members(file, content.offset_data, name.stem)
        else:
            own_name = f"{stem}/{name.name}" if SYNSET.fullmatch(stem) else str(name)
            yield Member(own_name, content.offset_data, content.size if content.isfile() else -1)


def _samples(members: list[Member], is_image: Callable[[Member], bool]) -> Iterator[list[Member]]:
    """Each run of neighbours with one key. The tar command scatters a key's files: they are joined if none repeats."""
    runs = [(key, list(run)) for key, run in groupby(members, lambda member: member.key)]
    by_key: dict[str, list[Member]] = defaultdict(list)
    for key, run in runs:
        by_key[key] += run
    whole = {
        key
        for key, files in by_key.items()
        if len({file.name for file in files}) == len(files) and sum(map(is_image, files)) == 1
    }
    for key, run in runs:
        if key not in whole:
            yield run
        elif any(map(is_image, run)):
            yield by_key[key]


def _are_fields(sample: list[Member]) -> bool:
    """Whether they are as a.jpg and a.mask.png are, and not as cat.1.jpg and cat.2.jpg, whose names only have a dot."""
    return any(not re.search(r"\d.*\.", member.ending) for member in sample)


def _without_copies(file: IO[bytes], images: list[Member]) -> list[Member]:
    """`find | tar` stores a file once for itself, and once for each folder above it."""
    firsts: dict[str, Member] = {}
    return [
        image
        for image in images
        if (first := firsts.setdefault(image.name, image)) is image or first.read(file) != image.read(file)
    ]


def _numbered(images: list[Member]) -> list[Member]:
    """A name that comes again becomes NAME#2, so that predictions and groups can tell the samples apart."""
    counts: Counter[str] = Counter()
    named = []
    for image in images:
        counts[image.name] += 1
        named.append(image._replace(name=f"{image.name}#{counts[image.name]}") if counts[image.name] > 1 else image)
    return named


def _fields_in(file: IO[bytes], member: Member, path: Path, settings: SourceSettings) -> dict[str, Any]:
    """Those of the wanted fields that a file has: those in its JSON, or the one that it is named for."""
    kind = extension(member.name)[1:]
    columns = [*(settings.label_columns if settings.target != "class" else ()), *filter(None, [settings.group_column])]
    wanted = {name: name for name in columns if kind == "json" or name.lower() == member.ending}
    class_field = settings.class_column or ("label" if kind == "json" else "cls") if settings.target == "class" else ""
    if class_field and (kind == "json" or class_field.lower() in (kind, member.ending)):
        wanted[CLASS] = class_field
    if not wanted:
        return {}
    where = f"{path}/{member.name}"
    if member.size < 0:
        raise UsageError(f"{where} is only a link. Make the tar again with tar --dereference.")
    try:
        text = member.read(file).decode("utf-8-sig")
        record = json.loads(text) if kind == "json" else dict.fromkeys(wanted.values(), text.strip())
    except ValueError as error:
        raise UsageError(f"{where} cannot be read: {error}.") from error
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply to be read. Flatten it, or remove the sample.") from None
    fields = {key: record[name] for key, name in wanted.items() if isinstance(record, dict) and name in record}
    label = fields.pop(CLASS, None)
    if isinstance(label, list) or re.fullmatch(r"\d+([\s,]+\d+)+\s*", str(label)):
        raise UsageError(f"{where} has several labels. {SEVERAL_LABELS}")
    return fields if label is None or not str(label).strip() else fields | {CLASS: str(label).strip()}


def _merged(found: Mapping[Member, dict[str, Any]], path: Path) -> dict[str, Any]:
    """A field's own file comes before JSON, and a.cls before a.coarse.cls. Files of one rank must agree."""
    rank = {member: (extension(member.name) == ".json", "." in member.ending) for member in found}
    sources: dict[str, Member] = {}
    for member in sorted(found, key=rank.__getitem__):
        for name, value in found[member].items():
            first = sources.setdefault(name, member)
            if first is not member and rank[first] == rank[member] and found[first][name] != value:
                raise UsageError(
                    f"{path} has {first.name} and {member.name} under one key, with different labels. Give each "
                    "sample its own key, or choose a file by its ending with --label-column."
                )
    return {name: found[member][name] for name, member in sources.items()}
