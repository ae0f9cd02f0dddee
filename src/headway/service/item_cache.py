"""Caches embeddings input by input, so that a document with few changes costs little."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from headway.service.cache import Cache, digest
from headway.service.context import RequestContext

T = TypeVar("T")
Vector = tuple[bytes, int]  # a model's output for one input, and that input's tokens


def cached_items(
    context: RequestContext,
    items: Sequence[T],
    options: object,
    compute: Callable[[Sequence[T]], Awaitable[Sequence[Vector]]],
    is_large: bool,
) -> Awaitable[Sequence[Vector]]:
    """Computes only the inputs that are neither cached nor in flight in the same tier."""
    if (cache := context.cache) is None:
        return compute(items)
    return _look_up(cache, context, items, options, compute, is_large)


async def _look_up(
    cache: Cache,
    context: RequestContext,
    items: Sequence[T],
    options: object,
    compute: Callable[[Sequence[T]], Awaitable[Sequence[Vector]]],
    is_large: bool,
) -> Sequence[Vector]:
    policy, tenant, tier = context.cache_policy, context.record.tenant, context.record.tier
    salt = digest(options)
    keys = await context.in_thread(lambda: [digest(salt, item) for item in items], is_large)
    missing, found, computed = dict(zip(keys, items, strict=True)), dict[bytes, Vector](), 0
    while missing:
        others = set()
        for key in missing if policy.reads else ():
            if vector := cache.get(tenant, key):
                found[key] = vector
            elif pending := cache.in_flight.get((tenant, tier, key)):
                others.add(pending)
        if others:
            # Waits before starting its own work, so that no two requests wait for each other.
            for done in (await asyncio.wait(others))[0]:
                found |= {key: vector for key, vector in done.result().items() if key in missing}
        missing = {key: item for key, item in missing.items() if key not in found}
        if missing and not others:
            names = [(tenant, tier, key) for key in missing if policy.reads]
            with _in_flight(cache, names) as results:
                results |= zip(missing, await compute([*missing.values()]), strict=True)
            for key, vector in results.items() if policy.writes else ():
                cache.put(tenant, key, vector, len(vector[0]))
            computed, missing, found = len(results), {}, found | results
    result = "miss" if computed == len(found) else "partial" if computed else "hit"
    context.record.cache = result if policy.reads else "bypass"
    if not computed:
        context.count_output(monotonic())
    return [found[key] for key in keys]


@contextmanager
def _in_flight(cache: Cache, names: list[tuple[str, str, bytes]]) -> Iterator[dict[bytes, Vector]]:
    """If the work fails or is cancelled, the requests that waited for it do it themselves."""
    results: dict[bytes, Vector] = {}
    done = asyncio.get_running_loop().create_future()
    cache.in_flight |= dict.fromkeys(names, done)
    try:
        yield results
    finally:
        for name in names:
            del cache.in_flight[name]
        done.set_result(results)
