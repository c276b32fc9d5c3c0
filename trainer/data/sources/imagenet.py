"""The places where ImageNet's distributions keep the validation labels."""

import tarfile
from pathlib import Path

from trainer.data.sources.listing import Listing
from trainer.data.sources.tables import Row, Rows, Table
from trainer.errors import UsageError

KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
VAL_PREFIX = "ILSVRC2012_val_"
_KAGGLE_LABELS, DEVKIT = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12.tar.gz"
MISSING_LABELS = (
    f"ImageNet's flat validation folder needs its labels beside it: {_KAGGLE_LABELS}, {DEVKIT}, or a val.txt of \"file "
    'label" lines.'
)


def label_files(listing: Listing) -> list[Path]:
    """Kaggle's lies three folders above the splits."""
    for folder in [listing.root, *listing.root.parents][:5]:
        for name in _KAGGLE_LABELS, DEVKIT, "val.txt":
            if (folder / name).is_file():
                return [folder / name]
    return []


def read_devkit(path: Path) -> Table:
    """Its list counts classes from 1, in an order of its own that a MATLAB file gives."""
    from scipy.io import loadmat

    try:
        with tarfile.open(path) as archive:
            files = {Path(member.name).name: archive.extractfile(member) for member in archive}
            records = loadmat(files["meta.mat"], squeeze_me=True)["synsets"]
            numbers = files["ILSVRC2012_validation_ground_truth.txt"].read().split()  # type: ignore[union-attr]
        synsets = {int(record["ILSVRC2012_ID"]): str(record["WNID"]) for record in records}
        labels = [synsets[int(number)] for number in numbers]
    except (tarfile.TarError, EOFError, KeyError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as ImageNet's development kit: {error!r}.") from error
    rows = Rows(Row(line, f"{VAL_PREFIX}{line:08d}", label, "val") for line, label in enumerate(labels, 1))
    return Table(path, rows)
