"""Running an encoder for a route, wherever it runs and whatever is cached."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import NamedTuple, Protocol

from headway.api.exchange import HttpContext, whole_ms
from headway.errors import Cause, RequestError
from headway.protocol.inputs import Floats
from headway.service import relaying
from headway.service.cache.vectors import Compute, cached
from headway.service.models import Model
from headway.service.service import Outcome
from headway.tasks.encode.inputs import EncodeOptions, Item, length_of
from headway.tasks.encode.outputs import (
    best_first,
    checked_dimensions,
    logits,
    normalizes,
    probabilities,
    vectors,
)
from headway.tasks.encode.upstream import Options

# Any other field of a request goes on to an upstream, and is merged only with its like.
READ_HERE = {
    *("model", "user", "service_tier", "input", "inputs", "encoding_format"),
    *("query", "texts", "documents", "top_n", "return_documents", "return_text", "rank_fields"),
}
MAX_OPTIONS_BYTES = 65_536  # they go with every call that a request is divided into


class Embedding(Protocol):
    model: str | None
    dimensions: int | None


class Ranking(Protocol):
    model: str | None
    query: str
    raw_scores: bool | None


class Embedded(NamedTuple):
    model: str
    rows: Floats
    tokens: int


class Ranked(NamedTuple):
    model: str
    scores: Floats
    order: list[int]  # best first
    tokens: int


async def run(
    exchange: HttpContext,
    model: Model,
    items: Sequence[Item],
    reading: EncodeOptions,
    service_tier: str | None = None,
) -> Outcome:
    exchange.route(model.name, service_tier)
    compute = partial(exchange.gateway.run, exchange.visit, model, reading=reading)
    outcome = await _through_cache(exchange, items, astuple(reading), compute)
    is_cpu = model.loaded.device.startswith("cpu")
    exchange.headers["x-compute-type"] = "cpu" if is_cpu else "gpu+optimized"
    if outcome.call:
        exchange.headers["x-headway-device-time"] = f"{outcome.call.device_ms:.2f}"
        if not exchange.gateway.config.tenants:  # it tells of the lengths of others' inputs
            exchange.headers["x-headway-padding-tokens"] = str(outcome.call.padding)
    return outcome


async def embed(
    exchange: HttpContext,
    body: Embedding,
    items: Sequence[Item],
    reading: EncodeOptions,
    normalize: bool | None,
    service_tier: str | None = None,
) -> Embedded:
    upstream, asked = exchange.upstream("embed"), body.dimensions
    if upstream is None:
        model = exchange.model(body.model, "embed")
        dimensions = checked_dimensions(model, asked)
        outcome = await run(exchange, model, items, reading, service_tier)
        if normalize is None:
            normalize = normalizes(model, is_cut=asked is not None)
        rows = vectors(outcome.outputs, dimensions, normalize=normalize)
        return Embedded(model.name, rows, outcome.tokens)
    if asked is not None and asked < 1:
        raise RequestError(Cause.INVALID, "dimensions must be at least 1.", param="dimensions")
    exchange.route(upstream.name, service_tier)
    options = await _options(exchange)
    compute = partial(
        relaying.embed, exchange.gateway, exchange.visit, upstream, options, reading=reading
    )
    outcome = await _through_cache(exchange, items, (options, reading.own_ids), compute)
    width, *others = {len(output) // 4 for output in outcome.outputs}
    if others:
        message = f"The upstream of {upstream.name} gave vectors of different lengths."
        raise RequestError(Cause.UPSTREAM_FAILED, message)
    if asked and asked > width:
        message = f"dimensions must be from 1 to {width} for this model."
        raise RequestError(Cause.INVALID, message, param="dimensions")
    normalize = upstream.config.normalize if normalize is None else normalize
    if normalize is None:  # some servers ignore `dimensions`
        normalize = (asked or width) < width
    rows = vectors(outcome.outputs, asked or width, normalize=normalize)
    return Embedded(upstream.name, rows, outcome.tokens)


async def rerank(
    exchange: HttpContext, body: Ranking, texts: list[str], reading: EncodeOptions
) -> Ranked:
    if upstream := exchange.upstream("rerank"):
        name, options = exchange.route(upstream.name, None).model, await _options(exchange)
        outcome = await exchange.unless_hung_up(
            relaying.rerank(exchange.gateway, exchange.visit, upstream, options, body.query, texts)
        )
        _note(exchange, [body.query, *texts], outcome)
    else:
        model = exchange.model(body.model, "rerank")
        pairs = [(body.query, text) for text in texts]
        name, outcome = model.name, await run(exchange, model, pairs, reading)
    raw = logits(outcome.outputs)
    scores = raw if upstream or body.raw_scores else probabilities(raw, exclusive=False)
    return Ranked(name, scores[:, 0], best_first(raw[:, 0]), outcome.tokens)


async def _through_cache(
    exchange: HttpContext, items: Sequence[Item], options: object, compute: Compute
) -> Outcome:
    route = exchange.visit.route
    cache = exchange.gateway.caches.get(route.model)
    if cache is None:
        outcome = await exchange.unless_hung_up(compute(items))
    else:
        exchange.gateway.check(items)
        outcome, result = await exchange.unless_hung_up(
            cached(cache, exchange.cache_use(), route, items, options, compute)
        )
        exchange.note_cache(result)
    _note(exchange, items, outcome)
    return outcome


def _note(exchange: HttpContext, items: Sequence[Item], outcome: Outcome) -> None:
    if outcome.call:
        exchange.note_times(outcome.call)
    exchange.headers |= {
        "x-compute-characters": str(sum(map(length_of, items))),
        "x-compute-tokens": str(outcome.tokens),
        "x-tokenization-time": whole_ms(outcome.tokenize_s),
    }


async def _options(exchange: HttpContext) -> Options:
    given = [
        (name, raw) for name, raw in (await exchange.fields()).items() if name not in READ_HERE
    ]
    if sum(len(name) + len(raw) for name, raw in given) > MAX_OPTIONS_BYTES:
        message = f"The fields beside the inputs may hold {MAX_OPTIONS_BYTES:,} bytes."
        raise RequestError(Cause.INVALID, message)
    return tuple(sorted((name, bytes(raw)) for name, raw in given if bytes(raw) != b"null"))
