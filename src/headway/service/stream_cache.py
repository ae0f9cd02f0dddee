"""Caches complete outputs: speech for an equal request, and chat for a similar question."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from headway.protocol.inputs import Floats
from headway.service.broadcast import Broadcast
from headway.service.cache import Cache
from headway.service.context import RequestContext
from headway.service.model import Model
from headway.service.request import CacheKey, ItemT, OutputStream, ServiceRequest, StreamRequest

MAX_COMPARED = 1000  # the newest questions that have the same history and parameters


class CachedStream(NamedTuple):
    model: Model | None
    items: list[Any]
    vector: Floats | None  # of its question


async def cached_stream(
    cache: Cache,
    request: StreamRequest[Any, ItemT],
    model: Model,
    context: RequestContext,
    embed: Callable[[ServiceRequest[Any, Any]], Awaitable[Floats | None]],
) -> OutputStream[ItemT]:
    """Replays a cached stream, joins one that is in flight, or runs the request and caches it."""
    policy, tenant = context.cache_policy, context.record.tenant
    key = request.cache_key(cache.config, context.catalog) if any(policy) else None
    if key is None:
        context.record.cache = "bypass"
        return await request.run(model, context)
    cached, vector = cache.get(tenant, key.exact) if policy.reads else None, None
    if not cached and key.question:
        vector = await embed(key.question)
        if policy.reads and vector is not None:
            cached = cache.get(tenant, _most_similar(cache, tenant, key, vector))
    name = (tenant, context.record.tier, key.exact)
    while not cached and policy.reads and (pending := cache.in_flight.get(name)):
        shared: Broadcast[ItemT] | None = await asyncio.shield(pending)
        if shared and shared.is_open:
            _count_hit(context, shared.model)
            return shared.subscribe(context)
        cached = cache.get(tenant, key.exact)
    if cached:
        _count_hit(context, cached.model)
        return OutputStream(cached.items[0], _replay(cached.items))
    context.record.cache = "miss" if policy.reads else "bypass"
    if not policy.writes:
        return await request.run(model, context)

    def on_end(items: list[ItemT] | None) -> None:
        if cache.in_flight.get(name) is started:
            del cache.in_flight[name]
        if items:
            size = sum(item.size for item in items) + (0 if vector is None else vector.nbytes)
            group = None if vector is None else key.group
            cache.put(tenant, key.exact, CachedStream(context.model, items, vector), size, group)

    cache.in_flight[name] = started = asyncio.get_running_loop().create_future()
    broadcast = None
    try:
        stream = await request.run(model, context)
        if stream.rest is None:
            on_end([stream.first])
            return stream
        broadcast = Broadcast(stream.first, stream.rest, context, on_end)
        return broadcast.subscribe(context)
    except BaseException:
        on_end(None)
        raise
    finally:
        started.set_result(broadcast)


def _most_similar(cache: Cache, tenant: str, key: CacheKey, vector: Floats) -> bytes:
    """The key of the nearest question, or the request's own if none is within the threshold."""
    newest = islice(cache.group(tenant, key.group or b""), MAX_COMPARED)
    entries = [entry for entry in newest if entry.value.vector.shape == vector.shape]
    if not entries:
        return key.exact
    cosines = np.array([entry.value.vector for entry in entries]) @ vector
    is_similar = cosines.max() >= (cache.config.threshold or 1)
    return entries[int(cosines.argmax())].key if is_similar else key.exact


def _count_hit(context: RequestContext, model: Model | None) -> None:
    if model:  # a voice's name may have led to another model
        context.use(model)
    context.record.cache = "hit"
    context.count_output(monotonic())


async def _replay(items: list[ItemT]) -> AsyncIterator[ItemT]:
    for item in items[1:]:
        yield item
        await asyncio.sleep(0)  # a long replay must not hold up other requests
