"""Writers of a table with its vectors: NumPy, JSON Lines and Parquet."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from headway.errors import SetupError, quoted
from headway.protocol.inputs import Floats
from headway.tools.tables.parquet import ParquetTable
from headway.tools.tables.table import MAX_COLUMNS, Record, RowWindow, Table

log = logging.getLogger(__name__)

MAX_TYPE_CHARS = 4000  # a longer type comes from objects whose keys are data
CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)

VectorWindows = Iterable[tuple[RowWindow, Floats]]  # a row with no text has a vector of NaN


class VectorWriter(ABC):
    """Created before any embedding, so that columns that cannot be written fail early."""

    empty = "null"  # the value written for a row with no text

    @abstractmethod
    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None: ...


class NpyWriter(VectorWriter):
    empty = "NaN"

    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, vectors in parts:
            file.write(vectors.tobytes())


class JsonLinesWriter(VectorWriter):
    def __init__(self, table: Table, name: str) -> None:
        self._name, self._encode = name, msgspec.json.Encoder(enc_hook=str).encode
        for window in table.windows():
            _check_name(name, (key for record in _records(window) for key in record))

    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None:
        for window, vectors in parts:
            for record, vector in zip(_records(window), vectors, strict=True):
                # orjson writes a float32 in its fewest digits, and msgspec any integer.
                numbers = msgspec.Raw(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
                record[self._name] = None if np.isnan(vector[0]) else numbers
                file.write(self._encode(record) + b"\n")


class ParquetWriter(VectorWriter):
    def __init__(self, table: Table, name: str) -> None:
        self._as_json: set[str] = set()
        self._schema = table.schema if isinstance(table, ParquetTable) else self._infer(table)
        _check_name(name, self._schema.names)
        # Not a list of fixed size, whose nulls many readers of Parquet fail on.
        self._field = pa.field(name, pa.list_(pa.float32()))
        for each in sorted(self._as_json):
            log.warning("%s has mixed types, so it is kept as JSON text", quoted(each))

    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None:
        schema = self._schema.append(self._field)
        with pq.ParquetWriter(file, schema, use_dictionary=self._schema.names) as writer:
            for window, vectors in parts:
                is_empty = np.isnan(vectors[:, 0])
                ends = pa.array(np.cumsum([0, *~is_empty]) * shape[1], pa.int32())
                values = pa.array(vectors[~is_empty].ravel())
                lists = pa.ListArray.from_arrays(ends, values, mask=pa.array(is_empty))
                writer.write(self._batch(window.rows).append_column(self._field, lists))

    def _infer(self, table: Table) -> Any:
        """Infers a type for each column. A column with no common type becomes JSON text."""
        types: dict[str, Any] = {}
        for window in table.windows():
            for name in {key: None for record in window.rows for key in record}:
                try:
                    found = pa.array([record.get(name) for record in window.rows]).type
                    types[name] = _common(types.setdefault(name, found), found)
                except CONVERSION_ERRORS:
                    self._as_json.add(name)
                    types.setdefault(name, pa.null())
            if len(types) > MAX_COLUMNS:
                raise SetupError(f"a Parquet result may have {MAX_COLUMNS:,} columns")
        # Promotion can lose values, since not every integer fits a float, so check again.
        for window in table.windows() if set(types.values()) != {pa.string()} else ():
            for name, type_ in types.items():
                try:
                    pa.array([record.get(name) for record in window.rows], type_)
                except CONVERSION_ERRORS:
                    self._as_json.add(name)
        return pa.schema(types | dict.fromkeys(self._as_json, pa.string()))

    def _batch(self, rows: Any) -> Any:
        if not isinstance(rows, list):
            return rows
        arrays = []
        for field in self._schema:
            values = [record.get(field.name) for record in rows]
            if field.name in self._as_json:  # Arrow reads the encoded bytes as UTF-8
                values = [
                    v if isinstance(v, str | None) else msgspec.json.encode(v) for v in values
                ]
            arrays.append(pa.array(values, field.type))
        return pa.table(arrays, schema=self._schema)


def writer_for(suffix: str, table: Table, name: str) -> VectorWriter:
    if suffix == ".npy":
        return NpyWriter()
    return ParquetWriter(table, name) if suffix == ".parquet" else JsonLinesWriter(table, name)


def _records(window: RowWindow) -> list[Record]:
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


def _check_name(name: str, taken: Iterable[str]) -> None:
    if name in taken:
        raise SetupError(f"the input has a column {quoted(name)} already; pass --output-column")
