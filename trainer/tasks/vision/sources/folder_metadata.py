"""The metadata files of a Hugging Face image folder, which that library prefers to the names of folders."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import normalized

_NAMES = "metadata.csv", "metadata.jsonl", "metadata.parquet"


def check_metadata(listing: Listing, labels: Collection[Mapping[int, str]], used: Collection[Path]) -> None:
    """Refuse a metadata file that was not used, if it gives an image another label than the image has got."""
    files = [name for name in listing.others if name.rpartition("/")[2] in _NAMES and listing.root / name not in used]
    given = {listing.images[at]: label for split in labels for at, label in split.items()} if files else {}
    for file in files:
        for row in _rows(listing.watch(listing.root / file)):
            image = (Path(file).parent / str(row.get("file_name"))).as_posix()
            label = row.get("label")
            if label is not None and image in given and normalized(str(label)) != normalized(given[image]):
                raise UsageError(
                    f'{listing.root / file} gives {image} the label "{label}", but it lies in the class '
                    f'"{given[image]}". To go by the labels of a CSV or JSON Lines file, give it as --data. To go by '
                    "the folders, rename the file."
                )


def _rows(path: Path) -> list[dict[str, Any]]:
    from pyarrow import ArrowException, csv, json, parquet

    as_text = csv.ConvertOptions(column_types={"label": "string"}, strings_can_be_null=True, null_values=[""])
    try:
        if path.suffix == ".csv":
            return csv.read_csv(path, convert_options=as_text).to_pylist()
        return (json.read_json if path.suffix == ".jsonl" else parquet.read_table)(path).to_pylist()
    except ArrowException:  # The library could not read it either, so it is some other file of that name.
        return []
