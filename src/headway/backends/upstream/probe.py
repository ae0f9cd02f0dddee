"""Probes an upstream server for its health, its API and its model."""

from contextlib import suppress
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Meta, Raw, Struct

from headway.backends.upstream import errors
from headway.backends.upstream.server import CONNECT_S, UpstreamApi, UpstreamServer, read
from headway.checkpoints.encoder import ModelKind

T = TypeVar("T")

TEI_TASKS: dict[str, ModelKind] = {"embedding": "embed", "reranker": "rerank"}
MAX_BYTES = 4 * 2**20


class ListedModel(Struct):
    id: str


class ModelList(Struct):
    data: list[ListedModel]


class TeiInfo(Struct):
    model_type: dict[str, Raw]
    max_client_batch_size: Annotated[int, Meta(ge=1)]


class ProbeResult(NamedTuple):
    api: UpstreamApi
    kind: ModelKind | None = None
    max_inputs: int | None = None


async def probe(server: UpstreamServer, name: str, model: str | None) -> ProbeResult:
    """Raises `UpstreamError` or `TimeoutError` if the server does not answer."""
    url, root = server.url, server.url.removesuffix("/v1")
    base = url if urlsplit(url).path else f"{url}/v1"
    listing = await _get(server, f"{base}/models", ModelList)
    if listing is None and base != url:  # Infinity has no prefix
        listing = await _get(server, f"{url}/models", ModelList)
        base = base if listing is None else url
    listed = [each.id for each in listing.data] if listing else []
    model = model or (listed[0] if len(listed) == 1 else name)
    if len(listed) <= 1 and (info := await _get(server, f"{root}/info", TeiInfo)):
        task = next(filter(None, map(TEI_TASKS.get, info.model_type)), None)
        return ProbeResult(UpstreamApi(root, model, is_tei=True), task, info.max_client_batch_size)
    return ProbeResult(UpstreamApi(base, model))


async def _get(server: UpstreamServer, url: str, shape: type[T]) -> T | None:
    timeout = aiohttp.ClientTimeout(total=CONNECT_S)
    try:
        async with server.session.get(url, timeout=timeout, allow_redirects=False) as response:
            body = await read(response, MAX_BYTES, truncate=True)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        raise errors.unreachable() from None
    # The first probe fixes the server's API, so a transient error must not count as an answer.
    if response.status in (502, 503, 504) or (response.status in (429, 500) and not server.is_up):
        raise errors.unreachable()
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=shape)
    return None
