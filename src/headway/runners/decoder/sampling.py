"""From logits to a token."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from math import isfinite

import numpy as np
from llguidance import LLMatcher

from headway.runners import Floats
from headway.runners.generation import Sampling

GREEDY_BELOW = 1e-5  # of temperature
STRIDE = 256  # a running sum over the whole vocabulary is slow, so a draw finds its stretch first


class GrammarError(Exception):
    """Some faults of a schema show only partway through an answer."""


class Sampler:
    """One answer's choices. It has a random stream of its own, so batchmates change nothing."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        index: int,
        compile_grammar: Callable[[str], LLMatcher],
    ) -> None:
        self._sampling, self._index, self._compile = sampling, index, compile_grammar
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    @property
    def is_complete(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped()

    def choose(self, logits: Floats) -> int:
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # a NaN counts as the largest
        if not isfinite(logits[token]):
            raise ValueError("its output holds NaN or infinity")
        if self._sampling.temperature >= GREEDY_BELOW:
            token = _draw(self._weights(logits, logits[token]), self._random)
        self._counts[token] += 1
        if self._matcher and not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())
        return token

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self._sampling.seed
        return np.random.default_rng(None if seed is None else [seed % 2**64, self._index])

    @cached_property
    def _matcher(self) -> LLMatcher | None:
        return self._compile(self._sampling.grammar) if self._sampling.grammar else None

    def _adjusted(self, logits: Floats) -> Floats:
        asked, counts = self._sampling, self._counts
        if asked.repetition_penalty != 1:  # as in transformers, the prompt counts too
            seen, penalty = list(self._seen | counts.keys()), asked.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if counts and (asked.presence_penalty or asked.frequency_penalty):
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= asked.presence_penalty + asked.frequency_penalty * times
        if asked.logit_bias:
            logits[list(asked.logit_bias)] += list(asked.logit_bias.values())
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)
        return logits

    def _weights(self, logits: Floats, highest: float) -> Floats:
        asked = self._sampling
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


def log_probabilities(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def likeliest(scores: Floats, count: int) -> tuple[tuple[int, float], ...]:
    count = min(count, len(scores))
    ids = np.argpartition(scores, -count)[-count:].tolist() if count else []
    return tuple(sorted(((id_, float(scores[id_])) for id_ in ids), key=lambda p: (-p[1], p[0])))


def _draw(weights: Floats, random: np.random.Generator) -> int:
    def pick(among: Floats) -> int:
        sums = among.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums, random.random() * sums[-1], side="right"))

    start = STRIDE * pick(np.add.reduceat(weights, np.arange(0, len(weights), STRIDE)))
    return start + pick(weights[start : start + STRIDE])
