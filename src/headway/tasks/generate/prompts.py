"""Turns a chat or plain texts into a decoder's prompts, and a schema or tools into its grammar."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import Cause, RequestError
from headway.protocol.generation import Prompt
from headway.service.context import RequestContext
from headway.service.preprocessor import UNKNOWN_SIZE
from headway.tasks.generate.grammar import grammar_for, needs_grammar
from headway.tasks.generate.messages import Chat
from headway.tasks.generate.request import MAX_CHOICES, GenerateParams
from headway.tasks.generate.template import ChatTemplate, Thinking
from headway.tasks.generate.tools import ToolSet
from headway.tasks.generate.vocabulary import Vocabulary


class PreparedPrompts(NamedTuple):
    prompts: list[Prompt]
    thinking: Thinking
    tools: ToolSet | None
    grammar: str | None


class PromptProcessor:
    def __init__(self, model: str, spec: DecoderSpec, tokenizer: str) -> None:
        self._model, self.vocabulary = model, Vocabulary(tokenizer, spec)
        self._template = ChatTemplate(spec, self.vocabulary) if spec.chat_template else None

    async def prepare(
        self, context: RequestContext, params: GenerateParams, size: int
    ) -> PreparedPrompts:
        thinking, tools, grammar = Thinking.NO, None, None
        if isinstance(params.prompt, Chat):
            render = partial(self._render, params.prompt, params.max_tokens)
            [(prompts, thinking, tools)] = await context.preprocess(size, [render])
        else:
            prompts = await context.preprocess(size, self._tokenizers(params.prompt, params))
        if needs_grammar(params.schema, tools):
            compile_ = partial(grammar_for, self.vocabulary, params.schema, tools, thinking)
            [grammar] = await context.preprocess(UNKNOWN_SIZE, [compile_])
        return PreparedPrompts(prompts, thinking, tools, grammar)

    def _render(
        self, chat: Chat, max_tokens: int | None
    ) -> tuple[list[Prompt], Thinking, ToolSet | None]:
        if (template := self._template) is None:
            fix = "set one, or use /v1/completions (in the library, chat=False)"
            message = f"The model {self._model} has no chat template; {fix}."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        tools = chat.tool_set(template.call_format)
        messages = [message.for_template() for message in chat.messages]
        described = [tool.for_template() for tool in chat.tools] if tools else []
        text = template.render(messages, described, chat.template_options)
        ids = self.vocabulary.encode(text, special_tokens=False, param="messages")
        return [self.vocabulary.prompt(ids, max_tokens, "messages")], template.thinking(text), tools

    def _tokenizers(
        self, texts: Sequence[str | list[int]], params: GenerateParams
    ) -> list[partial[Prompt]]:
        def tokenize(text: str | list[int]) -> Prompt:
            if isinstance(text, str):
                text = self.vocabulary.encode(text, special_tokens=True, param="prompt")
            return self.vocabulary.prompt(text, params.max_tokens, "prompt")

        if not 0 < len(texts) * params.sampling.n <= MAX_CHOICES:
            message = f"Prompts × n must be from 1 to {MAX_CHOICES}."
            raise RequestError(Cause.INVALID, message, param="prompt")
        return [partial(tokenize, text) for text in texts]
