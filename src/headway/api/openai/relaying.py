"""Chat, completions and speech at an upstream. Only what is needed here is read."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Response
from msgspec import Meta, Raw, Struct, json

from headway.api.choosing import input_tokens
from headway.api.encoding import dumps
from headway.api.exchange import HttpContext
from headway.api.openai.answering import DONE
from headway.api.openai.errors import openai_error
from headway.api.openai.parameters import MAX_CHOICES
from headway.api.streams import EVENTS, Stream, event, listening_s
from headway.backends.upstream.backend import Upstream
from headway.backends.upstream.costs import LONGEST_PRICED, generation_size
from headway.errors import Cause, RequestError
from headway.service.relaying import Relay
from headway.tasks.generate.upstream import Generating, Speaking
from headway.tasks.speak.voices import MAX_INPUT_CHARS

KEPT_BACK = ("service_tier", "priority")  # urgency is decided here, and at OpenAI it has a price


class Generation(Struct):
    stream: bool | None = None
    stream_options: dict[str, Raw] | None = None
    prompt: Any = None
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    service_tier: str | None = None


class Speech(Struct):
    input: Annotated[str, Meta(max_length=MAX_INPUT_CHARS)]
    voice: Any = None
    service_tier: str | None = None


async def relay_generation(exchange: HttpContext, upstream: Upstream, path: str) -> Response:
    body, fields = await exchange.read(Generation), await _passed_on(exchange)
    prompts = body.prompt if isinstance(body.prompt, list) else []
    count = len(prompts) if prompts and not isinstance(prompts[0], int) else 1
    if count * max(body.n or 1, body.best_of or 1) > MAX_CHOICES:
        raise RequestError(Cause.INVALID, f"Prompts × n may be {MAX_CHOICES}.", param="n")
    exchange.route(upstream.name, body.service_tier)
    exchange.visit.record.stream = streams = bool(body.stream)
    options = body.stream_options or {}
    if streams:
        fields["stream_options"] = Raw(json.encode({**options, "include_usage": True}))
    wants_usage = bytes(options.get("include_usage", b"")) == b"true"
    tokens = input_tokens(fields)
    size = generation_size(tokens, max(body.max_completion_tokens or body.max_tokens or 0, 0))
    errand = Generating(path, upstream.name, streams, wants_usage)
    relay = Relay(exchange.visit, upstream, errand, fields, tokens, size)
    first = await _first(exchange, relay)
    if not streams:
        relay.close()
        exchange.note_times(relay.trip)
        return Response(first, media_type="application/json")
    timeout_s = exchange.gateway.config.server.send_timeout_s
    return Stream(EVENTS, first, _until_done(relay), relay.close, lambda: timeout_s)


async def relay_speech(exchange: HttpContext, upstream: Upstream) -> Response:
    body, fields = await exchange.read(Speech), await _passed_on(exchange)
    exchange.route(upstream.name, body.service_tier)
    exchange.visit.record.stream = True
    if isinstance(body.voice, str) and body.voice in upstream.config.voices:
        fields["voice"] = Raw(dumps(upstream.config.voices[body.voice]))
    tokens = input_tokens(fields)
    relay = Relay(exchange.visit, upstream, Speaking(), fields, tokens, min(tokens, LONGEST_PRICED))
    first = await _first(exchange, relay)
    timeout_s = exchange.gateway.config.server.send_timeout_s + listening_s(body.input)
    return Stream(relay.trip.media_type, first, relay.next, relay.close, lambda: timeout_s)


async def _passed_on(exchange: HttpContext) -> dict[str, Raw]:
    return {name: raw for name, raw in (await exchange.fields()).items() if name not in KEPT_BACK}


async def _first(exchange: HttpContext, relay: Relay) -> bytes:
    try:
        return await exchange.unless_hung_up(relay.next())
    except BaseException:
        relay.close()
        raise


def _until_done(relay: Relay) -> Callable[[], Awaitable[bytes]]:
    has_ended = False

    async def more() -> bytes:
        nonlocal has_ended
        if has_ended:
            return b""
        try:
            if events := await relay.next():
                return events
            last = DONE
        except RequestError as error:
            last = event(openai_error(error)[1]) + DONE
        has_ended = True
        return last

    return more
