"""Validates and reads a batch's input: JSON Lines, with one request on each line."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from headway.batches.files import MAX_FILE_BYTES
from headway.errors import RequestError, quoted
from headway.store.records import BatchError

MAX_LINES, MAX_BLANK_LINES, MAX_PROBLEMS = 50_000, 200_000, 100
ENVELOPE_BYTES = 4096  # allowed for the rest of a line, beyond its body
BLANK = codecs.BOM_UTF8 + b" \t\r\n"  # concatenated files have a byte order mark in the middle


class _LineEnvelope(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    url: str
    body: Raw
    method: str = "POST"


class _BodyOptions(Struct):
    model: str | None = None
    stream: bool | None = None


class LineSpan(NamedTuple):
    """Where a line is in its file. Sorting groups lines by model, and then by length."""

    model: str
    size: int
    number: int  # of the line, from 1
    offset: int


class RequestLine(NamedTuple):
    number: int
    custom_id: str
    body: bytes


class _BadLine(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.problem = partial(BatchError, code, message, param)


class _FatalLine(_BadLine):
    """Validation stops at this line."""


@dataclass
class Validation:
    total: int = 0
    id_bytes: int = 0
    models: set[str] = field(default_factory=set)
    problems: list[BatchError] = field(default_factory=list)


def validate(path: Path, url: str, max_bytes: int, resolve: Callable[[str], str]) -> Validation:
    """Checks each line's envelope. An invalid body fails only its own line, when that runs."""
    report, first_lines = Validation(), dict[str, int]()
    for number, _, text in _read_lines(path, max_bytes + ENVELOPE_BYTES):
        report.total += 1
        try:
            _check_size(number, report.total, text, max_bytes)
            request, body = _parse(text)
            first_line = first_lines.setdefault(request.custom_id, number)
            _check(request, body, url, first_line, number)
            report.id_bytes += len(msgspec.json.encode(request.custom_id))
            if body.model:
                report.models.add(resolve(body.model))
        except RequestError as error:
            problem = BatchError("model_not_found", error.message, "body.model", number)
            report.problems.append(problem)
        except _BadLine as error:
            report.problems.append(error.problem(number))
            if isinstance(error, _FatalLine):
                break
        if len(report.problems) == MAX_PROBLEMS:
            break
    if not report.total:
        report.problems.append(BatchError("empty_file", "The file holds no requests."))
    return report


def index(path: Path) -> list[LineSpan]:
    """The lines of a validated file, in the order in which they should run."""
    lines = _read_lines(path)
    return sorted(LineSpan(_parse(text)[1].model or "", len(text), n, at) for n, at, text in lines)


def read(path: Path, wanted: Sequence[LineSpan]) -> list[RequestLine]:
    lines = []
    with path.open("rb", buffering=0) as file:
        for span in wanted:
            file.seek(span.offset)
            request = msgspec.json.decode(file.read(span.size).strip(BLANK), type=_LineEnvelope)
            lines.append(RequestLine(span.number, request.custom_id, bytes(request.body)))
    return lines


def _read_lines(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Iterator[tuple[int, int, bytes]]:
    """Yields (number, offset, text), skipping blank lines unless they exceed a limit."""
    with path.open("rb") as file:
        offset = 0
        for number, text in enumerate(iter(partial(file.readline, max_bytes + 1), b""), 1):
            if text.strip(BLANK) or len(text) > max_bytes or number > MAX_LINES + MAX_BLANK_LINES:
                yield number, offset, text
            offset += len(text)


def _check_size(number: int, requests: int, text: bytes, max_bytes: int) -> None:
    if requests > MAX_LINES or number > MAX_LINES + MAX_BLANK_LINES:
        limits = f"{MAX_LINES:,} requests and {MAX_BLANK_LINES:,} blank lines"
        raise _FatalLine("too_many_lines", f"A batch may have at most {limits}.")
    if b"\0" in text[:4]:
        message = "The file is UTF-16, or is not text. Save it as UTF-8."
        raise _FatalLine("invalid_encoding", message)
    if len(text) > max_bytes + ENVELOPE_BYTES:
        raise _FatalLine("line_too_long", f"The request is over {max_bytes:,} bytes.")


def _parse(text: bytes) -> tuple[_LineEnvelope, _BodyOptions]:
    try:
        request = msgspec.json.decode(text.strip(BLANK).decode(), type=_LineEnvelope)
    except msgspec.ValidationError as error:
        raise _BadLine("invalid_request", f"The line is not a request: {error}.") from None
    except UnicodeDecodeError:
        message = "The line is not UTF-8. Save the file as UTF-8."
        raise _BadLine("invalid_json_line", message) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _BadLine("invalid_json_line", f"The line is not one JSON object: {error}.") from None
    try:
        return request, msgspec.json.decode(request.body, type=_BodyOptions)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _BadLine("invalid_request", f"The body is not valid: {error}.", "body") from None


def _check(line: _LineEnvelope, body: _BodyOptions, url: str, first_line: int, number: int) -> None:
    if first_line != number:
        message = f"Line {first_line} has the custom_id {quoted(line.custom_id)} too."
        raise _BadLine("duplicate_custom_id", message, "custom_id")
    if line.method.upper() != "POST":
        raise _BadLine("invalid_method", "The method must be POST.", "method")
    if line.url != url:
        message = f"The url is {quoted(line.url)}, and the batch's endpoint is {url}."
        raise _BadLine("mismatched_endpoint", message, "url")
    if body.stream:
        raise _BadLine("invalid_request", "A request in a batch cannot be streamed.", "body.stream")
