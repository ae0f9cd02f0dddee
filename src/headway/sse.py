"""A parser of server-sent events. Libraries drop `error:` lines and do not bound an event."""

from collections.abc import AsyncGenerator

import aiohttp

MAX_EVENT_BYTES = 16 * 2**20


class EventTooLarge(ValueError):
    pass


async def read_events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yields each event's data. An `error:` line of older llama.cpp becomes `{"error": …}`."""
    rest, data, size = bytearray(), [], 0
    async for chunk in response.content.iter_any():
        rest += chunk
        if size + len(rest) > MAX_EVENT_BYTES:
            raise EventTooLarge(f"an event is larger than {MAX_EVENT_BYTES:,} bytes")
        if b"\n" not in chunk:
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
                size += len(line)
            elif line.startswith(b"error:"):
                yield b'{"error":%b}' % bytes(line[6:])
            elif not line.strip() and data:
                if whole := b" ".join(data).strip():
                    yield whole
                data, size = [], 0
