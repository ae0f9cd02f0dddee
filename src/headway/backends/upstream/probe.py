"""Finding out whether a server is there, and what it is."""

from contextlib import suppress
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Meta, Raw, Struct

from headway.backends.upstream import errors
from headway.backends.upstream.server import CONNECT_S, Dialect, Server, read
from headway.checkpoints.encoder import ModelKind

T = TypeVar("T")

TEI_TASKS: dict[str, ModelKind] = {"embedding": "embed", "reranker": "rerank"}
MAX_BYTES = 4 * 2**20


class Listed(Struct):
    id: str


class Listing(Struct):
    data: list[Listed]


class Info(Struct):
    """TEI's."""

    model_type: dict[str, Raw]
    max_client_batch_size: Annotated[int, Meta(ge=1)]


class Found(NamedTuple):
    dialect: Dialect
    task: ModelKind | None = None
    max_inputs: int | None = None


async def probe(server: Server, name: str, model: str | None) -> Found:
    """Raises a `Fault`, or else a time-out."""
    url, root = server.url, server.url.removesuffix("/v1")
    base = url if urlsplit(url).path else f"{url}/v1"
    listing = await _get(server, f"{base}/models", Listing)
    if listing is None and base != url:  # Infinity has no prefix
        listing = await _get(server, f"{url}/models", Listing)
        base = base if listing is None else url
    listed = [each.id for each in listing.data] if listing else []
    model = model or (listed[0] if len(listed) == 1 else name)
    if len(listed) <= 1 and (info := await _get(server, f"{root}/info", Info)):
        task = next(filter(None, map(TEI_TASKS.get, info.model_type)), None)
        return Found(Dialect(root, model, is_tei=True), task, info.max_client_batch_size)
    return Found(Dialect(base, model))


async def _get(server: Server, url: str, shape: type[T]) -> T | None:
    timeout = aiohttp.ClientTimeout(total=CONNECT_S)
    try:
        async with server.session.get(url, timeout=timeout, allow_redirects=False) as reply:
            body = await read(reply, MAX_BYTES, may_cut=True)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        raise errors.unreachable() from None
    # What is found as it comes up stands, so then a passing failure will not do.
    if reply.status in (502, 503, 504) or (reply.status in (429, 500) and not server.is_up):
        raise errors.unreachable()
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=shape)
    return None
