"""The way of a request to an upstream, and back."""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Raw

from headway.backends.upstream.backend import Upstream
from headway.backends.upstream.request import Errand, Order, Trip
from headway.errors import Cause, RequestError
from headway.protocol.inputs import CHARS_PER_TOKEN
from headway.service.context import RequestContext
from headway.service.service import Gateway, Outcome
from headway.tasks.encode.inputs import EncodeOptions, Item
from headway.tasks.encode.upstream import Embedding, Options, Ranking


def estimate(item: Item) -> int:
    """By bytes, since a character that takes more of them takes more tokens too."""
    if isinstance(item, list):
        return len(item)
    texts = [item] if isinstance(item, str) else item
    return sum(len(text.encode()) for text in texts) // CHARS_PER_TOKEN + 2


async def embed(
    gateway: Gateway,
    visit: RequestContext,
    upstream: Upstream,
    options: Options,
    items: Sequence[Item],
    reading: EncodeOptions,
) -> Outcome:
    gateway.check(items)
    if (reading.prompt_name or reading.keep_end) and not upstream.is_tei:
        param = "prompt_name" if reading.prompt_name else "truncation_direction"
        message = f"The upstream of {upstream.name} is not TEI, and has no {param}."
        raise RequestError(Cause.UNSUPPORTED, message, param=param)
    if any(isinstance(item, list) for item in items):
        read = partial(gateway.id_readers[upstream.name].read, reading=reading)
        items = await gateway.in_turns(visit.route.tenant, lambda some: [*read(some)], items)
    if (prompt := upstream.config.default_prompt) and not reading.prompt_name:
        items = [prompt + item if isinstance(item, str) else item for item in items]
    errands = {has_ids: Embedding(options, has_ids) for has_ids in (False, True)}
    own = [errands[isinstance(item, list)] for item in items]
    return await _encode(visit, upstream, own, items, list(map(estimate, items)))


async def rerank(
    gateway: Gateway,
    visit: RequestContext,
    upstream: Upstream,
    options: Options,
    query: str,
    texts: Sequence[str],
) -> Outcome:
    gateway.check([(query, text) for text in texts])
    query_tokens = estimate(query)
    lengths = [query_tokens + estimate(text) for text in texts]
    return await _encode(visit, upstream, [Ranking(options, query)] * len(texts), texts, lengths)


class Relay:
    """A request that goes whole. It starts at once, and must be closed."""

    def __init__(
        self,
        visit: RequestContext,
        upstream: Upstream,
        errand: Errand,
        fields: Mapping[str, Raw],
        tokens: int,
        size: int,
    ) -> None:
        self._visit, self.is_done = visit, False
        self.trip = _submit(visit, upstream, [errand], [fields], [tokens], [size])

    async def next(self) -> bytes:
        """What has come since it was last asked. Nothing, once all has."""
        if self.is_done:
            return b""
        visit, outputs = self._visit, [output for _, output in await self._visit.take(self.trip)]
        self.is_done, usage = self.trip.is_finished, self.trip.usage
        visit.correct(usage.lengths)
        visit.record.cached_tokens = usage.cached_tokens
        if (tokens := usage.output_tokens - visit.record.output_tokens) > 0:
            visit.note_tokens(tokens, 1, self.trip.ended)
        visit.note_output(self.trip.ended)
        return b"".join(outputs)

    def close(self) -> None:
        self._visit.release(self.trip)


async def _encode(
    visit: RequestContext,
    upstream: Upstream,
    errands: Sequence[Errand],
    items: Sequence[Item],
    lengths: list[int],
) -> Outcome:
    trip = _submit(visit, upstream, errands, items, lengths, lengths)
    try:
        outputs = [output for _, output in sorted(await visit.take(trip))]
    finally:
        visit.release(trip)
    visit.correct(trip.usage.lengths)
    visit.note_output(trip.ended)
    return Outcome(outputs, trip.usage.lengths, 0, trip)


def _submit(
    visit: RequestContext,
    upstream: Upstream,
    errands: Sequence[Errand],
    items: Sequence[object],
    lengths: list[int],
    sizes: list[int],
) -> Trip:
    visit.charge(lengths)
    record = visit.record
    trace = {"traceparent": record.traceparent} if record.traceparent else {}
    order = Order(visit.route, errands, items, lengths, sizes, visit.has_fallback)
    trip = upstream.queue.submit(order, {"x-request-id": record.id, **trace})
    visit.follow(trip)
    return trip
