"""The state of one generated sequence."""

import hashlib
from array import array

from headway.models.decoder.sampler import GrammarError, SampledToken, Sampler
from headway.protocol.generation import Prompt, SamplingParams, Token, encode_token
from headway.scheduling import Result
from headway.scheduling.blocks import BLOCK


class Sequence:
    """A prompt and its generated tokens. `owner` names the prefix cache that it uses, if any."""

    def __init__(
        self, prompt: Prompt, sampling: SamplingParams, sampler: Sampler, owner: str | None
    ) -> None:
        self.ids = array("i", prompt.ids)
        self.cached = prompt.cached  # prompt tokens skipped before the first slice
        self.exported = prompt.export_from  # the next KV block to export
        self._end = len(prompt.ids) + prompt.max_tokens
        self._sampling, self.sampler = sampling, sampler
        # A strong hash, since a collision would give one tenant another's state.
        self._chain = None if owner is None else hashlib.sha256(repr(owner).encode())
        ends = range(BLOCK, len(self.ids) + 1, BLOCK)
        self.digests = [digest for end in ends if (digest := self._digest(end))]

    def extend(self, sampled: SampledToken) -> Result:
        chosen, logprob, others = sampled
        try:
            self.sampler.accept(chosen)
        except GrammarError as error:
            return Result(encode_token(Token(0, "stop", 0, error=str(error)[:1000])))
        self.ids.append(chosen)
        finish = None
        if chosen in self._sampling.stop_ids or self.sampler.is_complete:
            finish = "stop"
        elif len(self.ids) == self._end:
            finish = "length"
        token = encode_token(Token(chosen, finish, self.cached or 0, logprob, others))
        digest = None if len(self.ids) % BLOCK else self._digest(len(self.ids))
        return Result(token, new_tokens=0 if finish else 1, digest=digest)

    def _digest(self, end: int) -> bytes | None:
        if self._chain is None:
            return None
        self._chain.update(self.ids[end - BLOCK : end])
        return self._chain.digest()
