"""Streaming loudness normalization."""

from math import exp, sqrt

import numpy as np

from headway.protocol.inputs import Floats
from headway.protocol.speech import voiced_powers

TARGET_LEVEL = 0.08  # -22 dB of full scale, which leaves room for nearly every peak
TRUST_BLOCKS = 300  # what the voice's usual level counts for: about 3 s heard
MEMORY_BLOCKS = 1500
MAX_CORRECTION = 4
KNEE, CEILING = 0.7, 0.85  # lossy codecs overshoot a little


class Loudness:
    """The gain starts from the voice's usual level, and slowly adapts to the speaker's."""

    def __init__(self, usual_level: float) -> None:
        self._usual = usual_level
        self._energy, self._blocks = TRUST_BLOCKS * usual_level**2, float(TRUST_BLOCKS)
        self._gain = TARGET_LEVEL / usual_level

    def __call__(self, samples: Floats) -> Floats:
        powers = voiced_powers(samples, self._usual)
        kept = exp(-len(powers) / MEMORY_BLOCKS)
        self._energy = kept * self._energy + float(powers.sum())
        self._blocks = kept * self._blocks + len(powers)
        level = max(sqrt(self._energy / self._blocks), self._usual / MAX_CORRECTION)
        began, self._gain = self._gain, TARGET_LEVEL / level
        scaled = np.arange(len(samples), dtype=np.float32)  # in place: `linspace` is far slower
        scaled *= (self._gain - began) / max(len(samples) - 1, 1)
        scaled += began
        scaled *= samples
        return _limited(scaled)


def _limited(samples: Floats) -> Floats:
    """A soft limiter, for the rare peak above the knee."""
    if max(samples.max(initial=0), -samples.min(initial=0)) <= KNEE:
        return samples
    loud = np.flatnonzero(np.abs(samples) > KNEE)
    peaks, room = samples[loud], CEILING - KNEE
    samples[loud] = np.copysign(KNEE + room * np.tanh((np.abs(peaks) - KNEE) / room), peaks)
    return samples
