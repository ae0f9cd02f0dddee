"""Turns a chat or plain texts into a decoder's prompts, and a schema or tools into its grammar."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import Cause, RequestError
from headway.helpers import Resident
from headway.protocol.generation import Prompt
from headway.tasks.generate.grammar import Schema, grammar_for, needs_grammar
from headway.tasks.generate.messages import Chat
from headway.tasks.generate.template import ChatTemplate, Thinking
from headway.tasks.generate.tools import ToolSet
from headway.tasks.generate.vocabulary import Vocabulary


class PreparedPrompts(NamedTuple):
    prompts: list[Prompt]
    thinking: Thinking
    tools: ToolSet | None  # with only their names
    grammar: str | None


class PromptProcessor(Resident):
    def __init__(self, model: str, spec: DecoderSpec, tokenizer: str) -> None:
        super().__init__(model, spec, tokenizer)
        self._model, self.vocabulary = model, Vocabulary(tokenizer, spec)
        self._template = ChatTemplate(spec, self.vocabulary) if spec.chat_template else None

    def prepare(
        self, given: Chat | Sequence[str | list[int]], max_tokens: int | None, schema: Schema | None
    ) -> PreparedPrompts:
        thinking, tools, grammar = Thinking.NO, None, None
        if isinstance(given, Chat):
            prompts, thinking, tools = self._render(given, max_tokens)
        else:
            prompts = [self._tokenize(text, max_tokens) for text in given]
        if needs_grammar(schema, tools):
            grammar = grammar_for(self.vocabulary, schema, tools, thinking)
        if tools:
            tools = replace(tools, functions=[{"name": each["name"]} for each in tools.functions])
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

    def _tokenize(self, text: str | list[int], max_tokens: int | None) -> Prompt:
        if isinstance(text, str):
            text = self.vocabulary.encode(text, special_tokens=True, param="prompt")
        return self.vocabulary.prompt(text, max_tokens, "prompt")
