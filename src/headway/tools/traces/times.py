"""Parses a column of times, in any common format, into milliseconds."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import isfinite, nan

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from headway.errors import SetupError, quoted

UNITS_MS = {"days": 86_400_000, "s": 1000, "ms": 1, "us": 1e-3, "ns": 1e-6}
EPOCHS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"), (1e8, "s"))  # Unix time in 1973
SPREADSHEET_DAYS = (40_000, 60_000)  # from 2009 to 2064
NUMBER = re.compile(r"[+-]?[\d.,' \xa0\u202f]*\d[\d.,]*([eE][+-]?\d+)?")
DAY_AND_MONTH = re.compile(r"(?<![\d:.\-/])(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)(?!\d)")
TIME_OF_DAY = re.compile(r"\d\d?:[\d:.,]+ ?([AaPp][Mm])?")
COARSE_MS = (10, 60_000)  # timestamp resolutions that would create false bursts
MIN_TIED_SHARE = 0.3  # this share of rows has equal times only if timestamps are coarse
MAX_CHARS = 100

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Clock:
    """The user's options for reading ambiguous times."""

    unit: str | None = None
    day_first: bool | None = None
    spreads: bool = True


def read_times(cells: Sequence[object], column: str, clock: Clock, notes: list[str]) -> Times:
    """NaN where a cell is not a time."""
    texts = [str(cell).strip().lstrip("'")[:MAX_CHARS] for cell in cells]
    if 2 * sum(_is_number(text) for text in texts) < len(texts):
        day_first = _is_day_first(texts) if clock.day_first is None else clock.day_first
        times = np.array([_date_ms(text, day_first) for text in texts])
        return _past_midnight(times) if all(map(TIME_OF_DAY.fullmatch, texts[:100])) else times
    numbers: Times = np.array(list(map(_number_reader(texts, column), texts)))
    numbers *= UNITS_MS[clock.unit or _unit(numbers, column, notes)]
    return numbers


def spread(times: Times, notes: list[str]) -> Times:
    """Rows that share a coarse time did not arrive together, so they are spread over its step."""
    distinct = np.unique(times)
    if len(distinct) < 10 or len(distinct) > (1 - MIN_TIED_SHARE) * len(times):
        return times
    step_ms = float(np.percentile(np.diff(distinct), 25))
    if not 0.99 * COARSE_MS[0] <= step_ms <= 1.01 * COARSE_MS[1]:
        return times
    notes.append(
        f"Times come in steps of {step_ms / 1000:.3g} s, so each step's requests are spread over "
        "it. If they do arrive together, pass --no-spread."
    )
    return np.sort(times + np.random.default_rng(0).uniform(0, step_ms, len(times)))


def _past_midnight(times: Times) -> Times:
    """With no dates, a gap of over 12 hours probably means that the trace passes midnight."""
    known = np.unique(times[np.isfinite(times)])
    if len(known) < 2 or np.diff(known).max() <= UNITS_MS["days"] / 2:
        return times
    return np.where(times <= known[np.diff(known).argmax()], times + UNITS_MS["days"], times)


def _is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text)) and not DAY_AND_MONTH.match(text)


def _number_reader(texts: Sequence[str], column: str) -> Callable[[str], float]:
    """Within one column, commas are either all decimal marks or all thousands separators."""

    def read(text: str) -> float:
        with suppress(ValueError):
            text = re.sub(r"[' \xa0\u202f]", "", text).replace(grouping, "").replace(",", ".")
            return number if isfinite(number := float(text)) else nan
        return nan

    with_commas = [text for text in texts if "," in text and _is_number(text)]
    if any(re.search(r",.*[,.]", text) for text in with_commas):
        grouping = ","
    elif with_commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) for text in with_commas):
        problem = f"{quoted(column)} has times like {quoted(with_commas[0])}"
        raise SetupError(f"{problem}, whose comma may be decimal or not; save them without it")
    else:
        grouping = "." if with_commas or any(text.count(".") > 1 for text in texts[:100]) else ","
    return read


def _unit(numbers: Times, column: str, notes: list[str]) -> str:
    known = numbers[np.isfinite(numbers)]
    typical = float(np.median(known)) if len(known) else 0
    if named := re.search(r"(?:[\W_](s|ms|us|ns)\W?|(?-i:Ms|Us|Ns))$", column, re.IGNORECASE):
        return (named[1] or named[0]).lower()
    if since_1970 := [unit for least, unit in EPOCHS if typical >= least]:
        return since_1970[0]
    if len(known) and SPREADSHEET_DAYS[0] < known.min() <= known.max() < min(
        known.min() + 400, SPREADSHEET_DAYS[1]
    ):
        problem = f"{quoted(column)} may hold a spreadsheet's dates, or seconds"
        raise SetupError(f"{problem}; pass --time-unit days or --time-unit s")
    notes.append(f"{quoted(column)} is read as seconds. If it is not, pass --time-unit.")
    return "s"


def _is_day_first(texts: Sequence[str]) -> bool:
    """On one day, or where day and month are the same, the order changes no interval."""
    dates = {(int(m[1]), int(m[2]), m[0]) for m in map(DAY_AND_MONTH.search, texts) if m}
    is_day_first = any(first > 12 for first, _, _ in dates)
    if is_day_first != any(second > 12 for _, second, _ in dates):
        return is_day_first
    if len({date[:2] for date in dates}) > 1 and any(a != b for a, b, _ in dates):
        example = quoted(min(text for a, b, text in dates if a != b))
        raise SetupError(
            f"dates like {example} can be read two ways; pass --day-first or --month-first"
        )
    return False


def _date_ms(text: str, day_first: bool) -> float:
    """A time with no zone is taken as UTC."""
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        text = re.sub(r"(?<=/\d{4}):", " ", text.strip("[]"))  # as web servers write it
        day_first = day_first and bool(DAY_AND_MONTH.search(text))
        try:
            with warnings.catch_warnings(action="ignore"):  # about unknown time zone names
                parsed = parser.parse("" if _is_number(text) else text, dayfirst=day_first)
            parsed.utcoffset()
        except (ValueError, ArithmeticError):
            return nan
    return 1000 * (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
