"""Answering a request to generate, whole or as a stream."""

import secrets
import time
from collections import defaultdict
from typing import Protocol

from fastapi import Response

from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.openai.errors import openai_error
from headway.api.openai.parameters import Parameters
from headway.api.streams import EVENTS, Stream, event
from headway.errors import RequestError
from headway.service.generation import Generation
from headway.tasks.generate.output_processor import Delta

Json = dict[str, object]
DONE = b"data: [DONE]\n\n"


class Wording(Protocol):
    """How a route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, deltas: list[Delta]) -> Json: ...
    def chunks(self, delta: Delta) -> list[Json]: ...


async def answer(
    exchange: HttpContext, model: str, body: Parameters, generation: Generation, wording: Wording
) -> Response:
    exchange.visit.record.stream = bool(body.stream)
    head = {
        "id": f"{wording.id_prefix}-{secrets.token_hex(12)}",
        "object": wording.chunk_object if body.stream else wording.whole_object,
        "created": int(time.time()),
        "model": model,
    }
    try:
        if not body.stream:
            return await exchange.unless_hung_up(_whole(exchange, head, generation, wording))
        # The status waits for the first token, so that a refusal is still a 429.
        deltas = await exchange.unless_hung_up(generation.next())
    except BaseException:
        generation.close()
        raise
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    events = _Events(head | ({"usage": None} if with_usage else {}), generation, wording)
    timeout_s = exchange.gateway.config.server.send_timeout_s
    return Stream(EVENTS, events.of(deltas), events.more, generation.close, lambda: timeout_s)


async def _whole(
    exchange: HttpContext, head: Json, generation: Generation, wording: Wording
) -> Response:
    by_choice = defaultdict(list)
    while deltas := await generation.next():
        for delta in deltas:
            by_choice[delta.index].append(delta)
    generation.close()
    exchange.note_times(generation.call)
    choices = await json_array(wording.whole(by_choice[index]) for index in sorted(by_choice))
    return json_response(head | {"choices": choices, "usage": _usage(generation)})


class _Events:
    def __init__(self, head: Json, generation: Generation, wording: Wording) -> None:
        self._head, self._generation, self._wording = head, generation, wording
        self._ended = False

    def of(self, deltas: list[Delta]) -> bytes:
        chunks = [chunk for delta in deltas for chunk in self._wording.chunks(delta)]
        return b"".join([event(self._head | {"choices": [chunk]}) for chunk in chunks])

    async def more(self) -> bytes:
        if self._ended:
            return b""
        try:
            while deltas := await self._generation.next():
                if events := self.of(deltas):
                    return events
        except RequestError as error:
            self._ended = True
            return event(openai_error(error)[1]) + DONE
        self._ended = True
        if "usage" not in self._head:
            return DONE
        return event(self._head | {"choices": [], "usage": _usage(self._generation)}) + DONE


def _usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
