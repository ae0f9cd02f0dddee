"""The known names of a trace's columns, and parsers for their cells."""

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from headway.errors import quoted
from headway.tools.tables.table import ColumnSelector

NAMES = {  # matched without case or punctuation
    "time": (
        *("time", "timestamp", "ts", "arrival", "arrival_time", "arrived_at", "start_time"),
        *("created_at", "created", "datetime", "date_time", "started_at"),
        *map("_".join, product(("time", "timestamp", "ts", "arrival"), ("s", "ms", "us", "ns"))),
        *("epoch", "epoch_ms", "unix_time", "date"),
        "request_time",  # last, since to nginx it is a duration
    ),
    "input": (
        *("input_tokens", "lengths", "prompt_tokens", "context_tokens", "input_length"),
        *("request_tokens", "tokens_in", "prompt_length", "input_len", "prompt_len", "isl"),
        *("num_prefill_tokens", "tokens", "num_tokens", "token_count", "length", "size"),
    ),
    "chars": ("chars", "characters", "input_chars", "bytes", "request_bytes", "content_length"),
    "output": (
        *("output_tokens", "completion_tokens", "generated_tokens", "output_length"),
        *("response_tokens", "tokens_out", "output_len", "osl", "num_decode_tokens"),
    ),
    "inputs": ("inputs", "num_inputs", "input_count", "batch_size"),
    "date": ("date", "day"),
    "tenant": (
        *("tenant", "tenant_id", "team", "team_id", "customer", "customer_id"),
        *("org", "client"),
    ),
    "workload": ("workload", "use_case", "app", "application", "feature", "log_type"),
    "model": ("model", "model_name", "model_id"),
    "task": ("task", "call_type", "route", "endpoint", "path"),
    "tier": ("tier", "service_tier", "priority"),
    "streaming": ("streaming", "stream", "streamed", "is_streaming"),
    "budget": ("budget_ms", "latency_budget_ms", "target_ms", "slo_ms", "deadline_ms"),
    "budget_s": ("budget_s", "latency_budget_s", "slo_s"),
    "prefix": ("hash_ids", "prefix_ids", "block_hashes"),
    "cached": ("cached_tokens", "prefix_tokens", "cache_read_input_tokens"),
}
BLANKS = {"", "null", "none", "nan", "n/a", "na", "-", "#n/a"}
BOOLEANS = dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai"), True)
BOOLEANS |= dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux"), False)
GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’ \xa0\u202f_])\d{3}(\1\d{3})*")  # noqa: RUF001
MAX_COUNT, MAX_INPUTS, MAX_NAME_CHARS = 10**8, 65_536, 200


def selector(field: str, mapped: Mapping[str, str]) -> ColumnSelector:
    return ColumnSelector(mapped.get(field), NAMES[field], f"with --map {field}=COLUMN")


def match(path: Path, names: Sequence[str], mapped: Mapping[str, str]) -> dict[str, str]:
    """Maps each field to a column. A nested key also matches by its last part."""
    found: dict[str, str] = {}
    for field in sorted(NAMES, key=lambda field: field not in mapped):
        column = selector(field, mapped)
        free = [name for name in names if field in mapped or name not in found.values()]
        at = column.find(free)
        at = column.find([name.rpartition(".")[2] for name in free]) if at is None else at
        if at is not None:
            found[field] = free[at]
        elif field in mapped or field == "time":
            raise column.missing(path, names)
    if "chars" in mapped:
        found.pop("input", None)
    if not found.keys() & {"input", "chars"}:
        raise selector("input", mapped).missing(path, names)
    return found


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in BLANKS)


def count(cell: object, maximum: int = MAX_COUNT) -> int:
    """Like the other cell parsers, raises ValueError for a cell that it cannot read."""
    if isinstance(cell, str):
        text = cell.strip().lstrip("'")
        cell = float(re.sub(r"\D", "", text) if GROUPED.fullmatch(text) else text.replace(",", "."))
    if isinstance(cell, bool) or not isinstance(cell, int | float) or not 0 <= cell <= maximum:
        raise ValueError
    return round(cell)


def amount(cell: object) -> float:
    """A positive number. Unlike in `count`, a dot is always a decimal point."""
    if isinstance(cell, str):
        is_grouped = GROUPED.fullmatch(text := cell.strip()) and "." not in text
        cell = count(text) if is_grouped else float(text.replace(",", "."))
    if isinstance(cell, bool) or not isinstance(cell, int | float) or not 0 < cell <= 10**12:
        raise ValueError
    return float(cell)


def counts(cell: object) -> tuple[int, ...]:
    """One count or a list of them, without zeros."""
    cells = _as_list(cell)
    if cells is not None and len(cells) > MAX_INPUTS:
        raise ValueError
    return tuple(filter(None, map(count, [cell] if cells is None else cells)))


def ids(cell: object) -> tuple[int, ...]:
    if (cells := _as_list(cell)) is None:
        raise ValueError
    return tuple(each if isinstance(each, int) else hash(str(each)) for each in cells)


def _as_list(cell: object) -> Sequence[object] | None:
    """Accepts a JSON list, or a list written as text in a CSV cell."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        return re.findall(r"[^\s,;\[\]]+", cell)
    return cell if isinstance(cell, list) else None


def boolean(cell: object) -> bool:
    if (text := str(cell).strip().lower()) not in BOOLEANS:
        raise ValueError
    return BOOLEANS[text]


def label(cell: object) -> str:
    text = " ".join(str(cell).split())[:MAX_NAME_CHARS]
    return sys.intern(text if text.isprintable() else quoted(text)[1:-1])


def task(cell: object) -> str:
    """The task that a route or task name stands for, or "" if it is unknown."""
    words = {"speak": "speak|speech|tts", "embed": "embed|rank|classif|sparse|predict"}
    words["generate"] = "generat|chat|complet|response|message"
    return next((name for name, word in words.items() if re.search(word, str(cell).lower())), "")
