"""Embeddings are kept input by input, so that a document which has changed little costs little."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from headway.protocol.messages import Routing
from headway.service.cache.store import Cache, Use, digest
from headway.service.service import Outcome
from headway.tasks.encode.inputs import Item

Compute = Callable[[Sequence[Item]], Awaitable[Outcome]]


async def cached(
    cache: Cache, use: Use, route: Routing, items: Sequence[Item], options: object, compute: Compute
) -> tuple[Outcome, str]:
    """Also says how the cache did. It waits for work under way only in its own tier."""
    tenant, salt = route.tenant.name, digest(options)
    keys = [digest(salt, item) for item in items]
    missing, found = dict(zip(keys, items, strict=True)), dict[bytes, tuple[bytes, int]]()
    computed, last = 0, Outcome([], [])
    while missing:
        others = set()
        for key in missing if use.reads else ():
            if kept := cache.get(tenant, key):
                found[key] = kept
            elif coming := cache.underway.get((tenant, route.tier.name, key)):
                others.add(coming)
        if others:
            # Before its own work, so that no two requests can wait for each other.
            for done in (await asyncio.wait(others))[0]:
                found |= {key: kept for key, kept in done.result().items() if key in missing}
        missing = {key: item for key, item in missing.items() if key not in found}
        if missing and not others:
            with _announced(cache, route, [*missing] if use.reads else []) as results:
                last = await compute([*missing.values()])
                results |= zip(missing, zip(last.outputs, last.lengths, strict=True), strict=True)
            for key, kept in results.items() if use.writes else ():
                cache.put(tenant, key, kept, len(kept[0]))
            computed, missing, found = len(results), {}, found | results
    outputs, lengths = [found[key][0] for key in keys], [found[key][1] for key in keys]
    result = "miss" if computed == len(found) else "partial" if computed else "hit"
    return Outcome(outputs, lengths, last.tokenize_s, last.call), result if use.reads else "bypass"


@contextmanager
def _announced(
    cache: Cache, route: Routing, keys: list[bytes]
) -> Iterator[dict[bytes, tuple[bytes, int]]]:
    """If the work fails or is given up, those who waited get nothing, and do it themselves."""
    results: dict[bytes, tuple[bytes, int]] = {}
    names = [(route.tenant.name, route.tier.name, key) for key in keys]
    done = asyncio.get_running_loop().create_future()
    cache.underway |= dict.fromkeys(names, done)
    try:
        yield results
    finally:
        for name in names:
            del cache.underway[name]
        done.set_result(results)
