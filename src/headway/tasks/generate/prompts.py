"""Turns a chat or plain texts into a decoder's prompts, and a schema or tools into its grammar."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import Cause, RequestError
from headway.helpers import Resident
from headway.protocol.generation import Prompt
from headway.tasks.generate.formats import OutputFormat
from headway.tasks.generate.grammar import grammar_for, needs_grammar
from headway.tasks.generate.messages import Chat
from headway.tasks.generate.parameters import Schema
from headway.tasks.generate.template import ChatTemplate
from headway.tasks.generate.tools import ToolSet
from headway.tasks.generate.vocabulary import Vocabulary


class PreparedPrompts(NamedTuple):
    prompts: list[Prompt]
    output: OutputFormat
    tools: ToolSet | None  # without their schemas
    grammar: str | None


class PromptProcessor(Resident):
    def __init__(self, model: str, spec: DecoderSpec, tokenizer: str) -> None:
        super().__init__(model, spec, tokenizer)
        self._model, self.vocabulary = model, Vocabulary(tokenizer, spec)
        self._template = ChatTemplate(spec, self.vocabulary) if spec.chat_template else None

    def warnings(self) -> Iterator[str]:
        if self._template and self._template.has_unknown_calls:
            yield (
                f"{self._model} has a tool call format that Headway does not know, so it is asked "
                "for Qwen's instead; unless tool_choice requires a call, it may not comply"
            )

    def prepare(
        self, given: Chat | Sequence[str | list[int]], max_tokens: int | None, schema: Schema | None
    ) -> PreparedPrompts:
        output, tools, grammar = OutputFormat(), None, None
        if isinstance(given, Chat):
            prompts, output, tools = self._render(given, max_tokens, schema)
        else:
            prompts = [self._tokenize(text, max_tokens) for text in given]
        if needs_grammar(schema, tools):
            grammar = grammar_for(self.vocabulary, schema, tools, output)
        tools = tools and tools.for_parser(constrained=grammar is not None)
        return PreparedPrompts(prompts, output, tools, grammar)

    def _render(
        self, chat: Chat, max_tokens: int | None, schema: Schema | None
    ) -> tuple[list[Prompt], OutputFormat, ToolSet | None]:
        if (template := self._template) is None:
            fix = "set one, or use /v1/completions (in the library, chat=False)"
            message = f"The model {self._model} has no chat template; {fix}."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        tools = chat.tool_set(call_format := template.call_format(constrained=False))
        if tools and needs_grammar(schema, tools):
            tools = replace(tools, format=(call_format := template.call_format(constrained=True)))
        messages = [message.for_template() for message in chat.messages]
        described = [tool.for_template() for tool in chat.tools] if tools else []
        text = template.render(messages, described, chat.template_options, call_format)
        ids = self.vocabulary.encode(text, special_tokens=False, param="messages")
        output = template.output_format(text, call_format if tools else None)
        return [self.vocabulary.prompt(ids, max_tokens, "messages")], output, tools

    def _tokenize(self, text: str | list[int], max_tokens: int | None) -> Prompt:
        if isinstance(text, str):
            text = self.vocabulary.encode(text, special_tokens=True, param="prompt")
        return self.vocabulary.prompt(text, max_tokens, "prompt")
