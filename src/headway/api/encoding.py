"""Writing JSON without holding up other requests."""

import asyncio
from collections.abc import Iterable
from time import monotonic

import orjson
from fastapi import Response

TURN_S = 0.002


def json_response(content: object, status: int = 200) -> Response:
    return Response(dumps(content), status, media_type="application/json")


async def json_array(items: Iterable[object]) -> orjson.Fragment:
    """Two thousand vectors take tens of ms to write, so it lets other requests in between."""
    parts, turn_ends = [], monotonic() + TURN_S
    for item in items:
        parts.append(dumps(item))
        if monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = monotonic() + TURN_S
    return orjson.Fragment(b"[%b]" % b",".join(parts))


def dumps(content: object) -> bytes:
    # A float32 array comes out in the fewest digits that read back as the same float32.
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
