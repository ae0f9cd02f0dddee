"""Samples a token from logits."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import isfinite
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from headway.protocol.generation import SamplingParams
from headway.protocol.inputs import Floats

GREEDY_BELOW = 1e-5  # of temperature
CHUNK = 256  # a cumulative sum over the vocabulary is slow, so a draw picks a chunk first
NO_TOKEN = -1  # sampled from logits that are not finite


class GrammarError(Exception):
    """A fault in a schema that shows only partway through generation."""


class SampledToken(NamedTuple):
    token: int
    logprob: float = 0  # before any penalty
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Sampler:
    """Samples one sequence, from its own random stream, so other rows cannot change its tokens."""

    def __init__(
        self,
        sampling: SamplingParams,
        prompt: Sequence[int],
        index: int,
        compile_grammar: Callable[[str], LLMatcher],
    ) -> None:
        self.params, self._index, self._compile = sampling, index, compile_grammar
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows no more tokens."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def is_greedy(self) -> bool:
        return self.params.temperature < GREEDY_BELOW

    def sample(self, logits: Floats) -> SampledToken:
        reported = self.params.logprobs
        scores = None if reported is None else _log_probabilities(logits)
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # a NaN counts as the largest
        if not isfinite(logits[token]):
            return SampledToken(NO_TOKEN)
        if not self.is_greedy:
            token = _draw(self._weights(logits, logits[token]), self.uniforms())
        if scores is None:
            return SampledToken(token)
        return SampledToken(token, float(scores[token]), _top_logprobs(scores, reported or 0))

    def accept(self, token: int) -> None:
        if token == NO_TOKEN:
            raise ValueError("the model's output holds NaN or infinity")
        self._counts[token] += 1
        if self._matcher and not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())

    def uniforms(self) -> tuple[float, float]:
        """The next draw's uniform numbers: one picks a chunk, and one a token within it."""
        return self._random.random(), self._random.random()

    def repeated(self) -> list[int]:
        """The tokens that get the repetition penalty. As in transformers, the prompt's do too."""
        return list(self._seen | self._counts.keys()) if self.params.repetition_penalty != 1 else []

    def shifts(self) -> dict[int, float]:
        """What the other penalties and the bias add to logits."""
        presence, frequency = self.params.presence_penalty, self.params.frequency_penalty
        if not (presence or frequency):
            return self.params.logit_bias
        shifts = {id_: -presence - frequency * times for id_, times in self._counts.items()}
        return shifts | {id_: by + shifts.get(id_, 0) for id_, by in self.params.logit_bias.items()}

    def allowed(self) -> NDArray[np.uint8] | None:
        """A mask that is zero for each token that the grammar rules out."""
        matcher = self._matcher
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8) if matcher else None

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self.params.seed
        return np.random.default_rng(None if seed is None else [seed % 2**64, self._index])

    @cached_property
    def _matcher(self) -> LLMatcher | None:
        return self._compile(self.params.grammar) if self.params.grammar else None

    def _adjusted(self, logits: Floats) -> Floats:
        if seen := self.repeated():
            penalty = self.params.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if shifts := self.shifts():
            logits[list(shifts)] += list(shifts.values())
        if (allowed := self.allowed()) is not None:
            np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)
        return logits

    def _weights(self, logits: Floats, highest: float) -> Floats:
        params = self.params
        weights: Floats = np.exp((logits - highest) / np.float32(params.temperature))
        if 0 < params.top_k < len(weights):
            weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p < 1:
            total = weights.sum()
            # The tokens below this weight sum to less than top_p leaves out.
            heavy = np.sort(weights[weights >= (1 - params.top_p) * total / len(weights)])[::-1]
            last = np.searchsorted(heavy.cumsum(dtype=np.float64), params.top_p * total)
            weights *= weights >= heavy[min(int(last), len(heavy) - 1)]
        if params.min_p:
            weights *= weights >= params.min_p
        return weights


def ranked(scores: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    return tuple(sorted(scores, key=lambda pair: (-pair[1], pair[0])))


def _log_probabilities(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _top_logprobs(scores: Floats, count: int) -> tuple[tuple[int, float], ...]:
    count = min(count, len(scores))
    ids = np.argpartition(scores, -count)[-count:].tolist() if count else []
    return ranked((id_, float(scores[id_])) for id_ in ids)


def _draw(weights: Floats, uniforms: tuple[float, float]) -> int:
    def pick(among: Floats, uniform: float) -> int:
        sums = among.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums, uniform * sums[-1], side="right"))

    start = CHUNK * pick(np.add.reduceat(weights, np.arange(0, len(weights), CHUNK)), uniforms[0])
    return start + pick(weights[start : start + CHUNK], uniforms[1])
