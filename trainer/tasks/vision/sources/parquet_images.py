"""A parquet file's column of images, without the slow import of `datasets`."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

_ROWS_AT_ONCE = 256


def holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def encoded_images(file: IO[bytes], column: str) -> Iterator[pa.Array]:
    """The images' bytes, a few rows at a time."""
    for batch in pq.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, columns=[column]):
        cells = batch.column(0)
        yield cells.field("bytes") if pa.types.is_struct(cells.type) else cells
