"""`/v1/completions`."""

from functools import partial
from typing import Annotated

from fastapi import Response
from msgspec import Meta

from headway.api.choosing import offered
from headway.api.exchange import HttpContext
from headway.api.inputs import Inputs, items_of
from headway.api.openai.answering import Json, answer
from headway.api.openai.messages import ResponseFormat
from headway.api.openai.parameters import MAX_CHOICES, Parameters, read_parameters
from headway.api.openai.relaying import relay_generation
from headway.errors import Cause, RequestError
from headway.protocol.generation import Prompt
from headway.service.generation import Generation
from headway.service.service import ALWAYS_ASIDE
from headway.tasks.encode.inputs import Item
from headway.tasks.generate.grammar import grammar_for
from headway.tasks.generate.output_processor import Delta, OutputProcessor
from headway.tasks.generate.parser import OutputParser
from headway.tasks.generate.template import Thinking
from headway.tasks.generate.vocabulary import Vocabulary

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(Parameters):
    prompt: Inputs
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None


@offered("generate")
async def create_completion(exchange: HttpContext) -> Response:
    """Continues texts, or lists of the model's own token ids."""

    def read(item: Item) -> Prompt:
        if not isinstance(item, list):
            item = vocabulary.encode(str(item), special_tokens=True, param="prompt")
        return vocabulary.prompt(item, body.max_tokens or DEFAULT_MAX_TOKENS, "prompt")

    if upstream := exchange.upstream("generate"):
        return await relay_generation(exchange, upstream, "/completions")
    body = await read_parameters(exchange, CompletionRequest)
    model = exchange.generator(body.model)
    vocabulary, route = model.vocabulary, exchange.route(model.name, body.service_tier)
    items, n = items_of(body.prompt, "prompt"), body.n or 1
    if not 0 < len(items) * n <= MAX_CHOICES:
        message = f"Prompts × n must be from 1 to {MAX_CHOICES}."
        raise RequestError(Cause.INVALID, message, param="prompt")
    if body.echo and body.logprobs is not None:
        message = "echo with logprobs is not supported: a prompt's logprobs are not computed."
        raise RequestError(Cause.UNSUPPORTED, message, param="echo")
    aside = partial(exchange.gateway.aside, (route.tenant, route.tier))
    prompts = await aside(exchange.body_size, [partial(read, item) for item in items])
    grammar = None
    if body.response_format and (schema := body.response_format.schema()) is not None:
        [grammar] = await aside(
            ALWAYS_ASIDE, [partial(grammar_for, vocabulary, schema, None, Thinking.NO)]
        )
    choices = [
        OutputProcessor(index, vocabulary, body.stops, OutputParser(), opens_text=False)
        for index in range(len(items) * n)
    ]
    echoes = [_text_of(item, vocabulary) for item in items for _ in range(n)] if body.echo else []
    wording = _Wording(vocabulary, dict(enumerate(echoes)), body.logprobs is not None)
    sampling = body.sampling(model, body.logprobs, grammar)
    generation = Generation(exchange.visit, model, prompts, sampling, choices)
    return await answer(exchange, model.name, body, generation, wording)


def _text_of(item: Item, vocabulary: Vocabulary) -> str:
    if isinstance(item, list):
        return b"".join(map(vocabulary.text, item)).decode(errors="ignore")
    return str(item)


class _Wording:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, vocabulary: Vocabulary, echoes: dict[int, str], logprobs: bool) -> None:
        self._vocabulary, self._echoes, self._with_logprobs = vocabulary, echoes, logprobs

    def whole(self, deltas: list[Delta]) -> Json:
        last = deltas[-1]
        text = self._echoes.pop(last.index, "") + "".join([d.parts.content for d in deltas])
        logprobs = self._logprobs(deltas) if self._with_logprobs else None
        return {
            "index": last.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": last.finish,
        }

    def chunks(self, delta: Delta) -> list[Json]:
        return [self.whole([delta])] if delta.tokens or delta.parts.content or delta.finish else []

    def _logprobs(self, deltas: list[Delta]) -> Json:
        tokens = [token for delta in deltas for _, token in delta.tokens]
        return {
            "tokens": [self._vocabulary.name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {
                    self._vocabulary.name(id_): p
                    for id_, p in (*token.top_logprobs, (token.id, token.logprob))
                }
                for token in tokens
            ],
            "text_offset": [offset for delta in deltas for offset, _ in delta.tokens],
        }
