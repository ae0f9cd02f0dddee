"""Splits a streamed output into reasoning, content and tool calls."""

import re

from headway.tasks.generate import formats
from headway.tasks.generate.calls import CallReader
from headway.tasks.generate.formats import CallSyntax, OutputFormat, Thinking
from headway.tasks.generate.outputs import Delta
from headway.tasks.generate.scanner import ControlCodes, Scanner, Waiting
from headway.tasks.generate.tools import ToolSet
from headway.tasks.generate.writer import DeltaWriter

BETWEEN_CALLS = re.compile(r"[\s;]*")
RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")
HEADER_WORDS = re.compile(
    r"(?:\s|<\|\w+\|>|assistant|analysis|commentary|final|json|to=[\w.:-]*)*", re.ASCII
)


class OutputParser:
    """Text that only looks like a tool call is returned as content."""

    def __init__(self, output: OutputFormat | None = None, tools: ToolSet | None = None) -> None:
        self.format, self.tools = output or OutputFormat(), tools
        self.codes = ControlCodes(self.format.control)
        self.declared_calls = ""  # at the end, the text that is left for transformers to parse
        self._scanner, self._writer = Scanner(self.codes), DeltaWriter(self.codes)
        self._calls = CallReader(self._scanner, self._writer, tools) if tools else None
        self._is_all_content = False  # from here on, so the text needs no scanning
        in_channels = self.format.thinking == Thinking.IN_CHANNELS
        self._steps = self._messages() if in_channels else self._answer()

    @property
    def is_done(self) -> bool:
        return self._calls is not None and self._calls.is_done

    @property
    def has_whole_calls(self) -> bool:
        return self._writer.calls > 0 and not self._writer.in_call

    def feed(self, text: str, *, last: bool) -> Delta:
        if self._is_all_content:
            return Delta(0, self.codes.decode(text))
        self._scanner.add(text, last=last)
        self._writer.delta = delta = Delta()
        next(self._steps, None)
        return delta

    def _answer(self) -> Waiting[None]:
        scanner, writer = self._scanner, self._writer
        yield from self._reasoning()
        if self.tools and self._calls:
            yield from self._content_and_calls(self.tools, self._calls)
        if not self.is_done:
            writer.content(writer.take_space() + scanner.rest())
            self._is_all_content = True

    def _reasoning(self) -> Waiting[None]:
        scanner, writer, (opening, closing) = self._scanner, self._writer, self.format.reasoning
        if self.format.thinking == Thinking.NO:
            return
        if self.format.thinking == Thinking.MAYBE:
            writer.trim((yield from scanner.span()))
            if not (yield from scanner.take(opening)):
                return
            writer.take_space()
        yield from scanner.span()
        found = yield from scanner.until([closing], lambda new: writer.reasoning(writer.trim(new)))
        space = writer.take_space()
        writer.reasoning("" if found else space)
        yield from scanner.span()

    def _content_and_calls(self, tools: ToolSet, calls: CallReader) -> Waiting[None]:
        scanner, writer, call_format = self._scanner, self._writer, tools.format
        openings = [call_format.opening]
        if call_format.syntax == CallSyntax.XML and not tools.constrained:
            openings.append(formats.FUNCTION)  # Qwen3-Coder often leaves out the first tag
        opening: str | None = ""
        while True:
            if call_format.opening:
                opening = yield from scanner.until(openings, self._trimmed_content)
            if opening is None:
                return
            if call_format.syntax == CallSyntax.DECLARED:
                rest, _ = yield from scanner.text_until()
                self.declared_calls = opening + writer.decode(rest)
                writer.take_space()
            elif (yield from calls.read(opening)):
                if calls.is_done:
                    return
                yield from scanner.span()
                yield from scanner.take(call_format.closing, or_part=True)
                yield from scanner.span(BETWEEN_CALLS)
            elif not opening:
                return

    def _trimmed_content(self, text: str) -> None:
        self._writer.content(self._writer.trim(text))

    def _messages(self) -> Waiting[None]:
        """In harmony, an answer is a series of messages. Each header names a channel."""
        scanner, writer, ends = self._scanner, self._writer, (formats.END, formats.CALL)
        begun = set[bool]()
        while not self.is_done and (yield from scanner.peek()):
            header, text = yield from self._header()
            recipient = RECIPIENT.search(header)
            if self._calls and recipient and recipient[1] != "assistant":
                scanner.record()
                if (yield from self._calls.json_arguments(recipient[1])):
                    continue
                text += scanner.recorded()
            is_reasoning = f"{formats.CHANNEL}analysis" in header
            sink = writer.reasoning if is_reasoning else writer.content
            if is_reasoning in begun and (yield from scanner.peek()):
                sink("\n")
            begun.add(is_reasoning)
            sink(text)
            yield from scanner.until(ends, sink)

    def _header(self) -> Waiting[tuple[str, str]]:
        """Also returns any text of the message that was read in looking for its header."""
        scanner = self._scanner
        space = yield from scanner.span()
        for first in (formats.CHANNEL, formats.START, formats.CONSTRAIN, "to="):
            if (yield from scanner.take(first)):
                rest, end = yield from scanner.text_until(formats.MESSAGE)
                header = first + self.codes.decode(rest)
                return header, "" if end else HEADER_WORDS.sub("", header, count=1)
        return "", space
