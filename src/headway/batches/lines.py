"""Reading a batch's input: JSON Lines, a request each."""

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
from headway.store.records import Problem

MAX_LINES, MAX_BLANK_LINES, MAX_PROBLEMS = 50_000, 200_000, 100
ENVELOPE_BYTES = 4096  # of a line, beside its body
BLANK = codecs.BOM_UTF8 + b" \t\r\n"  # files that were joined have a mark in the middle


class Request(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    url: str
    body: Raw
    method: str = "POST"


class _Body(Struct):
    model: str | None = None
    stream: bool | None = None


class Place(NamedTuple):
    """They sort into bands of one model and about one length."""

    model: str
    size: int
    number: int  # of the line, from 1
    offset: int


class RequestLine(NamedTuple):
    number: int
    custom_id: str
    body: bytes


class _Bad(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.problem = partial(Problem, code, message, param)


class _Unreadable(_Bad):
    """Nothing after it is looked at."""


@dataclass
class Survey:
    total: int = 0
    id_bytes: int = 0
    models: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)


def survey(path: Path, endpoint: str, most_bytes: int, resolve: Callable[[str], str]) -> Survey:
    """What is wrong inside a body fails only its own line, later."""
    found, first_lines = Survey(), dict[str, int]()
    for number, _, text in _texts(path, most_bytes + ENVELOPE_BYTES):
        found.total += 1
        try:
            _check_size(number, found.total, text, most_bytes)
            request, body = _parse(text)
            _check(
                request, body, endpoint, first_lines.setdefault(request.custom_id, number), number
            )
            found.id_bytes += len(msgspec.json.encode(request.custom_id))
            if body.model:
                found.models.add(resolve(body.model))
        except RequestError as error:
            found.problems.append(Problem("model_not_found", error.message, "body.model", number))
        except _Bad as bad:
            found.problems.append(bad.problem(number))
            if isinstance(bad, _Unreadable):
                break
        if len(found.problems) == MAX_PROBLEMS:
            break
    if not found.total:
        found.problems.append(Problem("empty_file", "The file holds no requests."))
    return found


def places(path: Path) -> list[Place]:
    """Of a file that has passed its survey."""
    found = []
    for number, offset, text in _texts(path):
        found.append(Place(_parse(text)[1].model or "", len(text), number, offset))
    return sorted(found)


def read(path: Path, wanted: Sequence[Place]) -> list[RequestLine]:
    lines = []
    with path.open("rb", buffering=0) as file:
        for place in wanted:
            file.seek(place.offset)
            request = msgspec.json.decode(file.read(place.size).strip(BLANK), type=Request)
            lines.append(RequestLine(place.number, request.custom_id, bytes(request.body)))
    return lines


def _texts(path: Path, most_bytes: int = MAX_FILE_BYTES) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, or is past a limit, after its number and offset."""
    with path.open("rb") as file:
        offset = 0
        for number, text in enumerate(iter(partial(file.readline, most_bytes + 1), b""), 1):
            if text.strip(BLANK) or len(text) > most_bytes or number > MAX_LINES + MAX_BLANK_LINES:
                yield number, offset, text
            offset += len(text)


def _check_size(number: int, requests: int, text: bytes, most_bytes: int) -> None:
    if requests > MAX_LINES or number > MAX_LINES + MAX_BLANK_LINES:
        limits = f"{MAX_LINES:,} requests and {MAX_BLANK_LINES:,} blank lines"
        raise _Unreadable("too_many_lines", f"A batch may have {limits}.")
    if b"\0" in text[:4]:
        raise _Unreadable(
            "invalid_encoding", "The file is UTF-16, or is not text. Save it as UTF-8."
        )
    if len(text) > most_bytes + ENVELOPE_BYTES:
        raise _Unreadable("line_too_long", f"A request may have {most_bytes:,} bytes.")


def _parse(text: bytes) -> tuple[Request, _Body]:
    try:
        request = msgspec.json.decode(text.strip(BLANK).decode(), type=Request)
    except msgspec.ValidationError as error:
        raise _Bad("invalid_request", f"The line is not a request: {error}.") from None
    except UnicodeDecodeError:
        raise _Bad("invalid_json_line", "The line is not UTF-8. Save the file as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _Bad("invalid_json_line", f"The line is not one JSON object: {error}.") from None
    try:
        return request, msgspec.json.decode(request.body, type=_Body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _Bad("invalid_request", f"The body is not valid: {error}.", "body") from None


def _check(request: Request, body: _Body, endpoint: str, first_line: int, number: int) -> None:
    if first_line != number:
        message = f"Line {first_line} has the custom_id {quoted(request.custom_id)} too."
        raise _Bad("duplicate_custom_id", message, "custom_id")
    if request.method.upper() != "POST":
        raise _Bad("invalid_method", "The method must be POST.", "method")
    if request.url != endpoint:
        message = f"The url is {quoted(request.url)}, and the batch's endpoint is {endpoint}."
        raise _Bad("mismatched_endpoint", message, "url")
    if body.stream:
        raise _Bad("invalid_request", "A request in a batch cannot be streamed.", "body.stream")
