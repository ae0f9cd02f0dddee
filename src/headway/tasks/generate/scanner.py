"""Reads a text that arrives in pieces. Parsers are generators, which yield to wait for more."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from headway.tasks.generate.stops import safe_end

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
SURROGATES = range(0xD800, 0xE000)


class ControlCodes:
    """Stands in for each control token with a lone surrogate, which decoded text never has.

    So a marker that the model only spells out, as when it quotes a document, stays text.
    """

    def __init__(self, names: Mapping[int, str]) -> None:
        self.by_id = dict(zip(names, map(chr, SURROGATES), strict=False))
        self._names = {ord(code): names[id_] for id_, code in self.by_id.items()}

    def encode(self, marker: str) -> str:
        for code, name in self._names.items():
            marker = marker.replace(name, chr(code))
        return marker

    def decode(self, text: str) -> str:
        return text.translate(self._names) if self._names and not text.isascii() else text


class Scanner:
    """Never goes back, and keeps no more than part of a marker unread, so its work is linear."""

    def __init__(self, codes: ControlCodes) -> None:
        self._codes, self._text, self._at, self._ended = codes, "", 0, False
        self._recorded: list[str] | None = None

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def record(self, before: str = "") -> None:
        self._recorded = [before]

    def recorded(self) -> str:
        """Stops recording, and returns what was read meanwhile."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def rest(self) -> str:
        """Reads all that has arrived."""
        text = self._read(len(self._text))
        self.add("", last=self._ended)
        return text

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def span(self, run: re.Pattern[str] = SPACE) -> Waiting[str]:
        """Reads as far as `run` matches, which must be a class of characters and a star."""
        parts = []
        while (yield from self.peek()):
            found = run.match(self._text, self._at)
            assert found
            parts.append(self._read(found.end()))
            if self._at < len(self._text):
                break
        return "".join(parts)

    def take(self, marker: str, *, or_part: bool = False) -> Waiting[bool]:
        """Reads `marker` if it comes next. With `or_part`, the end of the text may cut it short."""
        marker = self._codes.encode(marker)
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if not marker.startswith(ahead) or (self._ended and not or_part):
                return False
            if self._ended:
                break
            yield
        self._read(self._at + len(ahead))
        return True

    def take_each(self, *markers: str) -> Waiting[bool]:
        """Reads the markers for as long as they come next, each after any white space."""
        for marker in markers:
            yield from self.span()
            if not (yield from self.take(marker)):
                return False
        return True

    def until(
        self, markers: Sequence[str], sink: Sink, *, or_part: bool = False
    ) -> Waiting[str | None]:
        """Passes on the text before the first marker, and returns that marker.

        With `or_part`, the start of a marker at the end of the text is not passed on.
        """
        given = {self._codes.encode(marker): marker for marker in markers}
        ordered = tuple(sorted(given))
        search = _any_of(ordered).search
        while not (found := search(self._text, self._at)):
            end = len(self._text)
            if ordered and (or_part or not self._ended):
                end = self._at + safe_end(self._text[self._at :], ordered)
            sink(self._read(end))
            if self._ended:
                self._read(len(self._text))
                return None
            yield
        sink(self._read(found.start()))
        return given[self._read(found.end())]

    def text_until(self, *markers: str) -> Waiting[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def json_string(self, sink: Sink) -> Waiting[bool]:
        """Passes on a JSON string after its first quote. False if it never closes."""
        while (end := (yield from self.until(("\\", '"'), sink))) == "\\":
            escaped = yield from self.peek()
            sink(end + self._read(self._at + len(escaped)))
        return end is not None

    def json_object(self, sink: Sink, begun: str = "") -> Waiting[bool]:
        """Passes on a JSON object, of which `begun` was read already. False if it never closes."""
        brackets = _ObjectEnd()
        brackets.find(begun, 0)
        while (end := brackets.find(self._text, self._at)) is None:
            sink(self._read(len(self._text)))
            if self._ended:
                return False
            yield
        sink(self._read(end))
        return True

    def _read(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text


@lru_cache(256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class _ObjectEnd:
    """Finds where a JSON object closes, given its pieces in order."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str, start: int) -> int | None:
        for at in range(start, len(text)):
            character = text[at]
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if character == "}" and not self._depth:
                    return at + 1
        return None
