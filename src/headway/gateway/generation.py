"""The way of a request from its prompts to its answers."""

from headway.gateway.catalog import Generator
from headway.gateway.chat.choice import Choice, Delta
from headway.gateway.chat.grammar import unusable
from headway.gateway.gateway import timeout_ms
from headway.runners.generation import Prompt, Sampling, decode_token
from headway.worker.client import WorkerClient
from headway.worker.messages import Route


class Generation:
    """It starts at once, with `sampling.n` choices for each prompt, and must be closed."""

    def __init__(
        self,
        worker: WorkerClient,
        model: Generator,
        route: Route,
        prompts: list[Prompt],
        sampling: Sampling,
        choices: list[Choice],
    ) -> None:
        self.choices = choices
        self._worker, self._n, self._open = worker, sampling.n, len(choices)
        lengths = [len(prompt.ids) for prompt in prompts]
        self.prompt_tokens = sum(lengths)
        limit_ms = timeout_ms(route.tier, model.loaded, lengths, prompts[0].max_tokens)
        self.call = worker.generate(route, prompts, sampling, limit_ms)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached for choice in self.choices[:: self._n])

    async def next(self) -> list[Delta]:
        """What has come since it was last asked. Nothing, once every choice is finished."""
        deltas: list[Delta] = []
        while self._open and not deltas:
            for index, output in await self.call.take():
                choice = self.choices[index]
                if choice.finish:  # the worker had not yet heard of its stop string
                    continue
                token = decode_token(output)
                if token.problem is not None:
                    raise unusable(token.problem)
                deltas.append(choice.take(token))
                if choice.finish:
                    self._open -= 1
                    self._worker.drop([self.call.jobs[index]])
        return deltas

    def close(self) -> None:
        self._worker.close(self.call)
