"""The way of a request from its prompts to its answers."""

from headway.protocol.generation import Prompt, SamplingParams, cache_owner, decode_token
from headway.service.context import RequestContext
from headway.service.models import Generator
from headway.service.service import timeout_ms
from headway.tasks.generate.grammar import unusable
from headway.tasks.generate.output_processor import Delta, OutputProcessor


class Generation:
    """It starts at once, with `sampling.n` choices for each prompt, and must be closed."""

    def __init__(
        self,
        visit: RequestContext,
        model: Generator,
        prompts: list[Prompt],
        sampling: SamplingParams,
        choices: list[OutputProcessor],
    ) -> None:
        self.choices = choices
        self._visit, self._n, self._open = visit, sampling.n, len(choices)
        lengths = [len(prompt.ids) for prompt in prompts]
        self.prompt_tokens = sum(lengths)
        limit_ms = timeout_ms(visit.route.tier, model.loaded, lengths, prompts[0].max_tokens)
        visit.charge(lengths)
        owner = cache_owner(model.config.prefix_cache, visit.route.tenant)
        call = visit.dispatcher.generate(visit.route, prompts, sampling, owner, limit_ms)
        self.call = visit.follow(call)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached for choice in self.choices[:: self._n])

    async def next(self) -> list[Delta]:
        """What has come since it was last asked. Nothing, once every choice is finished."""
        deltas: list[Delta] = []
        answers = self._open
        while self._open and not deltas:
            for index, output in await self._visit.take(self.call):
                choice = self.choices[index]
                if choice.finish:  # the worker had not yet heard of its stop string
                    continue
                token = decode_token(output)
                if token.error is not None:
                    self._visit.error = error = unusable(token.error)
                    raise error
                deltas.append(choice.take(token))
                if choice.finish:
                    self._open -= 1
                    self.call.drop([self.call.jobs[index]])
        if deltas:
            self._visit.note_tokens(len(deltas), answers, self.call.ended)
        return deltas

    def close(self) -> None:
        self._visit.record.cached_tokens = self.cached_tokens
        self._visit.release(self.call)
