"""Generating and speaking at an upstream. A request goes whole, and its answer is passed on."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, ClassVar

import aiohttp
import msgspec
from msgspec import Raw, Struct

from headway.backends.upstream import errors
from headway.backends.upstream.request import Part, Trip
from headway.backends.upstream.server import Server, read
from headway.checkpoints.encoder import ModelKind
from headway.tasks.encode.upstream import Tokens, decoded, joined

MAX_EVENT_BYTES = 16 * 2**20
AUDIO = re.compile(r"audio/[\w.+-]+|application/(octet-stream|ogg)|text/event-stream", re.ASCII)


class Details(Struct):
    cached_tokens: Tokens | None = None


class Counts(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: Details | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or Details()).cached_tokens or 0


class Choice(Struct):
    finish_reason: Any = None
    text: Any = None
    delta: dict[str, Any] | None = None

    @property
    def has_token(self) -> bool:
        return bool(self.text or any(v for key, v in (self.delta or {}).items() if key != "role"))


class Answer(Struct):
    """What is read of an answer, or of one of its events."""

    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: Any = None
    object: Any = None


@dataclass(frozen=True)
class Generating:
    path: str
    name: str  # of the model, as its answers should give it
    streams: bool
    wants_usage: bool  # of a stream; it is always asked for, since limits need it
    task: ClassVar[ModelKind] = "generate"

    async def run(
        self, server: Server, parts: Sequence[Part], headers: Mapping[str, str]
    ) -> list[bytes]:
        [part] = parts
        body = joined(part.item, {"model": server.dialect.model})
        async with server.post(self.path, body, headers) as reply:
            if self.streams:
                await self._pass_on(reply, part.trip)
                return [b""]
            whole = await read(reply)
        if not _read(whole, part.trip).choices:
            raise errors.malformed("it has no choices")
        return [self._renamed(whole)]

    async def _pass_on(self, reply: aiohttp.ClientResponse, trip: Trip) -> None:
        """An opening event waits for a token, so that until then another model could answer."""
        held: list[bytes] = []
        is_finished = False
        async with aclosing(_events(reply)) as events:
            async for data in events:
                if data == b"[DONE]":
                    is_finished = is_finished or trip.has_output
                    await read(reply, 0, may_cut=True)  # so that the connection is kept
                    break
                answer = _read(data, trip)
                choices = answer.choices or []
                tokens = sum(choice.has_token for choice in choices)
                trip.usage.output_tokens += 0 if answer.usage else tokens
                is_finished = is_finished or any(choice.finish_reason for choice in choices)
                if choices or self.wants_usage or not answer.usage:
                    held.append(b"data: %b\n\n" % self._renamed(data))
                if held and (tokens or is_finished or trip.has_output or len(held) > 1):
                    await trip.give(b"".join(held))
                    held.clear()
        if not is_finished:
            raise errors.failed("broke off its answer")

    def _renamed(self, data: bytes) -> bytes:
        return msgspec.json.encode({**decoded(data, dict[str, Raw]), "model": self.name})


@dataclass(frozen=True)
class Speaking:
    task: ClassVar[ModelKind] = "speak"

    async def run(
        self, server: Server, parts: Sequence[Part], headers: Mapping[str, str]
    ) -> list[bytes]:
        [part] = parts
        body = joined(part.item, {"model": server.dialect.model})
        async with server.post("/audio/speech", body, headers) as reply:
            if not AUDIO.fullmatch(reply.content_type):
                raise errors.malformed("it is not audio")
            part.trip.media_type = reply.content_type
            async for chunk in reply.content.iter_any():
                await part.trip.give(chunk)
        if not part.trip.has_output:
            raise errors.malformed("it is empty")
        return [b""]


def _read(data: bytes, trip: Trip) -> Answer:
    answer = decoded(data, Answer)
    if answer.error or answer.object == "error":
        raise errors.of_event(data)
    if counts := answer.usage:
        usage = trip.usage
        usage.lengths = [counts.prompt_tokens or usage.lengths[0]]
        usage.output_tokens = counts.completion_tokens or usage.output_tokens
        usage.cached_tokens = counts.cached_tokens
    return answer


async def _events(reply: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event."""
    rest, data, size = bytearray(), [], 0
    async for chunk in reply.content.iter_any():
        rest += chunk
        if size + len(rest) > MAX_EVENT_BYTES:
            raise errors.malformed(f"an event is larger than {MAX_EVENT_BYTES:,} bytes")
        if b"\n" not in chunk:
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
                size += len(line)
            elif line.startswith(b"error:"):  # older llama.cpp
                raise errors.of_event(bytes(line[6:]))
            elif not line.strip() and data:
                if whole := b" ".join(data).strip():
                    yield whole
                data, size = [], 0
