"""A voice's two runners. A sentence is scored by the first, and then sung by the second."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from headway.models.runner import Piece, Runner, Steps, finish
from headway.models.speech.voice import Voice
from headway.protocol.inputs import Floats
from headway.protocol.messages import Speak
from headway.protocol.speech import (
    FIRST_WINDOW,
    MAX_IDS,
    WIDEST_WINDOW,
    AudioWindow,
    Sentence,
    Take,
    encode_sound,
    window_frames,
)
from headway.scheduling import Job, Playback, Result


class TextEncoder(Runner):
    max_length = MAX_IDS

    def __init__(self, voice: Voice, singer: "Vocoder") -> None:
        self._voice, self._singer = voice, singer
        self._playbacks: dict[int, Playback] = {}  # each is shared by the jobs of its sentences

    def make_jobs(self, command: Speak) -> dict[Job, Take]:
        sentence = command.sentence
        playback = self._playbacks.setdefault(command.playback.id, command.playback)
        job = command.route.job(command.job, len(sentence.ids), at_ms=sentence.at_ms)
        job.playback = playback
        return {job: Take(sentence, playback if job.is_live else None)}

    def cancel(self, ids: Sequence[int]) -> None:
        for id_ in self._playbacks.keys() & ids:
            del self._playbacks[id_]

    def run(self, pieces: Sequence[Piece[Take]]) -> Steps[list[Result]]:
        takes = [piece.payload for piece in pieces]
        scores = yield from self._voice.score([take.sentence for take in takes])
        for take, score in zip(takes, scores, strict=True):
            take.score = score
        return [self._singer.result(take, np.empty(0, np.float32)) for take in takes]

    def dummy_run(self, rows: int, length: int, context: int) -> Steps[object]:
        return self._voice.score([Sentence([0] * length, 0, 1, 0)] * rows)


class Vocoder(Runner):
    max_length = WIDEST_WINDOW

    def __init__(self, voice: Voice, stage: str) -> None:
        self.stage = stage
        self._voice = voice
        [self._underway] = finish(voice.score([Sentence([0], 0, 1, 0)]))
        self._underway.phonemes = np.zeros(4 * (WIDEST_WINDOW + voice.lookahead), np.int64)
        finish(voice.sing([self._underway], [FIRST_WINDOW]))

    def run(self, pieces: Sequence[Piece[Take]]) -> Steps[list[Result]]:
        takes = [piece.payload for piece in pieces]
        scores = [take.score for take in takes]
        sounds = yield from self._voice.sing(scores, [piece.tokens for piece in pieces])
        return [self.result(take, samples) for take, samples in zip(takes, sounds, strict=True)]

    def dummy_run(self, rows: int, length: int, context: int) -> Steps[object]:
        return self._voice.sing([replace(self._underway) for _ in range(rows)], [length] * rows)

    def result(self, take: Take, samples: Floats) -> Result:
        if not np.isfinite(samples).all():
            return Result(error="its output holds NaN or infinity")
        voice, score = self._voice, take.score
        frame_ms = voice.frame_ms / take.sentence.speed
        output = encode_sound(AudioWindow(samples.tobytes(), score.left * frame_ms))
        plays_ms = len(samples) / voice.frame_samples * frame_ms
        return Result(output, grown=next_window(voice, take), stage=self.stage, plays_ms=plays_ms)


def next_window(voice: Voice, take: Take) -> int:
    speed, left = take.sentence.speed, take.score.left
    frame_ms = voice.frame_ms / speed
    made_ms = take.sentence.at_ms + take.score.sung * frame_ms
    lead_ms = take.heard.origin_ms + made_ms - 1000 * time.monotonic() if take.heard else inf
    frames = window_frames(made_ms / frame_ms, lead_ms / frame_ms, speed)
    return frames if left > frames + voice.lookahead else left
