"""Splits a streamed output into reasoning, content and tool calls."""

import json
import re
import secrets
from collections.abc import Callable

from headway.tasks.generate.outputs import Delta, ToolCallDelta
from headway.tasks.generate.stops import safe_end
from headway.tasks.generate.template import END_THINK, THINK, Thinking
from headway.tasks.generate.tools import ToolSet

CALL_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


ParserState = Callable[[], "ParserState | None"]  # returns None to wait for more text


class OutputParser:
    """A state machine. Text that only looks like a tool call is returned as content."""

    def __init__(self, thinking: Thinking = Thinking.NO, tools: ToolSet | None = None) -> None:
        self.calls = 0
        self.is_done = False  # the model has made the only call that it may
        self._tools = tools
        self._opening = tools.format.opening if tools else ""
        self._text, self._last, self._delta = "", False, Delta()
        self._lead = ""  # what stood between the content and a call
        self._object = _ObjectEnd()
        first = {Thinking.MAYBE: self._before_reasoning, Thinking.ALREADY: self._into_reasoning}
        self._state: ParserState = first.get(thinking, self._into_content)

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and self._state != self._arguments

    def feed(self, text: str, *, last: bool) -> Delta:
        self._text, self._last, self._delta = self._text + text, last, Delta()
        while not self.is_done and (following := self._state()):
            self._state = following
        return self._delta

    def _before_reasoning(self) -> ParserState | None:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text = text.removeprefix(THINK)
            return self._into_reasoning
        return None if THINK.startswith(text) and not self._last else self._into_content

    def _into_reasoning(self) -> ParserState | None:
        return self._skip("", self._reasoning)

    def _reasoning(self) -> ParserState | None:
        text, found = self._until(END_THINK)
        self._delta.reasoning += text
        return self._between if found else None

    def _between(self) -> ParserState | None:
        return self._skip(";" if self.calls else "", self._into_content)

    def _into_content(self) -> ParserState | None:
        if not self._tools or self._opening:
            return self._content
        if not self._text.strip() and not self._last:
            return None
        return self._call if self._text.lstrip().startswith("{") else self._content

    def _content(self) -> ParserState | None:
        if not self._opening:
            self._delta.content += self._text
            self._text = ""
            return None
        before = self._text
        text, found = self._until(self._opening)
        self._delta.content += text
        self._lead = before[len(text) : len(before) - len(self._text)]
        return self._call if found else None

    def _call(self) -> ParserState | None:
        """A call that starts with its name is streamed. Any other is parsed when complete."""
        head = CALL_HEAD.match(self._text)
        if head and self._may_call(head[1]):
            self._text, self._object = self._text[head.end() :], _ObjectEnd()
            self._begin_call(head[1], "")
            return self._arguments
        text = self._text.lstrip()
        end = self._object.find(self._text) if text.startswith("{") else None
        if end is None and not self._last and text[:1] in ("", "{"):
            return None
        self._object = _ObjectEnd()
        if end is not None and self._take_whole_call(self._text[:end]):
            self._text = self._text[end - 1 :]  # its closing brace is skipped next
            return self._after_call
        self._delta.content += self._lead
        return self._content

    def _arguments(self) -> ParserState | None:
        end = self._object.find(self._text)
        text, self._text = self._text[:end], self._text[end:] if end else ""
        self._object.seen = 0
        if text:
            self._delta.calls.append(ToolCallDelta(self.calls - 1, text))
        return None if end is None else self._after_call

    def _after_call(self) -> ParserState | None:
        assert self._tools
        self.is_done, self._object = not self._tools.parallel, _ObjectEnd()
        self._text = self._text.lstrip()
        if self._text[:1] not in ("", ",", "}"):  # the model forgot the call's own brace
            return self._closing
        return self._closing if "}" in self._text and self._until("}")[1] else None

    def _closing(self) -> ParserState | None:
        assert self._tools
        text, closing = self._text.lstrip(), self._tools.format.closing
        if closing.startswith(text) and closing != text:
            return None
        self._text = text.removeprefix(closing)
        return self._between

    def _take_whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not isinstance(call.get("name"), str) or not self._may_call(call["name"]):
            return False
        if not call.keys() <= {"type", "name", "arguments", "parameters"}:
            return False
        given = call.get("arguments") or call.get("parameters") or {}
        self._begin_call(call["name"], given if isinstance(given, str) else json.dumps(given))
        return True

    def _may_call(self, name: str) -> bool:
        """Without a marker, only a known name distinguishes a call from JSON content."""
        assert self._tools
        return bool(self._opening) or any(f["name"] == name for f in self._tools.functions)

    def _begin_call(self, name: str, arguments: str) -> None:
        id_ = f"call_{secrets.token_hex(12)}"
        self._delta.calls.append(ToolCallDelta(self.calls, arguments, name, id_))
        self.calls += 1

    def _skip(self, separator: str, following: ParserState) -> ParserState | None:
        self._text = self._text.lstrip(" \t\r\n" + separator)
        return following if self._text else None

    def _until(self, marker: str) -> tuple[str, bool]:
        """Consumes the text before a marker, and strips its trailing white space."""
        text, found, rest = self._text.partition(marker)
        if found:
            self._text = rest
            return text.rstrip(), True
        text = text if self._last else text[: safe_end(text, [marker])].rstrip()
        self._text = self._text[len(text) :]
        return text, False


class _ObjectEnd:
    """Finds where a JSON object closes, in a text that grows."""

    def __init__(self) -> None:
        self.seen = 0
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str) -> int | None:
        for character in text[self.seen :]:
            self.seen += 1
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if character == "}" and not self._depth:
                    return self.seen
        return None
