"""Writes JSON and server-sent events without holding up other requests."""

import asyncio
from collections.abc import Iterable
from time import monotonic

import orjson

EVENTS = "text/event-stream; charset=utf-8"
TURN_S = 0.002


def dumps(content: object) -> bytes:
    # A float32 array comes out in the fewest digits that read back as the same float32.
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def event(content: object) -> bytes:
    return b"data: %b\n\n" % dumps(content)


async def json_array(items: Iterable[object]) -> orjson.Fragment:
    """Two thousand vectors take tens of ms to write, so this yields to the event loop."""
    parts, turn_ends = [], monotonic() + TURN_S
    for item in items:
        parts.append(dumps(item))
        if monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = monotonic() + TURN_S
    return orjson.Fragment(b"[%b]" % b",".join(parts))
