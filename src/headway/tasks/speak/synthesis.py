"""The way of a request from its text to its audio."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

import numpy as np

from headway.backends.handle import RequestHandle
from headway.errors import Cause, RequestError, overloaded
from headway.protocol.inputs import Floats
from headway.protocol.speech import MAX_IDS, AudioWindow, Sentence, decode_window
from headway.scheduling.admission import queue_timeout_ms
from headway.service.context import RequestContext
from headway.service.models import Speaker
from headway.service.service import Gateway
from headway.tasks.speak.audio import Encoder
from headway.tasks.speak.loudness import Loudness

MAX_OPEN, MAX_OPEN_FOR_TENANT = 4096, 1024  # each holds its text and a few sentences of audio
IDS_PER_CHAR, CHARS_PER_DIGIT = 2, 6
FEWEST_IDS = 160  # no hurry divides a sentence of about 80 characters
SLACK_USED = 0.5  # of the time until a sentence is due, by its first stage
READER = ThreadPoolExecutor(1, "reader")  # streams take turns there, a passage at a time


@dataclass(frozen=True)
class Delivery:
    speaker: int
    speed: float
    format: str


class Speech:
    """It starts at once, and must be closed.

    Each sentence is a job. Only a few are under way at a time, and the next waits until the
    listener has taken one, so memory does not grow with the text.
    """

    def __init__(
        self, gateway: Gateway, model: Speaker, visit: RequestContext, text: str, delivery: Delivery
    ) -> None:
        self._visit, self._open, tenant = visit, gateway.open_speeches, visit.route.tenant.name
        if self._open.total() >= MAX_OPEN or self._open[tenant] >= MAX_OPEN_FOR_TENANT:
            raise overloaded("Too many speech requests are open.", 1000)
        length_ms = _spoken_chars(text) * IDS_PER_CHAR * model.spec.ms_per_id / delivery.speed
        self._stage = visit.dispatcher.open_playback(visit.route, length_ms, delivery.speed)
        self._open[tenant] += 1
        self.phonemes, self.sent_ms = 0, 0.0
        self._playback, self._model, self._route = self._stage.playback, model, visit.route
        self._delivery, self._at_ms = delivery, 0.0
        self._loudness = Loudness(model.spec.level)
        self._encoder: Encoder | None = None
        self._began_s = 0.0
        self._begun = asyncio.Event()
        self._underway: asyncio.Queue[tuple[RequestHandle, list[AudioWindow]] | Exception | None]
        self._underway = asyncio.Queue(model.loaded.lanes)
        self._current: tuple[RequestHandle, list[AudioWindow]] | None = None
        self._ended = False
        self._feeding = asyncio.create_task(self._feed(text))

    @property
    def lead_s(self) -> float:
        """How long its listener can go on playing what was sent."""
        return max(self.sent_ms / 1000 - (monotonic() - self._began_s), 0)

    async def next(self) -> bytes:
        """More of the encoded audio. Nothing, once all has been given."""
        encoded, lead_s, asked = b"", self.lead_s, monotonic()
        while not encoded and not self._ended:
            samples = await self._samples()
            self._begun.set()
            self._ended = samples is None
            encoded = await asyncio.to_thread(self._encode, samples)
        now, record = monotonic(), self._visit.record
        # With no lead when it asked, it was the listener that was late.
        if record.target_ms and not self._ended and 0 < lead_s < now - asked:
            record.underruns += 1
            self._began_s += now - asked - lead_s
        self._began_s = self._began_s or now
        record.audio_ms = round(self.sent_ms, 1)
        self._visit.note_output(now)
        return encoded

    def close(self) -> None:
        self._open -= Counter([self._route.tenant.name])
        self._feeding.cancel()
        del self._feeding  # its error's traceback holds this, and the cycle would keep the audio
        self._encoder = None
        for call in list(self._visit.calls):
            self._visit.release(call)
        self._stage.close()

    async def _feed(self, text: str) -> None:
        try:
            sentences = self._model.phonemizer.sentences(text, self._most_ids)
            read = partial(
                asyncio.get_running_loop().run_in_executor, READER, next, sentences, None
            )
            while (ids := await read()) is not None:
                if ids:
                    await self._speak(ids)
            if not self.phonemes:
                raise RequestError(Cause.EMPTY, "There is nothing to speak.", param="input")
        except Exception as error:
            await self._underway.put(error)
        else:
            await self._underway.put(None)

    async def _speak(self, ids: list[int]) -> None:
        """Returns once it is known where the next sentence starts, and when that will be."""
        sentence = Sentence(ids, self._delivery.speaker, self._delivery.speed, self._at_ms)
        loaded, plays_ms = self._model.loaded, self._playback.length_ms * self._playback.pace
        limit_ms = queue_timeout_ms(
            self._route.tier, plays_ms * loaded.plan.play_cost / loaded.lanes
        )
        self._visit.charge([len(ids)])
        call = self._stage.speak(sentence, None if self._at_ms else limit_ms)
        self._visit.follow(call)
        self.phonemes += len(ids)
        sounds = await self._take(call)
        self._at_ms += sounds[0].left_ms
        await self._underway.put((call, sounds))
        await self._begun.wait()

    def _most_ids(self) -> int:
        """A sentence that would take too long to be in time is divided at a pause."""
        target_ms = self._route.tier.first_output_ms
        if target_ms == inf:
            return MAX_IDS
        most = self._model.loaded.plan.cost.tokens_within(SLACK_USED * (self._at_ms or target_ms))
        return min(max(int(most), FEWEST_IDS), MAX_IDS)

    async def _samples(self) -> Floats | None:
        if self._current is None:
            following = await self._underway.get()
            if isinstance(following, RequestError):
                self._visit.error = self._visit.error or following
            if isinstance(following, Exception):
                raise following
            if following is None:
                return None
            self._current = following
        call, sounds = self._current
        if not any(sound.samples for sound in sounds):
            sounds = await self._take(call)
        self._current = (call, []) if sounds[-1].left_ms else None
        if self._current is None:
            self._visit.release(call)
        return np.frombuffer(b"".join([sound.samples for sound in sounds]), np.float32)

    def _encode(self, samples: Floats | None) -> bytes:
        rate, speed = self._model.spec.sample_rate, self._delivery.speed
        self._encoder = encoder = self._encoder or Encoder(self._delivery.format, rate, speed)
        if samples is None:
            return encoder.finish()
        self.sent_ms += 1000 * len(samples) / rate / speed
        return encoder.encode(self._loudness(samples))

    async def _take(self, call: RequestHandle) -> list[AudioWindow]:
        return [decode_window(output) for _, output in await self._visit.take(call)]


def _spoken_chars(text: str) -> int:
    return len(text) + CHARS_PER_DIGIT * sum(map(str.isdigit, text[:1000]))
