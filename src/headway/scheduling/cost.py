"""The cost model, which predicts how long a batch will take."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Self

import numpy as np

LEARNING_RATE = 0.1
MAX_ERROR_RATIO = 2.0  # one stalled batch must not rewrite the model
MIN_TERM_SHARE = 0.01


@dataclass(slots=True)
class CostModel:
    """ms = fixed + per token × tokens + per pair × attention work, on one lane."""

    fixed_ms: float
    token_ms: float
    pair_ms: float

    @classmethod
    def fit(cls, samples: Sequence[tuple[int, int, float]]) -> Self:
        """Fits (tokens, attention, ms) samples, minimizing the relative error."""
        terms = np.array([(1, tokens, attention) for tokens, attention, _ in samples], float)
        terms /= np.array([ms for _, _, ms in samples])[:, None]
        # A term at or below zero could never be learned again, so clamp it to a floor and refit.
        fitted = MIN_TERM_SHARE / terms.max(axis=0)
        free = np.ones(3, bool)
        while free.any():
            rest = 1 - terms[:, ~free] @ fitted[~free]
            solved = np.linalg.lstsq(terms[:, free], rest, rcond=None)[0]
            if (solved >= fitted[free]).all():
                fitted[free] = solved
                break
            free[np.flatnonzero(free)[np.argmin(solved / fitted[free])]] = False
        return cls(*map(float, fitted))

    def marginal_ms(self, tokens: int, attention: int) -> float:
        return self.token_ms * tokens + self.pair_ms * attention

    def predict_ms(self, tokens: int, attention: int) -> float:
        return self.fixed_ms + self.token_ms * tokens + self.pair_ms * attention

    def tokens_within(self, marginal_ms: float, context: int = 0) -> float:
        """The longest slice after `context` tokens that adds no more than `marginal_ms`."""
        linear = self.token_ms + self.pair_ms * context
        room = max(marginal_ms, 0)
        return 2 * room / (linear + sqrt(linear**2 + 4 * self.pair_ms * room))

    def learn(self, tokens: int, attention: int, measured_ms: float) -> None:
        """Moves each term toward the measurement, in proportion to its part of the prediction."""
        predicted = self.predict_ms(tokens, attention)
        ratio = min(max(measured_ms / predicted, 1 / MAX_ERROR_RATIO), MAX_ERROR_RATIO)
        step = LEARNING_RATE * (ratio - 1) / predicted
        self.fixed_ms *= 1 + step * self.fixed_ms
        self.token_ms *= 1 + step * self.token_ms * tokens
        self.pair_ms *= 1 + step * self.pair_ms * attention
