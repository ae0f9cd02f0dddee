"""Texts of a given number of tokens, without access to the server's tokenizer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from headway.tools.traces.requests import PREFIX_BLOCK, Request

FIRST_WORD = "the"  # one token even with no space before it
# After a space, each is one token in the common vocabularies.
WORDS = """
    the of and to in is was for on that with as by at from it his an were are which this be or has
    had first one their its new after who they not but two her she been other when time during there
    into school more may years over only year most would world city some where between later three
    state such then used made known under many while part season team these than film second born
    south became war through being both before north high people family early history album area
    them series against until since district county name work life group music following number
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class PromptGenerator:
    """A server adds `overhead` tokens of its own: a chat template, or special tokens."""

    overhead: float = 0
    tokens_per_word: float = 1

    def texts(self, request: Request) -> list[str]:
        """Random words, which miss the prefix cache unless the trace records shared prefixes."""
        shared = self._shared(request)
        texts = []
        for length in request.lengths:
            count = max(round((length - self.overhead) / self.tokens_per_word) - 1, 0)
            words = [*shared[:count], *random.choices(WORDS, k=count - len(shared))]
            texts.append(" ".join([FIRST_WORD, *words]))
        return texts

    def _shared(self, request: Request) -> Sequence[str]:
        blocks = [(id_, PREFIX_BLOCK) for id_ in map(str, request.prefix)]
        blocks = blocks or [(request.workload, request.cached)] * bool(request.cached)
        return [
            word
            for seed, tokens in blocks
            for word in random.Random(seed).choices(WORDS, k=round(tokens / self.tokens_per_word))
        ]
