"""`/v1/audio/speech`, and the list of voices."""

from base64 import b64encode
from collections.abc import AsyncIterator
from functools import partial
from time import monotonic
from typing import Any, Literal

from msgspec import Struct

from headway.api.call import ApiCall, ResponseBody, StreamedBody
from headway.api.openai.errors import openai_error
from headway.api.serialize import EVENTS, dumps, event
from headway.errors import RequestError
from headway.service.request import OutputStream, upstream_only_if_refused
from headway.tasks.speak import voices
from headway.tasks.speak.request import AudioChunk, AudioFormat, SpeechParams, Speed, Synthesize

AUDIO_TOKEN_MS = 20
CHARS_PER_S, MAX_GRACE_S = 10, 600  # for an upstream's audio, whose length is unknown
MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}  # the others are named for their format


class CustomVoice(Struct):
    id: str


class RelayedSpeech(Struct):
    """The fields that must be valid even for an upstream, which may accept more than we do."""

    input: str
    model: str | None = None
    voice: Any = None
    service_tier: str | None = None


class SpeechRequest(RelayedSpeech):
    voice: str | CustomVoice | None = None
    response_format: AudioFormat | None = None
    speed: Speed | None = None
    stream_format: Literal["audio", "sse"] | None = None
    instructions: str | None = None  # no effect, as with tts-1; some clients always send them


async def create_speech(call: ApiCall) -> ResponseBody:
    """Speaks a text. The audio is streamed as it is made."""

    def parse() -> SpeechParams:
        body = call.body.parse(SpeechRequest)
        voice = body.voice.id if isinstance(body.voice, CustomVoice) else body.voice
        return SpeechParams(voice, body.response_format or "mp3", body.speed or 1)

    body, call.context.record.stream = await call.parse(RelayedSpeech), True
    voice = body.voice if isinstance(body.voice, str) else None
    params = await call.read(partial(upstream_only_if_refused, parse))
    request = Synthesize(body.input, voice, params, model=body.model)
    audio = _AudioStream(stream := await call.run(request))
    if media_type := stream.first.media_type:
        grace_s = min(len(body.input) / CHARS_PER_S, MAX_GRACE_S)
        on_error = _error_event if EVENTS.startswith(media_type) else None
        return StreamedBody(media_type, audio.raw(), on_error, lambda: grace_s)
    if call.body.get("stream_format") == "sse":
        return StreamedBody(EVENTS, audio.events(), _error_event, audio.unplayed_s)
    format_ = call.body.get("response_format") or "mp3"
    media_type = MEDIA_TYPES.get(format_, f"audio/{format_}")
    return StreamedBody(media_type, audio.raw(), None, audio.unplayed_s)


async def list_voices(call: ApiCall) -> ResponseBody:
    """Lists the names that `voice` may take, beside OpenAI's own."""
    listed = [
        {"id": name, "name": name, "model": model, "language": language}
        for name, model, language in voices.listed(call.context.catalog)
    ]
    return dumps({"voices": listed})


class _AudioStream:
    def __init__(self, chunks: OutputStream[AudioChunk]) -> None:
        self._chunks, self._plays_until = chunks, 0.0
        self._input_tokens, self._duration_ms = 0, 0.0

    def unplayed_s(self) -> float:
        """A listener need not read while it has audio to play."""
        return max(self._plays_until - monotonic(), 0)

    async def raw(self) -> AsyncIterator[bytes]:
        async for chunk in self._chunks:
            self._plays_until = max(self._plays_until, monotonic()) + chunk.duration_ms / 1000
            self._input_tokens = chunk.input_tokens
            self._duration_ms += chunk.duration_ms
            yield chunk.data

    async def events(self) -> AsyncIterator[bytes]:
        async for data in self.raw():
            if data:
                yield event({"type": "speech.audio.delta", "audio": b64encode(data).decode()})
        read, spoken = self._input_tokens, round(self._duration_ms / AUDIO_TOKEN_MS)
        usage = {"input_tokens": read, "output_tokens": spoken, "total_tokens": read + spoken}
        yield event({"type": "speech.audio.done", "usage": usage})


def _error_event(error: RequestError) -> bytes:
    return event({"type": "error", **openai_error(error)[1]})
