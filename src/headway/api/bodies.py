"""Receiving a request's body, and parsing it."""

import asyncio
import codecs
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from fastapi import Request

from headway.config.schema import ServerConfig
from headway.errors import Cause, RequestError
from headway.service.context import RequestContext

T = TypeVar("T")

SLOWEST_BYTES_PER_S = 16_384  # each so many give a client another second, to send or to read


async def receive(request: Request, server: ServerConfig, visit: RequestContext) -> bytes:
    async def take(chunk: bytes) -> None:
        body.extend(chunk)
        visit.hold(len(chunk), may_refuse=bool(chunk))

    body = bytearray()
    await pour(request, take, server.max_body_bytes, server.receive_timeout_s)
    return bytes(body).removeprefix(codecs.BOM_UTF8)


async def pour(
    request: Request, take: Callable[[bytes], Awaitable[None]], limit: int, patience_s: float
) -> None:
    _check_size(declared_size(request), limit)
    loop = asyncio.get_running_loop()
    began, size = loop.time(), 0
    try:
        async with asyncio.timeout(patience_s) as deadline:
            async for chunk in request.stream():
                _check_size(size := size + len(chunk), limit)
                await take(chunk)
                if size > SLOWEST_BYTES_PER_S:
                    earned = min(began + size / SLOWEST_BYTES_PER_S, loop.time())
                    deadline.reschedule(earned + patience_s)
    except TimeoutError:
        raise RequestError(Cause.SLOW_CLIENT, "The body came too slowly.") from None


def declared_size(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(Cause.TOO_LARGE, f"The body is larger than {limit:,} bytes.")


def decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        message = f"The request is not valid: {str(error)[:300]}."
        raise RequestError(Cause.INVALID, message, param=field[1] if field else None) from None
    except msgspec.DecodeError as error:
        problem = str(error).removeprefix("JSON is malformed: ")
        if "surrogate" not in problem and re.search(rb"\\u[dD][89abAB]..[^\\]", body[-16:]):
            problem = "a lone surrogate"  # this near the end, the parser blames truncation
    except UnicodeDecodeError:
        problem = "it is not UTF-8, or holds a lone surrogate"
    except RecursionError:
        problem = "it is nested too deeply"
    raise RequestError(Cause.MALFORMED, f"The body is not valid JSON: {problem}.")
