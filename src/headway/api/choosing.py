"""Following a route to a model, and falling back from that to others."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial, wraps

from fastapi import Response
from msgspec import Raw, Struct

from headway.api.exchange import HttpContext
from headway.checkpoints.encoder import ModelKind
from headway.errors import Cause, RequestError
from headway.protocol.inputs import CHARS_PER_TOKEN
from headway.service import routing
from headway.tasks.speak import voices

Handler = Callable[[HttpContext], Awaitable[Response]]
Around = Callable[[Handler, HttpContext], Awaitable[Response]]

INPUTS = ("messages", "tools", "prompt", "input", "inputs", "query", "texts", "documents")
INLINE_FILE = re.compile(rb'"data:[\w.+/\\-]{1,80};base64,[\w+/=\\]*"')
WAITS = {Cause.OVERLOADED, Cause.QUEUE_TIMEOUT}
UNFIT = {Cause.PAST_CONTEXT, Cause.UNSUPPORTED, Cause.WRONG_MODEL, Cause.TOO_LARGE}
BROKEN = {Cause.UNAVAILABLE, Cause.MODEL_FAILED, Cause.UPSTREAM_FAILED, Cause.TIMEOUT}


class Asked(Struct):
    model: str | None = None
    service_tier: str | None = None


def offered(*tasks: ModelKind, around: Around | None = None) -> Callable[[Handler], Handler]:
    """The handler is called for one model after another, with `exchange.chosen` set."""

    def decorate(handler: Handler) -> Handler:
        @wraps(handler)
        async def choose(exchange: HttpContext) -> Response:
            exchange.chosen = None
            if exchange.catalog.is_plain or not (models := await _candidates(exchange, tasks)):
                return await handler(exchange)
            return await _in_turn(exchange, models, partial(around, handler) if around else handler)

        return choose

    return decorate


def input_tokens(fields: dict[str, Raw]) -> int:
    """An estimate, from the size of the JSON without its images."""
    texts = (INLINE_FILE.sub(b"", fields[name]) for name in INPUTS if name in fields)
    return sum(map(len, texts)) // CHARS_PER_TOKEN + 1


async def _candidates(exchange: HttpContext, tasks: Sequence[ModelKind]) -> list[str]:
    body, catalog = await exchange.read(Asked), exchange.catalog
    asked = exchange.asked(body.model)
    try:
        model = catalog.choose(voices.meant(catalog, asked) if "speak" in tasks else asked, tasks)
    except RequestError:
        return []  # the handler says why, unless it finds a model by its voice
    if model in catalog.routes:
        tokens = input_tokens(await exchange.fields())
        model = routing.follow(catalog, model, tasks, exchange.tier(body.service_tier), tokens)
    return [model, *routing.fallbacks(catalog, model, tasks)]


async def _in_turn(exchange: HttpContext, models: list[str], handler: Handler) -> Response:
    """If all fail, one that was left only for being slow is waited for after all."""
    visit, errors = exchange.visit, dict[str, RequestError]()
    for model in models:
        try:
            return await _try(exchange, model, handler, has_fallback=model != models[-1])
        except RequestError as error:
            # What a fallback finds wrong with a request, the model that was asked for may not.
            is_passed_on = error.cause in WAITS | UNFIT | BROKEN or error.param == "voice"
            is_passed_on |= bool(errors) and error.cause is Cause.INVALID
            if len(models) == 1 or visit.aborted or not is_passed_on:
                raise
            errors[model] = error
            visit.record.passed_over[model] = error.cause.name.lower()
            visit.start_over()
    if slow := next((model for model in models[:-1] if errors[model].cause in WAITS), None):
        del visit.record.passed_over[slow]
        return await _try(exchange, slow, handler, has_fallback=False)
    # What is worth trying again matters more than what never could have worked.
    telling = next((model for model in models if errors[model].cause in WAITS | BROKEN), models[0])
    del visit.record.passed_over[telling]
    exchange.name(telling, visit.record.task)
    raise errors[telling]


async def _try(
    exchange: HttpContext, model: str, handler: Handler, *, has_fallback: bool
) -> Response:
    exchange.chosen, exchange.visit.has_fallback = model, has_fallback
    exchange.visit.record.cache = None
    exchange.headers.pop("x-headway-cache", None)
    after_ms = exchange.catalog.configs[model].fallback_after_ms if has_fallback else None
    if after_ms is None:
        return await handler(exchange)
    try:
        async with asyncio.timeout(after_ms / 1000):
            return await handler(exchange)
    except TimeoutError:
        message = f"The model {model} gave nothing within {after_ms:,.0f} ms."
        raise RequestError(Cause.QUEUE_TIMEOUT, message, retry_after_ms=after_ms) from None
