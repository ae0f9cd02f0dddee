"""From logits to a token."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import isfinite
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from headway.protocol.generation import Sampling
from headway.protocol.inputs import Floats

GREEDY_BELOW = 1e-5  # of temperature
STRIDE = 256  # a running sum over the whole vocabulary is slow, so a draw finds its stretch first
NO_TOKEN = -1  # what is proposed from logits that are not finite


class GrammarError(Exception):
    """Some faults of a schema show only partway through an answer."""


class Choice(NamedTuple):
    token: int
    logprob: float = 0  # before any penalty
    likeliest: tuple[tuple[int, float], ...] = ()


class Sampler:
    """One answer's choices. It has a random stream of its own, so batchmates change nothing."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        index: int,
        compile_grammar: Callable[[str], LLMatcher],
    ) -> None:
        self.asked, self._index, self._compile = sampling, index, compile_grammar
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    @property
    def is_complete(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def is_greedy(self) -> bool:
        return self.asked.temperature < GREEDY_BELOW

    def propose(self, logits: Floats) -> Choice:
        reported = self.asked.logprobs
        scores = None if reported is None else _log_probabilities(logits)
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # a NaN counts as the largest
        if not isfinite(logits[token]):
            return Choice(NO_TOKEN)
        if not self.is_greedy:
            token = _draw(self._weights(logits, logits[token]), self.chances())
        if scores is None:
            return Choice(token)
        return Choice(token, float(scores[token]), _likeliest(scores, reported or 0))

    def accept(self, token: int) -> None:
        if token == NO_TOKEN:
            raise ValueError("its output holds NaN or infinity")
        self._counts[token] += 1
        if self._matcher and not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())

    def chances(self) -> tuple[float, float]:
        """The next draw's: one for a stretch, and one within it."""
        return self._random.random(), self._random.random()

    def repeated(self) -> list[int]:
        """The tokens that get the repetition penalty. As in transformers, the prompt's do too."""
        return list(self._seen | self._counts.keys()) if self.asked.repetition_penalty != 1 else []

    def shifts(self) -> dict[int, float]:
        """What the other penalties and the bias add to logits."""
        presence, frequency = self.asked.presence_penalty, self.asked.frequency_penalty
        if not (presence or frequency):
            return self.asked.logit_bias
        shifts = {id_: -presence - frequency * times for id_, times in self._counts.items()}
        return shifts | {id_: by + shifts.get(id_, 0) for id_, by in self.asked.logit_bias.items()}

    def allowed(self) -> NDArray[np.uint8] | None:
        """Zero for each token that its grammar rules out."""
        return (
            np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) if self._matcher else None
        )

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self.asked.seed
        return np.random.default_rng(None if seed is None else [seed % 2**64, self._index])

    @cached_property
    def _matcher(self) -> LLMatcher | None:
        return self._compile(self.asked.grammar) if self.asked.grammar else None

    def _adjusted(self, logits: Floats) -> Floats:
        if seen := self.repeated():
            penalty = self.asked.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if shifts := self.shifts():
            logits[list(shifts)] += list(shifts.values())
        if (allowed := self.allowed()) is not None:
            np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)
        return logits

    def _weights(self, logits: Floats, highest: float) -> Floats:
        asked = self.asked
        weights: Floats = np.exp((logits - highest) / np.float32(asked.temperature))
        if 0 < asked.top_k < len(weights):
            weights *= weights >= np.partition(weights, -asked.top_k)[-asked.top_k]
        if asked.top_p < 1:
            total = weights.sum()
            # All that are lighter than this weigh less together than top_p leaves out.
            heavy = np.sort(weights[weights >= (1 - asked.top_p) * total / len(weights)])[::-1]
            last = np.searchsorted(heavy.cumsum(dtype=np.float64), asked.top_p * total)
            weights *= weights >= heavy[min(int(last), len(heavy) - 1)]
        if asked.min_p:
            weights *= weights >= asked.min_p
        return weights


def ranked(scores: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    return tuple(sorted(scores, key=lambda pair: (-pair[1], pair[0])))


def _log_probabilities(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _likeliest(scores: Floats, count: int) -> tuple[tuple[int, float], ...]:
    count = min(count, len(scores))
    ids = np.argpartition(scores, -count)[-count:].tolist() if count else []
    return ranked((id_, float(scores[id_])) for id_ in ids)


def _draw(weights: Floats, chances: tuple[float, float]) -> int:
    def pick(among: Floats, chance: float) -> int:
        sums = among.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums, chance * sums[-1], side="right"))

    start = STRIDE * pick(np.add.reduceat(weights, np.arange(0, len(weights), STRIDE)), chances[0])
    return start + pick(weights[start : start + STRIDE], chances[1])
