"""Cursor pagination."""

from collections.abc import Sequence

from headway.api.http import HttpContext
from headway.api.serialize import dumps
from headway.errors import Cause, RequestError


def whole_number(text: str, most: int, param: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= most):
        raise RequestError(Cause.INVALID, f"{param} must be from 1 to {most:,}.", param=param)
    return int(text)


def asked_page(http: HttpContext, default: int, most: int) -> tuple[str | None, int]:
    query = http.request.query_params
    return query.get("after"), whole_number(query.get("limit", str(default)), most, "limit")


async def page_response(found: Sequence[dict[str, object]], limit: int) -> bytes:
    """`found` holds one more than the limit if there are more."""
    page = found[:limit]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
    listing = {"object": "list", "data": iter(page), "has_more": len(found) > limit}
    return dumps(listing | {"first_id": None, "last_id": None} | ends)
