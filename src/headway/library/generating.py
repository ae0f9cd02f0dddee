"""One whole answer from a decoder."""

from contextlib import closing
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from headway.errors import Cause, RequestError
from headway.library.results import Completion
from headway.protocol.generation import Prompt, SamplingParams
from headway.service.context import RequestContext
from headway.service.generation import Generation
from headway.service.models import Generator
from headway.service.service import ALWAYS_ASIDE, Gateway
from headway.tasks.generate.grammar import grammar_for
from headway.tasks.generate.output_processor import OutputProcessor
from headway.tasks.generate.parser import OutputParser
from headway.tasks.generate.template import Thinking


class Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Asked(Struct):
    prompt: str | Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None
    temperature: Annotated[float, Meta(ge=0, le=2)]
    top_p: Annotated[float, Meta(ge=0, le=1)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None
    stop: Annotated[list[Annotated[str, Meta(min_length=1, max_length=1024)]], Meta(max_length=64)]
    json_schema: dict[str, Any] | None
    chat: bool


async def complete(
    gateway: Gateway, visit: RequestContext, model: Generator, asked: Asked
) -> Completion:
    owner = (visit.route.tenant, visit.route.tier)
    [prepared] = await gateway.aside(owner, ALWAYS_ASIDE, [lambda: _prepare(model, asked)])
    prompt, thinking, grammar = prepared
    sampling = SamplingParams(
        temperature=asked.temperature,
        top_p=asked.top_p,
        seed=asked.seed,
        stop_ids=frozenset(model.spec.stop_ids),
        grammar=grammar,
    )
    choice = OutputProcessor(
        0, model.vocabulary, asked.stop, OutputParser(thinking), opens_text=asked.chat
    )
    parts = []
    with closing(Generation(visit, model, [prompt], sampling, [choice])) as generation:
        while deltas := await generation.next():
            parts += [delta.parts for delta in deltas]
    text, reasoning = "".join(p.content for p in parts), "".join(p.reasoning for p in parts)
    return Completion(text, str(choice.finish), len(prompt.ids), choice.tokens, reasoning)


def _prepare(model: Generator, asked: Asked) -> tuple[Prompt, Thinking, str | None]:
    vocabulary, template, given = model.vocabulary, model.template, asked.prompt
    if asked.chat and template is not None:
        messages = [Message("user", given)] if isinstance(given, str) else given
        text = template.render(list(map(structs.asdict, messages)), [], {})
        thinking = template.thinking(text)
    elif asked.chat:
        message = f"The model {model.name} has no chat template; set one, or pass chat=False."
        raise RequestError(Cause.WRONG_MODEL, message)
    elif isinstance(given, str):
        text, thinking = given, Thinking.NO
    else:
        raise RequestError(Cause.INVALID, "With chat=False, the prompt must be a string.")
    ids = vocabulary.encode(text, special_tokens=not asked.chat, param="prompt")
    schema = asked.json_schema
    grammar = None if schema is None else grammar_for(vocabulary, schema, None, thinking)
    return vocabulary.prompt(ids, asked.max_tokens, "prompt"), thinking, grammar
