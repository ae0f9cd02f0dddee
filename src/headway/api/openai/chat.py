"""`/v1/chat/completions`."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import Response
from msgspec import Meta

from headway.api.caching import cached_chat
from headway.api.choosing import offered
from headway.api.exchange import HttpContext
from headway.api.openai.answering import Json, answer
from headway.api.openai.messages import Message, ResponseFormat, Tool
from headway.api.openai.parameters import Count, Parameters, read_parameters
from headway.api.openai.relaying import relay_generation
from headway.errors import Cause, RequestError, quoted
from headway.protocol.generation import Prompt
from headway.service.generation import Generation
from headway.service.service import ALWAYS_ASIDE
from headway.tasks.generate import grammar
from headway.tasks.generate.output_processor import Delta, OutputProcessor
from headway.tasks.generate.parser import OutputParser, ToolCallDelta
from headway.tasks.generate.template import Thinking
from headway.tasks.generate.tools import LLAMA, ToolCallFormat, ToolSet
from headway.tasks.generate.vocabulary import Vocabulary


class ChatRequest(Parameters):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], Meta(max_length=512)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@offered("generate", around=cached_chat)
async def create_chat_completion(exchange: HttpContext) -> Response:
    """Answers a conversation, by the model's own chat template."""
    if upstream := exchange.upstream("generate"):
        return await relay_generation(exchange, upstream, "/chat/completions")
    body = await read_parameters(exchange, ChatRequest)
    model = exchange.generator(body.model)
    template, vocabulary = model.template, model.vocabulary
    if template is None:
        message = f"The model {model.name} has no chat template; set one, or use /v1/completions."
        raise RequestError(Cause.WRONG_MODEL, message, param="model")
    if body.top_logprobs and not body.logprobs:
        raise RequestError(Cause.INVALID, "top_logprobs needs logprobs.", param="top_logprobs")
    route = exchange.route(model.name, body.service_tier)
    toolbox = _toolbox(body, template.call_format)
    schema = body.response_format.schema() if body.response_format else None
    constrained = grammar.is_needed(schema, toolbox)

    def prepare() -> tuple[Prompt, Thinking, str | None]:
        messages = [message.for_template() for message in body.messages]
        tools = [tool.for_template() for tool in body.tools or ()] if toolbox else []
        text = template.render(messages, tools, body.chat_template_kwargs or {})
        ids = vocabulary.encode(text, special_tokens=False, param="messages")
        prompt = vocabulary.prompt(ids, body.max_completion_tokens or body.max_tokens, "messages")
        thinking = template.thinking(text)
        rules = grammar.grammar_for(vocabulary, schema, toolbox, thinking) if constrained else None
        return prompt, thinking, rules

    size = max(exchange.body_size, ALWAYS_ASIDE * constrained)
    [(prompt, thinking, rules)] = await exchange.gateway.aside(
        (route.tenant, route.tier), size, [prepare]
    )
    choices = [
        OutputProcessor(
            index, vocabulary, body.stops, OutputParser(thinking, toolbox), opens_text=True
        )
        for index in range(body.n or 1)
    ]
    sampling = body.sampling(model, (body.top_logprobs or 0) if body.logprobs else None, rules)
    generation = Generation(exchange.visit, model, [prompt], sampling, choices)
    wording = _Wording(vocabulary, bool(body.logprobs))
    return await answer(exchange, model.name, body, generation, wording)


def _toolbox(body: ChatRequest, call_format: ToolCallFormat) -> ToolSet | None:
    choice = body.tool_choice
    functions = [tool.for_template()["function"] for tool in body.tools or ()]
    if isinstance(choice, Tool):
        named = [each for each in functions if each["name"] == choice.function.name]
        if not named:
            message = f"tool_choice names {quoted(choice.function.name)}, which is not in tools."
            raise RequestError(Cause.INVALID, message, param="tool_choice")
        return ToolSet(named, call_format, required=True, parallel=False)
    if choice == "required" and not functions:
        raise RequestError(Cause.INVALID, "tool_choice needs tools.", param="tool_choice")
    if choice == "none" or not functions:
        return None
    # Llama's templates refuse a turn with several calls, so it could not be sent back.
    parallel = body.parallel_tool_calls is not False and call_format != LLAMA
    return ToolSet(functions, call_format, choice == "required", parallel)


class _Wording:
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, logprobs: bool) -> None:
        self._vocabulary, self._with_logprobs = vocabulary, logprobs
        self._begun: set[int] = set()

    def whole(self, deltas: list[Delta]) -> Json:
        calls = _joined(part for delta in deltas for part in delta.parts.calls)
        content = "".join([delta.parts.content for delta in deltas])
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := "".join([delta.parts.reasoning for delta in deltas]):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(_call, calls))
        return self._choice(deltas, "message", message | {"refusal": None}, deltas[-1].finish)

    def chunks(self, delta: Delta) -> list[Json]:
        """As OpenAI's come: the role alone, then the parts, then the reason to finish alone."""
        chunks: list[Json] = []
        parts = delta.parts
        bare: Json = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            chunks.append(bare | {"delta": {"role": "assistant", "content": ""}})
        given = {
            "content": parts.content,
            "reasoning_content": parts.reasoning,
            "tool_calls": [{"index": part.index} | _call(part) for part in _joined(parts.calls)],
        }
        change: Json = {key: value for key, value in given.items() if value}
        if change or (delta.tokens and self._with_logprobs):
            chunks.append(self._choice([delta], "delta", change, None))
        if delta.finish:
            chunks.append(bare | {"delta": {}, "finish_reason": delta.finish})
        return chunks

    def _choice(self, deltas: list[Delta], key: str, message: Json, finish: str | None) -> Json:
        logprobs = None
        if self._with_logprobs:
            entries = [
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*other) for other in token.top_logprobs]}
                for delta in deltas
                for _, token in delta.tokens
            ]
            logprobs = {"content": entries, "refusal": None}
        return {
            "index": deltas[0].index,
            key: message,
            "logprobs": logprobs,
            "finish_reason": finish,
        }

    def _entry(self, id_: int, logprob: float) -> Json:
        name, spelling = self._vocabulary.name(id_), self._vocabulary.spelling(id_)
        return {"token": name, "logprob": logprob, "bytes": list(spelling)}


def _joined(parts: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One part for each call."""
    calls: dict[int, ToolCallDelta] = {}
    for part in parts:
        calls.setdefault(
            part.index, ToolCallDelta(part.index, part.name, "")
        ).arguments += part.arguments
    return list(calls.values())


def _call(part: ToolCallDelta) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
