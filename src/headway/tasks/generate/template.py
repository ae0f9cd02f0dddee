"""Renders a checkpoint's chat template, exactly as transformers does."""

import json
import re
from datetime import datetime
from enum import Enum, auto
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import Cause, RequestError, SetupError, quoted
from headway.tasks.generate.tools import QWEN, Message, in_plain_messages, native_format
from headway.tasks.generate.vocabulary import Vocabulary

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """Whether an answer begins with reasoning."""

    NO = auto()
    MAYBE = auto()
    ALREADY = auto()  # the prompt has opened it


class ChatTemplate:
    def __init__(self, spec: DecoderSpec, vocabulary: Vocabulary) -> None:
        source = spec.chat_template or ""
        self._native, self._thinks = native_format(source), END_THINK in source
        self.call_format = self._native or QWEN
        self._vocabulary, self._special_tokens = vocabulary, spec.special_tokens
        # That block only marks the assistant's words, for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
        try:
            self._template = _environment().from_string(source)
        except TemplateError as error:
            raise SetupError(f"its chat template is not valid: {error}") from None

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], options: dict[str, Any]
    ) -> str:
        ours = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        for name in options.keys() & ours.keys():
            message = f"chat_template_kwargs cannot set {quoted(name)}."
            raise RequestError(Cause.INVALID, message, param="chat_template_kwargs")
        try:
            values = self._vocabulary.escape(options | ours)
            if not self._native:
                values["messages"] = in_plain_messages(values["messages"], values["tools"])
                values["tools"] = None
            return self._template.render(self._special_tokens | values)
        except Exception as error:  # a template is a program, and may fail in any way
            message = f"The model's chat template refused the messages: {str(error)[:300]}"
            raise RequestError(Cause.INVALID, message, param="messages") from None

    def thinking(self, prompt: str) -> Thinking:
        end = prompt[-100:].rstrip()
        if not self._thinks or end.endswith(END_THINK):
            return Thinking.NO
        return Thinking.ALREADY if end.endswith(THINK) else Thinking.MAYBE


def _environment() -> ImmutableSandboxedEnvironment:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
