"""ClassLabel columns of `datasets`, whose numbers mean something only with the list of names that they came with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import datasets
import pyarrow as pa

from trainer.core.errors import UsageError
from trainer.tasks.vision.sources.cells import is_truth


def names_of(feature: Any) -> list[str]:
    """The names of a ClassLabel, or of a list of them. Any other feature has none."""
    inner = getattr(feature, "feature", feature)
    return inner.names if isinstance(inner, datasets.ClassLabel) else []


def all_names(features: Iterable[Any]) -> list[str]:
    """The longest list of names, and then those that only others have."""
    lists = sorted(map(names_of, features), key=len, reverse=True)
    return list(dict.fromkeys(name for names in lists for name in names))


def by_name(column: pa.ChunkedArray, feature: Any) -> list[Any]:
    """The column's values, with the numbers of a ClassLabel as their names, and None for one that has no name."""
    if not (names := dict(enumerate(names_of(feature)))):
        return column.to_pylist()
    return [
        [names[number] for number in value if number in names] if isinstance(value, list) else names.get(value)
        for value in column.to_pylist()
    ]


def named_values(column: pa.ChunkedArray, feature: Any, names: Sequence[str] = ()) -> list[Any]:
    """Like `by_name`, but two names that are not words like yes and no, as in neg and pos, are 0 and 1.

    `names` are those of all splits, so that the same name is 1 in each.
    """
    values = by_name(column, feature)
    names = names or names_of(feature)
    has_meaning = len(names) != 2 or all(map(is_truth, names)) or all(name.isdecimal() for name in names)
    if has_meaning or not isinstance(feature, datasets.ClassLabel):
        return values
    return [names.index(value) if value in names else value for value in values]


def concatenated(files: Mapping[str, datasets.Dataset], label_columns: Sequence[str]) -> datasets.Dataset:
    """One split from its files. The library would read every file's numbers by the names of the first file."""
    parts = dict(files)
    for column in dict.fromkeys(name for part in parts.values() for name in part.features):
        features = {file: part.features[column] for file, part in parts.items() if column in part.features}
        for file in (file for file in parts if file not in features and column in label_columns):
            raise UsageError(f'{file} lacks the column "{column}", which {next(iter(features))} has. Add it.')
        names = all_names(features.values())
        if not names or all(names_of(feature) == names for feature in features.values()):
            continue
        values = {file: by_name(parts[file].data.column(column), feature) for file, feature in features.items()}
        words = (word for cells in values.values() for cell in cells for word in _items(cell) if isinstance(word, str))
        names = list(dict.fromkeys([*names, *words]))
        is_one_list = len({tuple(names_of(feature)) for feature in features.values()} - {()}) == 1
        is_nested = any(names_of(feature) and hasattr(feature, "feature") for feature in features.values())
        label = datasets.ClassLabel(names=names)
        feature = datasets.List(label) if is_nested else label
        for file, cells in values.items():
            if not is_one_list and any(isinstance(item, int) for cell in cells for item in _items(cell)):
                raise UsageError(
                    f'{file} has numbers with no names under "{column}", and the other files number the classes in '
                    "different ways. Save it with its ClassLabel."
                )
            numbers = datasets.Dataset.from_dict({column: cells}, datasets.Features({column: feature}))
            parts[file] = datasets.concatenate_datasets([parts[file].remove_columns(column), numbers], axis=1)
    return datasets.concatenate_datasets(list(parts.values()))


def _items(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
