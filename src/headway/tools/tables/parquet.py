"""The Parquet reader."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headway.errors import SetupError, quoted
from headway.tools.tables.table import (
    WINDOW_ROWS,
    ColumnSelector,
    RowWindow,
)

BUFFER_BYTES = 2**20  # without it, a whole row group is read at once


class ParquetTable:
    def __init__(self, path: Path, column: ColumnSelector) -> None:
        self._path, self.notes = path, Counter[str]()
        with self._open() as file:
            self.schema = schema = file.schema_arrow
        texts = [field.name for field in schema if _is_text_type(field.type)]
        at = column.find(schema.names)
        if at is None and (column.requested or len(texts) != 1):
            raise column.missing(path, texts or schema.names)
        self._at = schema.names.index(texts[0]) if at is None else at
        field = schema.field(self._at)
        self.source = f"the column {quoted(field.name)}"
        if field.name not in texts:
            raise SetupError(f"{path}: {quoted(field.name)} holds {field.type}, not text")

    def windows(self) -> Iterator[RowWindow]:
        with self._open() as file:
            for batch in file.iter_batches(WINDOW_ROWS, use_threads=False):
                texts = batch.column(self._at).cast(pa.large_string()).to_pylist()
                yield RowWindow([text or "" for text in texts], batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self._path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise SetupError(f"cannot read {self._path} as Parquet: {error}") from None


def _is_text_type(type_: Any) -> bool:
    inner = type_.value_type if pa.types.is_dictionary(type_) else type_
    return str(inner).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")
