"""A file's rows, a window at a time, so that memory does not grow with the file."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple, Protocol

WINDOW_ROWS, WINDOW_CHARS = 2048, 8 * 2**20

Record = dict[str, Any]


class TableRow(NamedTuple):
    text: str
    record: Record  # every column, including the text
    line: int = 0


class RowWindow(NamedTuple):
    texts: list[str]
    rows: Any  # a list of records, or from Parquet an Arrow batch


class Table(Protocol):
    """A table that can be read more than once."""

    source: str  # describes where the texts are, for the log
    notes: Counter[str]  # counts of the rows and lines that the last pass skipped or padded

    def windows(self) -> Iterator[RowWindow]: ...


class RowTable(Table):
    """The base of the readers that parse one row at a time."""

    @abstractmethod
    def rows(self) -> Iterator[TableRow]: ...

    def windows(self) -> Iterator[RowWindow]:
        window, chars = RowWindow([], []), 0
        for text, record, _ in self.rows():
            window.texts.append(text)
            window.rows.append(record)
            chars += sum([len(v if isinstance(v, str) else str(v)) for v in record.values()])
            if len(window.texts) == WINDOW_ROWS or chars >= WINDOW_CHARS:
                yield window
                window, chars = RowWindow([], []), 0
        if window.texts:
            yield window


def without_trailing_blanks(rows: Iterable[TableRow | None]) -> Iterator[TableRow]:
    """None is a blank line. Before the last row it becomes an empty row, to keep positions."""
    blanks = 0
    for row in rows:
        if row is None:
            blanks += 1
        else:
            yield from repeat(TableRow("", dict.fromkeys(row.record, "")), blanks)
            yield row
            blanks = 0
