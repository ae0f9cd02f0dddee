"""A voice in two stages: sentences to scores, and scores to samples a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np
import onnx
from msgspec import structs
from numpy.typing import NDArray

from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig
from headway.errors import SetupError, one_line
from headway.models.runner import Steps
from headway.models.speech.anatomy import dissect
from headway.models.speech.sessions import Runtime, Session, Tensors
from headway.models.speech.windows import Tail, Window, Windowed
from headway.protocol.inputs import Floats
from headway.protocol.speech import Sentence

MAX_FRAMES_PER_ID = 1000  # ten seconds: past that, the model has failed


@dataclass
class Score:
    """What a sentence should sound like, and how far it has been sung."""

    mean: Floats  # (phonemes, channels)
    spread: Floats
    phonemes: NDArray[np.int64]  # of each frame
    speaker: int
    read: int = 0  # frames
    sung: int = 0
    tails: Sequence[Tail | None] = ()
    noise: np.random.Generator = field(default_factory=np.random.default_rng)

    @property
    def left(self) -> int:
        return len(self.phonemes) - self.sung

    def latent(self, stop: int) -> Floats:
        phonemes = self.phonemes[self.read : stop]
        mean = self.mean[phonemes]
        return (mean + self.noise.standard_normal(mean.shape, np.float32) * self.spread[phonemes]).T


class Voice:
    def __init__(self, spec: VoiceSpec, config: ModelConfig, runtime: Runtime) -> None:
        try:
            anatomy = dissect(onnx.load(spec.file, load_external_data=False))
        except Exception as error:
            raise SetupError(f"{spec.file} is not a Piper voice ({one_line(error)})") from None
        noise = config.model_dump(include={"noise_scale", "noise_w"}, exclude_none=True)
        self._scales = np.array(structs.astuple(structs.replace(spec.scales, **noise)), np.float32)
        self._encoder = [Session(model, runtime) for model in anatomy.encoder]
        self._decoder = [Windowed(layers, anatomy.mask, runtime) for layers in anatomy.decoder]
        lookahead, self.frame_samples = 0.0, 1
        for layers in self._decoder:
            lookahead += layers.reach / self.frame_samples
            self.frame_samples *= layers.scale
        self.lookahead = ceil(lookahead)  # frames that must be read beyond those sung
        self.frame_ms = 1000 * self.frame_samples / spec.sample_rate

    def score(self, sentences: Sequence[Sentence]) -> Steps[list[Score]]:
        lengths = [len(sentence.ids) for sentence in sentences]
        ids = np.zeros((len(sentences), max(lengths)), np.int64)
        for row, sentence in zip(ids, sentences, strict=True):
            row[: len(sentence.ids)] = sentence.ids
        given: Tensors = {
            "input": ids,
            "input_lengths": np.array(lengths, np.int64),
            "scales": self._scales,
            "sid": np.array([sentence.speaker for sentence in sentences], np.int64),
        }
        outputs: dict[str, Floats] = {}
        for session in self._encoder:
            outputs = session({**given, **outputs})
            yield
        return [
            Score(
                mean[:length],
                np.exp(log_spread[:length]) * self._scales[0],
                _framed(durations[0, :length]),
                sentence.speaker,
                tails=[None] * len(self._decoder),
            )
            for sentence, length, mean, log_spread, durations in zip(
                sentences, lengths, *outputs.values(), strict=True
            )
        ]

    def sing(self, scores: Sequence[Score], frames: Sequence[int]) -> Steps[list[Floats]]:
        """The next frames of each: all that are left, or so few that the lookahead is left."""
        ends = [n == score.left for score, n in zip(scores, frames, strict=True)]
        stops = [s.sung + n + self.lookahead for s, n in zip(scores, frames, strict=True)]
        columns = [score.latent(stop) for score, stop in zip(scores, stops, strict=True)]
        tails = []
        for at, layers in enumerate(self._decoder):
            pushed = yield from layers.push(
                [
                    Window(x, score.tails[at], is_last, score.speaker)
                    for x, score, is_last in zip(columns, scores, ends, strict=True)
                ]
            )
            columns = [output for output, _ in pushed]
            tails.append([tail for _, tail in pushed])
        # Only now, since a batch that raises is run again in halves.
        for score, count, stop, *own in zip(scores, frames, stops, *tails, strict=True):
            score.sung, score.read, score.tails = score.sung + count, stop, own
        return [samples[0] for samples in columns]


def _framed(durations: Floats) -> NDArray[np.int64]:
    if not (durations <= MAX_FRAMES_PER_ID).all() or not durations.any():
        raise ValueError("it gave the phonemes no usable durations")
    return np.repeat(np.arange(len(durations)), durations.astype(np.int64))
