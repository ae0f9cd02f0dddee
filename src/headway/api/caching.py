"""Whole answers that are kept: speech for the same request, and chat for a similar question."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from fastapi import Response
from msgspec import Raw, Struct, json

from headway.api.choosing import Asked, Handler
from headway.api.exchange import HttpContext
from headway.api.recording import Recording
from headway.api.streams import PART_BYTES, Stream, listening_s
from headway.checkpoints.encoder import ModelKind
from headway.protocol.inputs import Floats
from headway.service.cache import questions
from headway.service.cache.store import Cache, digest

MAX_SPEECH_CHARS = 4096  # OpenAI's limit; an answer is held whole until it ends
MAX_REQUEST_BYTES = 2**20
IRRELEVANT = {"model", "service_tier"}  # `user` is not: a tenant's users may be kept apart by it


class Kept(NamedTuple):
    model: str
    media_type: str
    body: bytes
    is_stream: bool
    vector: Floats | None  # of its question


class Conversation(Struct):
    messages: Any = None


class Spoken(Struct):
    input: Any = None


async def cached_speech(handler: Handler, exchange: HttpContext) -> Response:
    cache = exchange.gateway.caches.get(exchange.chosen or "")
    text = (await exchange.read(Spoken)).input if cache else None
    if not cache or not isinstance(text, str) or len(text) > MAX_SPEECH_CHARS:
        return await _uncached(handler, exchange, cache)
    lookup = _Lookup(exchange, cache, "speak", await _key(exchange), listening_s(text))
    return await lookup.answer(handler)


async def cached_chat(handler: Handler, exchange: HttpContext) -> Response:
    """Everything but the words of the last message must be the same."""
    cache = exchange.gateway.caches.get(exchange.chosen or "")
    judge = cache.config.embed_with if cache else None
    if not cache or not judge or exchange.body_size > MAX_REQUEST_BYTES:
        return await _uncached(handler, exchange, cache)
    match (await exchange.read(Conversation)).messages:
        case [*history, {"role": "user", "content": str(question), **rest}]:
            pass
        case [*history, {"role": "user", "content": [{"text": str(question)}], **rest}]:
            pass
        case _:
            return await _uncached(handler, exchange, cache)
    context = await _key(exchange, messages=Raw(json.encode([history, rest], order="sorted")))

    async def embed() -> Floats | None:
        return await questions.embed(
            exchange.gateway, exchange.catalog, exchange.caller, exchange.visit, judge, question
        )

    lookup = _Lookup(exchange, cache, "generate", digest(context, question))
    return await lookup.answer(handler, context, embed)


async def _uncached(handler: Handler, exchange: HttpContext, cache: Cache | None) -> Response:
    if cache:
        exchange.note_cache("bypass")
    return await handler(exchange)


async def _key(exchange: HttpContext, **instead: Raw) -> bytes:
    fields = await exchange.fields() | instead
    given = sorted((name, bytes(raw)) for name, raw in fields.items() if name not in IRRELEVANT)
    return digest(exchange.visit.record.route, given)


class _Lookup:
    def __init__(
        self,
        exchange: HttpContext,
        cache: Cache,
        task: ModelKind,
        key: bytes,
        listening_s: float = 0,
    ) -> None:
        self._exchange, self._cache, self._task, self._key = exchange, cache, task, key
        self._timeout_s = exchange.gateway.config.server.send_timeout_s + listening_s
        self._use, self._context = exchange.cache_use(), b""
        self._vector: Floats | None = None

    async def answer(
        self,
        handler: Handler,
        context: bytes = b"",
        embed: Callable[[], Awaitable[Floats | None]] | None = None,
    ) -> Response:
        exchange, cache, tenant = self._exchange, self._cache, self._exchange.tenant
        route = exchange.route(exchange.chosen or "", (await exchange.read(Asked)).service_tier)
        kept = cache.get(tenant, self._key) if self._use.reads else None
        if not kept and embed and any(self._use):
            self._context, self._vector = context, await exchange.unless_hung_up(embed())
            if self._use.reads and self._vector is not None:
                similar = questions.nearest(cache, tenant, context, self._vector)
                kept = cache.get(tenant, similar or self._key)
        name = (tenant, route.tier.name, self._key)
        while not kept and self._use.reads and (coming := cache.underway.get(name)):
            shared = await exchange.unless_hung_up(asyncio.shield(coming))
            if shared and shared[1].is_open:
                return self._hit(shared[0], shared[1].join(self._timeout_s))
            kept = cache.get(tenant, self._key)
        if kept:
            return self._hit(kept.model, self._replay(kept))
        exchange.note_cache("miss" if self._use.reads else "bypass")
        return await (self._make(handler, name) if self._use.writes else handler(exchange))

    async def _make(self, handler: Handler, name: Hashable) -> Response:
        def end(parts: list[bytes] | None) -> None:
            if underway.get(name) is coming:
                del underway[name]
            if parts and not visit.error:  # a stream of events tells of an error and ends
                self._keep(response, parts)

        underway, visit, shared = self._cache.underway, self._exchange.visit, None
        underway[name] = coming = asyncio.get_running_loop().create_future()
        try:
            response = await handler(self._exchange)
            if not isinstance(response, Stream):
                end([bytes(response.body)])
                return response
            shared = (visit.record.model, Recording(response, visit, end))
            return shared[1].join(self._timeout_s, is_owner=True)
        except BaseException:
            end(None)
            raise
        finally:
            coming.set_result(shared)

    def _keep(self, response: Response, parts: list[bytes]) -> None:
        exchange, vector, body = self._exchange, self._vector, b"".join(parts)
        model, is_stream = exchange.visit.record.model, isinstance(response, Stream)
        kept = Kept(model, response.media_type or "", body, is_stream, vector)
        size, group = len(body), None
        if vector is not None:
            size, group = size + vector.nbytes, self._context
        self._cache.put(exchange.tenant, self._key, kept, size, group)

    def _replay(self, kept: Kept) -> Response:
        if not kept.is_stream:
            return Response(kept.body, media_type=kept.media_type)
        starts = iter(range(PART_BYTES, len(kept.body) + PART_BYTES, PART_BYTES))

        async def more() -> bytes:
            start = next(starts)
            return kept.body[start : start + PART_BYTES]

        first = kept.body[:PART_BYTES]
        return Stream(kept.media_type, first, more, lambda: None, lambda: self._timeout_s)

    def _hit(self, model: str, response: Response) -> Response:
        self._exchange.name(model, self._task)
        self._exchange.note_cache("hit")
        self._exchange.visit.record.stream = isinstance(response, Stream)
        return response
