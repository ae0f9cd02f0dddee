"""A file's rows, a window at a time, so that memory does not grow with the file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple, Protocol

WINDOW_ROWS, WINDOW_CHARS = 2048, 8 * 2**20

Record = dict[str, Any]


class Row(NamedTuple):
    text: str
    record: Record  # every column, the text's too
    line: int = 0


class Window(NamedTuple):
    texts: list[str]
    rows: Any  # a list of records, or from Parquet an Arrow batch


class Table(Protocol):
    """It can be read again and again."""

    source: str  # where its texts are, in words

    @property
    def notes(self) -> Counter[str]:
        """What the last reading made of the file's faults, and how often."""

    def windows(self) -> Iterator[Window]: ...


class Reader(Protocol):
    notes: Counter[str]
    source: str

    def rows(self) -> Iterator[Row]: ...


class RowTable:
    def __init__(self, reader: Reader) -> None:
        self._reader, self.source = reader, reader.source

    @property
    def notes(self) -> Counter[str]:
        return self._reader.notes

    def windows(self) -> Iterator[Window]:
        window, chars = Window([], []), 0
        for text, record, _ in self._reader.rows():
            window.texts.append(text)
            window.rows.append(record)
            chars += sum([len(v if isinstance(v, str) else str(v)) for v in record.values()])
            if len(window.texts) == WINDOW_ROWS or chars >= WINDOW_CHARS:
                yield window
                window, chars = Window([], []), 0
        if window.texts:
            yield window


def without_trailing_blanks(rows: Iterable[Row | None]) -> Iterator[Row]:
    """None is a blank line. Before another row it is an empty one, or it would shift the rest."""
    blanks = 0
    for row in rows:
        if row is None:
            blanks += 1
        else:
            yield from repeat(Row("", dict.fromkeys(row.record, "")), blanks)
            yield row
            blanks = 0
