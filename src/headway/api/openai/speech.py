"""`/v1/audio/speech`, and the list of voices."""

from base64 import b64encode
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import Response
from msgspec import Meta, Struct

from headway.api.caching import cached_speech
from headway.api.choosing import offered
from headway.api.encoding import json_response
from headway.api.exchange import HttpContext
from headway.api.openai.errors import openai_error
from headway.api.openai.relaying import relay_speech
from headway.api.streams import EVENTS, Stream, event
from headway.errors import Cause, RequestError
from headway.tasks.speak import voices
from headway.tasks.speak.voices import MAX_INPUT_CHARS

if TYPE_CHECKING:
    from headway.tasks.speak.synthesis import Speech

AUDIO_TOKEN_MS = 20
MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


class CustomVoice(Struct):
    id: str


class SpeechRequest(Struct):
    input: str
    model: str | None = None
    voice: str | CustomVoice | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    stream_format: Literal["audio", "sse"] | None = None
    instructions: str | None = None  # as with tts-1, they have no effect; some clients always send
    service_tier: str | None = None


@offered("speak", around=cached_speech)
async def create_speech(exchange: HttpContext) -> Response:
    """Speaks a text. The audio is sent as it is made."""
    if upstream := exchange.upstream("speak"):
        return await relay_speech(exchange, upstream)
    body = await exchange.read(SpeechRequest)
    voice = body.voice.id if isinstance(body.voice, CustomVoice) else body.voice
    model, speaker = exchange.voice(body.model, voice)
    if len(body.input) > MAX_INPUT_CHARS:
        message = f"The input has {len(body.input):,} characters; it may have {MAX_INPUT_CHARS:,}."
        raise RequestError(Cause.INVALID, message, param="input")

    from headway.tasks.speak.synthesis import Delivery, Speech

    exchange.route(model.name, body.service_tier)
    exchange.visit.record.stream = True
    kind = body.response_format or "mp3"
    delivery = Delivery(speaker, body.speed or 1, kind)
    speech = Speech(exchange.gateway, model, exchange.visit, body.input, delivery)
    try:
        # The status waits for the first audio, so that a refusal is still a 429.
        first = await exchange.unless_hung_up(speech.next())
    except BaseException:
        speech.close()
        raise

    def patience_s() -> float:
        """A listener need not read while it has something to play."""
        return exchange.gateway.config.server.send_timeout_s + speech.lead_s

    if body.stream_format == "sse":
        return Stream(EVENTS, _delta(first), _Events(speech).more, speech.close, patience_s)
    return Stream(MEDIA_TYPES[kind], first, speech.next, speech.close, patience_s)


async def list_voices(exchange: HttpContext) -> Response:
    """Lists the names that `voice` may take, beside OpenAI's own."""
    listed = [
        {"id": name, "name": name, "model": model.name, "language": model.spec.language}
        for name, model in voices.listed(exchange.catalog)
    ]
    return json_response({"voices": listed})


class _Events:
    def __init__(self, speech: "Speech") -> None:
        self._speech, self._ended = speech, False

    async def more(self) -> bytes:
        if self._ended:
            return b""
        try:
            if audio := await self._speech.next():
                return _delta(audio)
        except RequestError as error:
            self._ended = True
            return event({"type": "error", **openai_error(error)[1]})
        self._ended = True
        read, spoken = self._speech.phonemes, round(self._speech.sent_ms / AUDIO_TOKEN_MS)
        usage = {"input_tokens": read, "output_tokens": spoken, "total_tokens": read + spoken}
        return event({"type": "speech.audio.done", "usage": usage})


def _delta(audio: bytes) -> bytes:
    return event({"type": "speech.audio.delta", "audio": b64encode(audio).decode()})
