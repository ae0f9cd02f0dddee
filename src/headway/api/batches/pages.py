"""Cursor pagination."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import json

from headway.api.http import HttpContext
from headway.errors import Cause, RequestError
from headway.store.records import BatchRecord, FileRecord

RecordT = TypeVar("RecordT", FileRecord, BatchRecord)


def whole_number(text: str, most: int, param: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= most):
        raise RequestError(Cause.INVALID, f"{param} must be from 1 to {most:,}.", param=param)
    return int(text)


def asked_page(http: HttpContext, default: int, most: int) -> tuple[str | None, int]:
    query = http.request.query_params
    return query.get("after"), whole_number(query.get("limit", str(default)), most, "limit")


async def page_response(
    fetch: Callable[[str | None, int], Awaitable[Sequence[RecordT]]],
    describe: Callable[[RecordT], object],
    after: str | None,
    limit: int,
    piece_rows: int,
) -> bytes:
    """Fetches and writes a piece at a time. Each fetch waits for its tenant's turn."""
    parts: list[bytes] = []
    first_id, last_id, has_more = None, None, True
    while limit and has_more:
        count = min(limit, piece_rows)
        found = await fetch(last_id or after, count + 1)
        has_more, limit = len(found) > count, limit - count
        if piece := found[:count]:
            first_id, last_id = first_id or piece[0].id, piece[-1].id
            parts += [b",", json.encode(list(map(describe, piece)))[1:-1]]
    ending = json.encode({"has_more": has_more, "first_id": first_id, "last_id": last_id})
    return b"".join([b'{"object":"list","data":[', *parts[1:], b"],", ending[1:]])
