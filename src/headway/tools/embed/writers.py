"""Writers of a table with its vectors: NumPy, JSON Lines and Parquet."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import BinaryIO

import msgspec
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from headway.errors import SetupError, quoted
from headway.protocol.inputs import Floats
from headway.tools.tables.parquet import ArrowSchema, records_of
from headway.tools.tables.rows import RowWindow, Table

log = logging.getLogger(__name__)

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
            _check_name(name, (key for record in records_of(window) for key in record))

    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None:
        for window, vectors in parts:
            for record, vector in zip(records_of(window), vectors, strict=True):
                # orjson writes a float32 in its fewest digits, and msgspec any integer.
                numbers = msgspec.Raw(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
                record[self._name] = None if np.isnan(vector[0]) else numbers
                file.write(self._encode(record) + b"\n")


class ParquetWriter(VectorWriter):
    def __init__(self, table: Table, name: str) -> None:
        self._arrow = typing = ArrowSchema(table)
        _check_name(name, typing.schema.names)
        # Not a list of fixed size, whose nulls many readers of Parquet fail on.
        self._field = pa.field(name, pa.list_(pa.float32()))
        for each in sorted(typing.as_json):
            log.warning("%s has mixed types, so it is kept as JSON text", quoted(each))

    def write(self, file: BinaryIO, parts: VectorWindows, shape: tuple[int, int]) -> None:
        schema = self._arrow.schema.append(self._field)
        with pq.ParquetWriter(file, schema, use_dictionary=self._arrow.schema.names) as writer:
            for window, vectors in parts:
                is_empty = np.isnan(vectors[:, 0])
                ends = pa.array(np.cumsum([0, *~is_empty]) * shape[1], pa.int32())
                values = pa.array(vectors[~is_empty].ravel())
                lists = pa.ListArray.from_arrays(ends, values, mask=pa.array(is_empty))
                writer.write(self._arrow.batch(window.rows).append_column(self._field, lists))


def writer_for(suffix: str, table: Table, name: str) -> VectorWriter:
    if suffix == ".npy":
        return NpyWriter()
    return ParquetWriter(table, name) if suffix == ".parquet" else JsonLinesWriter(table, name)


def _check_name(name: str, taken: Iterable[str]) -> None:
    if name in taken:
        raise SetupError(f"the input has a column {quoted(name)} already; pass --output-column")
