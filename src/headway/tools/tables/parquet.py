"""The Parquet reader, and Arrow schemas for rows from other formats."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from headway.errors import SetupError, quoted
from headway.tools.tables.columns import MAX_COLUMNS, ColumnSelector
from headway.tools.tables.rows import WINDOW_ROWS, Record, RowWindow, Table

BUFFER_BYTES = 2**20  # without it, a whole row group is read at once
MAX_TYPE_CHARS = 4000  # a longer type comes from objects whose keys are data
CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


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


class ArrowSchema:
    """Infers a type for each column. A column with no common type becomes JSON text."""

    def __init__(self, table: Table) -> None:
        self.as_json: set[str] = set()
        if isinstance(table, ParquetTable):
            self.schema = table.schema
            return
        types: dict[str, Any] = {}
        for window in table.windows():
            for name in {key: None for record in window.rows for key in record}:
                with self._or_json(name):
                    found = pa.array([record.get(name) for record in window.rows]).type
                    types[name] = _common(types.setdefault(name, found), found)
                types.setdefault(name, pa.null())
            if len(types) > MAX_COLUMNS:
                raise SetupError(f"a Parquet result may have {MAX_COLUMNS:,} columns")
        # Promotion can lose values, since not every integer fits a float, so check again.
        for window in table.windows() if set(types.values()) != {pa.string()} else ():
            for name, type_ in types.items():
                with self._or_json(name):
                    pa.array([record.get(name) for record in window.rows], type_)
        self.schema = pa.schema(types | dict.fromkeys(self.as_json, pa.string()))

    def batch(self, rows: Any) -> Any:
        if not isinstance(rows, list):
            return rows
        arrays = []
        for field in self.schema:
            values = [record.get(field.name) for record in rows]
            if field.name in self.as_json:
                values = [v if v is None or isinstance(v, str) else _json(v) for v in values]
            arrays.append(pa.array(values, field.type))
        return pa.table(arrays, schema=self.schema)

    @contextmanager
    def _or_json(self, name: str) -> Iterator[None]:
        try:
            yield
        except CONVERSION_ERRORS:
            self.as_json.add(name)


def records_of(window: RowWindow) -> list[Record]:
    if isinstance(batch := window.rows, list):
        return batch
    try:
        values = [_values(column) for column in batch.columns]
    except CONVERSION_ERRORS as error:
        raise SetupError(f"a column cannot be written as JSON; write Parquet ({error})") from None
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*values, strict=True)]


def _values(column: Any) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # finer than Python's times
        with suppress(pa.ArrowException):
            column = column.cast(pa.string())
    values: list[Any] = column.to_pylist()
    return values


def _common(old: Any, new: Any) -> Any:
    schemas = [pa.schema({"": old}), pa.schema({"": new})]
    common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    if "struct<>" in (type_name := str(common)) or len(type_name) > MAX_TYPE_CHARS:
        raise TypeError("Parquet cannot hold it")
    return common


def _is_text_type(type_: Any) -> bool:
    inner = type_.value_type if pa.types.is_dictionary(type_) else type_
    return str(inner).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
