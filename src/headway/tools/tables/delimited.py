"""Reads CSV and TSV as spreadsheets and scripts write them, with any title rows and separator."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from headway.errors import SetupError, quoted
from headway.tools.tables.table import (
    MAX_COLUMNS,
    ColumnSelector,
    Record,
    RowTable,
    TableRow,
    without_trailing_blanks,
)
from headway.tools.tables.text import MAX_LINE_CHARS, TextFile

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a file of one column, where a comma is not always quoted
HEADER_SEARCH_LINES = 50


@dataclass(frozen=True)
class CsvLayout:
    above: int  # how many lines are above the header
    names: list[str]
    delimiter: str
    is_spaced: bool = False  # a space follows each delimiter
    is_quoted: bool = True

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            strict=strict,
        )


def find_header(file: TextFile, column: ColumnSelector) -> CsvLayout:
    """The header names the column. A title or a data row may contain the same name."""
    lines = list(islice(file.lines(), HEADER_SEARCH_LINES))
    rows = [_best_layout(lines, above, column) for above in range(len(lines))]
    filled = [row for row in rows if row.names and not re.match('"?sep=', lines[row.above])]
    if not filled:
        raise SetupError(f"{file.path} is empty")
    header = None
    for index, row in enumerate(filled):
        if (at := column.find(row.names)) is None:
            continue
        widest = max([len(other.names) for other in filled[:index]], default=0)
        below = _below(lines, row)
        is_wider = len(row.names) > widest and all(len(cells) >= len(row.names) for cells in below)
        follows_blank_line = index > 0 and not rows[row.above - 1].names
        if header is None:
            is_data = _may_be_data(row, at, below) or (index > 1 and not follows_blank_line)
            header = row if column.requested or len(row.names) > widest or not is_data else None
        elif is_wider and below:
            header = row
        elif follows_blank_line and not _may_be_data(row, at, below) and len(row.names) > 1:
            both = [header.names[column.find(header.names) or 0], row.names[at]]
            header = row if column.find(both) else header
    if header is None:
        raise column.missing(file.path, max(filled, key=lambda row: len(row.names)).names)
    if len(header.names) > MAX_COLUMNS:
        raise file.problem(header.above + 1, f"a file may have {MAX_COLUMNS:,} columns")
    return header


def _may_be_data(row: CsvLayout, at: int, below: list[list[str]]) -> bool:
    """A row may be data if it has a number, or if a later row repeats the column's name."""
    has_number = any(re.fullmatch(r"[\d\W]+", name) for name in row.names)
    return has_number or any(cells[at : at + 1] == [row.names[at]] for cells in below)


def _below(lines: list[str], row: CsvLayout) -> list[list[str]]:
    with suppress(csv.Error):
        return [cells for cells in row.reader(lines[row.above :], strict=False) if cells][1:6]
    return []


def _best_layout(lines: list[str], above: int, column: ColumnSelector) -> CsvLayout:
    layouts = [_layout(lines, above, each) for each in DELIMITERS if each in lines[above]]
    layouts.append(_layout(lines, above, NO_DELIMITER))
    named = [each for each in layouts if column.find(each.names) is not None]
    best = max(named or layouts, key=lambda each: len(each.names))
    return best if lines[above].strip(f'{DELIMITERS}" \r\n') else replace(best, names=[])


def _layout(lines: list[str], above: int, delimiter: str) -> CsvLayout:
    line = lines[above]
    is_spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    layout = CsvLayout(above, [], delimiter, is_spaced)
    try:
        names = next(layout.reader(lines[above:], strict=False))
    except csv.Error:
        return layout
    while names and not names[-1].strip():  # a spreadsheet pads every row to the widest
        names.pop()
    return replace(layout, names=names)


class CsvReader(RowTable):
    def __init__(self, file: TextFile, column: ColumnSelector, *, has_tabs: bool) -> None:
        csv.field_size_limit(MAX_LINE_CHARS)
        self.notes = Counter()
        self._file = file
        self._layout = layout = find_header(file, column)
        self._at = at = column.find(layout.names) or 0
        if layout.names.count(layout.names[at]) > 1:
            problem = f"two columns are named {quoted(layout.names[at])}; rename one"
            raise file.problem(layout.above + 1, problem)
        self._names = _distinct(layout.names)
        self.source = f"the column {quoted(self._names[at])}, named on line {layout.above + 1}"
        if (has_tabs or layout.delimiter == "\t") and self._quotes_are_text():
            self._layout = replace(layout, is_quoted=False)
            self.source += "; its quotes are taken as text"

    def rows(self) -> Iterator[TableRow]:
        self.notes = Counter({"lines above the header skipped": self._layout.above})
        return without_trailing_blanks(self._rows())

    def _rows(self) -> Iterator[TableRow | None]:
        """In a table of one column, a spreadsheet saves an empty cell as a blank line."""
        names = self._names
        for number, cells in self._cells(self._layout):
            if any(cell.strip() for cell in cells[len(names) :]):
                problem = f"{len(cells)} cells under a header of {len(names)}"
                fix = "put quotes around text that contains the separator"
                raise self._file.problem(number, f"{problem}; {fix}")
            if len(names) == 1:
                yield TableRow(cells[0], {names[0]: cells[0]}, number) if cells else None
            elif any(cell.strip() for cell in cells):
                self.notes["short rows padded"] += len(cells) < len(names)
                record: Record = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
                yield TableRow(record[names[self._at]] or "", record, number)
            else:
                self.notes["blank rows skipped"] += 1

    def _cells(self, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
        above, number = layout.above, layout.above + 1
        reader = layout.reader(islice(self._file.lines(), above, None))
        try:
            for index, cells in enumerate(reader):
                if index:
                    yield number, cells
                number = above + reader.line_num + 1
        except csv.Error as error:
            problem = "a quote is not closed, or is not doubled within a cell"
            reason = str(error).replace(NO_DELIMITER, ",")
            raise self._file.problem(number, f"{problem} ({reason})") from None

    def _quotes_are_text(self) -> bool:
        """Standard TSV has no quoting, but spreadsheets quote their cells.

        If every line is a complete row, a quote that would join two lines is literal text.
        """
        lines = self._cells(replace(self._layout, is_quoted=False))
        if any(0 < len(cells) < len(self._names) for _, cells in lines):
            return False
        try:
            joins = any("\n" in cell for _, cells in self._cells(self._layout) for cell in cells)
        except SetupError:
            return True
        return joins and len(self._names) > 1


def _distinct(names: list[str]) -> list[str]:
    given: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        name = name.strip() or f"column_{place}"
        variants = (f"{name}_{n}" if n > 1 else name for n in count(1))
        given[next(each for each in variants if each not in given)] = None
    return list(given)
