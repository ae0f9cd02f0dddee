"""Choosing a file's reader."""

from pathlib import Path

from headway.errors import SetupError
from headway.tools.tables.columns import ColumnSelector
from headway.tools.tables.delimited import CsvReader
from headway.tools.tables.lines import JsonLinesReader, PlainTextReader
from headway.tools.tables.parquet import ParquetTable
from headway.tools.tables.rows import Table
from headway.tools.tables.text import TextFile, is_gzip

HEADERLESS_HINT = "with --column, or pass --format text if it has no header"
FORMATS = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


def open_table(path: Path, kind: str | None, column: str | None, encoding: str | None) -> Table:
    if not path.is_file():
        why = "it must be a file, since it is read twice" if path.exists() else "it does not exist"
        raise SetupError(f"cannot read {path}: {why}")
    suffix = (path.with_suffix("") if is_gzip(path) else path).suffix.lower()
    # Spreadsheets save tab-separated text as .txt.
    kind = kind or FORMATS.get(suffix, "text" if column is None else "tsv")
    if kind == "parquet":
        return ParquetTable(path, ColumnSelector(column))
    file = TextFile(path, encoding)
    if kind in ("csv", "tsv"):
        return CsvReader(file, ColumnSelector(column, fix=HEADERLESS_HINT), has_tabs=kind == "tsv")
    if kind == "jsonl":
        return JsonLinesReader(file, ColumnSelector(column))
    return PlainTextReader(file)
