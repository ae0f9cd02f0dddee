"""From a trace's row to a request."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from headway.errors import SetupError, quoted
from headway.protocol.inputs import CHARS_PER_TOKEN
from headway.telemetry.record import LOG_VERSION
from headway.tools.tables.columns import normalize_name
from headway.tools.tables.rows import Record
from headway.tools.traces import fields
from headway.tools.traces.requests import Request

T = TypeVar("T")

MAX_INPUTS = 65_536
PHONEME_IDS_PER_TOKEN = 8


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
            workload=get("workload", _name) or "",
            tenant=get("tenant", _name) or "",
            model=get("model", _name) or "",
            tier=get("tier", _name) or "",
            streams=get("streaming", fields.boolean),
            budget_ms=1000 * budget_s if budget_s else get("budget", fields.count) or None,
            prefix=get("prefix", _ids) or (),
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
        lengths = self._get(row, "input", _counts)
        if not lengths and (chars := self._get(row, "chars", fields.count)):
            lengths = (-(-chars // CHARS_PER_TOKEN),)
        if not lengths:
            reason = "as they never reached a tokenizer" if self._is_headway_log else "with no size"
            raise RowSkipped(reason)
        inputs = self._get(row, "inputs", _input_count) or 1
        if inputs == 1 or len(lengths) > 1:
            return lengths
        each, more = divmod(max(lengths[0], inputs), inputs)
        return (each + 1,) * more + (each,) * (inputs - more)


def _name(cell: object) -> str:
    return sys.intern(fields.label(cell))


def _counts(cell: object) -> tuple[int, ...]:
    cells = fields.as_list(cell)
    if cells is not None and len(cells) > MAX_INPUTS:
        raise ValueError
    return tuple(filter(None, map(fields.count, [cell] if cells is None else cells)))


def _input_count(cell: object) -> int:
    if (inputs := fields.count(cell)) > MAX_INPUTS:
        raise ValueError
    return inputs


def _ids(cell: object) -> tuple[int, ...]:
    if (cells := fields.as_list(cell)) is None:
        raise ValueError
    return tuple(each if isinstance(each, int) else hash(str(each)) for each in cells)
