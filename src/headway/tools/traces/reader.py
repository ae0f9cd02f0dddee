"""Reads a trace from CSV or JSON Lines, with a request for each row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from headway.errors import SetupError, quoted
from headway.protocol.inputs import CHARS_PER_TOKEN
from headway.telemetry.record import LOG_VERSION
from headway.tools.tables.delimited import CsvReader
from headway.tools.tables.table import MAX_COLUMNS, Record, normalize_name
from headway.tools.tables.text import TextFile
from headway.tools.traces import fields
from headway.tools.traces.requests import Request, Trace, name_workloads
from headway.tools.traces.times import Clock, read_times, spread

T = TypeVar("T")

PHONEME_IDS_PER_TOKEN = 8
MAX_ROWS, MAX_SPAN_DAYS = 10_000_000, 3660


class RowSkipped(Exception):
    """The arguments are the reason and, optionally, the invalid cell."""


class TraceRowParser:
    def __init__(self, path: Path, names: list[str], mapped: Mapping[str, str]) -> None:
        self.columns = columns = fields.match(path, names, mapped)
        self._path, self._is_headway_log = path, {"version", "lengths", "route"} <= {*names}
        self._is_burstgpt = {"responsetokens", "logtype"} <= {*map(normalize_name, names)}
        # Mooncake's traces count in ms, and do not say so.
        self.time_unit = "ms" if "hash_ids" in names and columns["time"] == "timestamp" else None
        read = ", ".join(f"{field} from {quoted(name)}" for field, name in columns.items())
        self.notes = [] if self._is_headway_log else [f"Read {read}. To change that, pass --map."]
        if "input" not in columns:
            self.notes.append(f"A token is assumed to be {CHARS_PER_TOKEN} characters.")
        if not columns.keys() & {"output", "task"}:
            self.notes.append("With no output or task column, all rows count as embeddings.")

    def time(self, row: Record) -> object:
        """Some logs keep the day in a column of its own."""
        time = row.get(self.columns["time"], "")
        if "date" in self.columns and isinstance(time, str) and re.match(r"\s*\d\d?:\d\d", time):
            return f"{row.get(self.columns['date'])} {time}"
        return time

    def request(self, row: Record) -> Request:
        """Leaves `at_ms` at zero, since times are parsed a whole column at once."""
        version = row.get("version") if self._is_headway_log else None
        if isinstance(version, int) and version > LOG_VERSION:
            raise SetupError(f"{self._path} has format {version}, from a newer Headway")
        get, lengths = partial(self._get, row), self._lengths(row)
        output = get("output", fields.count) or 0
        if self._is_burstgpt and not output:
            raise RowSkipped("as they failed, with no response")
        task = get("task", fields.task) or ("generate" if output else "embed")
        if self._is_headway_log and task == "speak":  # the log counts phonemes
            lengths = (max(sum(lengths) // PHONEME_IDS_PER_TOKEN, 1),)
        budget_s = get("budget_s", fields.amount)
        return Request(
            0,
            lengths,
            output=output if task == "generate" else 0,
            task=task,
            workload=get("workload", fields.label) or "",
            tenant=get("tenant", fields.label) or "",
            model=get("model", fields.label) or "",
            tier=get("tier", fields.label) or "",
            streams=get("streaming", fields.boolean),
            budget_ms=1000 * budget_s if budget_s else get("budget", fields.count) or None,
            prefix=get("prefix", fields.ids) or (),
            cached=get("cached", fields.count) or 0,
        )

    def _get(self, row: Record, field: str, read: Callable[[Any], T]) -> T | None:
        if field not in self.columns or fields.is_blank(cell := row.get(self.columns[field])):
            return None
        try:
            return read(cell)
        except (ValueError, OverflowError):
            reason = f"as their {quoted(self.columns[field])} cannot be read"
            raise RowSkipped(reason, cell) from None

    def _lengths(self, row: Record) -> tuple[int, ...]:
        """A total is divided evenly among its inputs."""
        lengths = self._get(row, "input", fields.counts)
        if not lengths and (chars := self._get(row, "chars", fields.count)):
            lengths = (-(-chars // CHARS_PER_TOKEN),)
        if not lengths:
            reason = "as they never reached a tokenizer" if self._is_headway_log else "with no size"
            raise RowSkipped(reason)
        inputs = self._get(row, "inputs", partial(fields.count, maximum=fields.MAX_INPUTS)) or 1
        if inputs == 1 or len(lengths) > 1:
            return lengths
        each, more = divmod(max(lengths[0], inputs), inputs)
        return (each + 1,) * more + (each,) * (inputs - more)


class _SkipLog:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, line: int, reason: str, cell: object = None) -> None:
        self.counts[reason] += 1
        example = "" if cell is None else f": {quoted(str(cell))}"
        self._firsts.setdefault(reason, f"line {line}{example}")

    def notes(self) -> list[str]:
        return [
            f"Rows skipped, {reason}: {count:,} (first at {self._firsts[reason]})."
            for reason, count in self.counts.items()
        ]


def read_trace(path: Path, mapped: Mapping[str, str], clock: Clock) -> Trace:
    if not path.is_file():
        raise SetupError(f"cannot read {path}: there is no such file")
    file, skips = TextFile(path, None), _SkipLog()
    names = _names(_rows(file, mapped, _SkipLog()))
    if not names:
        raise SetupError(f"{path} has no rows")
    reader, requests, cells, lines = TraceRowParser(path, names, mapped), [], [], []
    for line, row in _rows(file, mapped, skips):
        try:
            requests.append(reader.request(row))
        except RowSkipped as skipped:
            skips.add(line, *skipped.args)
        else:
            cells.append(reader.time(row))
            lines.append(line)
        if len(requests) > MAX_ROWS:
            raise SetupError(f"{path} has over {MAX_ROWS:,} requests; give a part of it")
    notes = reader.notes
    clock = replace(clock, unit=clock.unit or reader.time_unit)
    times = read_times(cells, reader.columns["time"], clock, notes) if cells else np.empty(0)
    for at in np.flatnonzero(~np.isfinite(times)):
        skips.add(lines[at], "as their time cannot be read", cells[at])
    order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    if not len(order):
        raise SetupError(" ".join([f"{path} has no row that can be used.", *skips.notes()]))
    times = times[order] - times[order[0]]
    if times[-1] > MAX_SPAN_DAYS * 86_400_000:
        ends = f"{quoted(str(cells[order[0]]))} to {quoted(str(cells[order[-1]]))}"
        raise SetupError(f"{path} runs from {ends}, over {MAX_SPAN_DAYS:,} days; fix its times")
    requests = [requests[at] for at in order]
    times = spread(times, notes) if clock.spreads else times
    for request, at_ms in zip(requests, (times - times[0]).tolist(), strict=True):
        request.at_ms = at_ms
    _infer_generation(requests, has_tasks="task" in reader.columns, notes=notes)
    name_workloads(requests, notes)
    return Trace(path.name, requests, [*skips.notes(), *notes])


def _names(rows: Iterator[tuple[int, Record]]) -> list[str]:
    """Collects the keys of every row, since a key may first appear late in the file."""
    names: Record = {}
    for _, row in rows:
        if len(names) < MAX_COLUMNS:
            names |= row
    return list(names)


def _infer_generation(requests: list[Request], *, has_tasks: bool, notes: list[str]) -> None:
    """A row with no output is still generation if other rows for its model have output."""
    generators = set() if has_tasks else {r.model for r in requests if r.output and r.model}
    without_output = 0
    for request in requests:
        if request.task == "generate" or request.model in generators:
            without_output += not request.output
            request.task, request.output = "generate", max(request.output, len(request.lengths))
    if without_output:
        notes.append(
            f"{without_output:,} generation requests have no output length. Each counts as one "
            "token, which understates the cost. If a column has it, pass --map output=COLUMN."
        )


def _rows(
    file: TextFile, mapped: Mapping[str, str], skips: _SkipLog
) -> Iterator[tuple[int, Record]]:
    opening = [line.lstrip() for line in islice(filter(str.strip, file.lines()), 3)]
    if opening and re.match(r"\[\s*(\{|$)", opening[0]):
        raise file.problem(1, "this is a JSON array; give one object to a line")
    if not any(line.startswith("{") for line in opening):
        table = CsvReader(file, fields.selector("time", mapped), has_tabs=False)
        yield from ((row.line, row.record) for row in table.rows())
        return
    for number, line in enumerate(file.lines(), 1):
        try:
            if line.strip():
                yield number, _flat(msgspec.json.decode(line, type=dict[str, Any]))
        except (ValueError, RecursionError):
            skips.add(number, "as they are not JSON objects")


def _flat(record: Record, prefix: str = "") -> Record:
    flat: Record = {}
    for key, value in record.items():
        name = prefix + key
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
