"""From one answer's tokens to the pieces of text that a client is sent."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from headway.protocol.generation import Token
from headway.tasks.generate.parser import OutputParser, ParsedText
from headway.tasks.generate.stops import StopMatcher
from headway.tasks.generate.vocabulary import Vocabulary


@dataclass(slots=True)
class Delta:
    index: int  # of its choice
    parts: ParsedText
    tokens: list[tuple[int, Token]]  # each with where its text begins
    finish: str | None


class OutputProcessor:
    def __init__(
        self,
        index: int,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        parser: OutputParser,
        *,
        opens_text: bool,
    ) -> None:
        self.tokens, self.cached = 0, 0
        self.finish: str | None = None
        self._index, self._vocabulary = index, vocabulary
        self._stops, self._parser = StopMatcher(stops), parser
        self._drops_space = opens_text and vocabulary.opens_with_space
        # Bytes wait here until they make a character. Those that never do are left out.
        self._characters = codecs.getincrementaldecoder("utf-8")("ignore")
        self._written = 0
        self._held: list[tuple[int, Token]] = []

    def take(self, token: Token) -> Delta:
        self.tokens, self.cached = self.tokens + 1, token.cached
        spelled = self._vocabulary.text(token.id)
        text = self._characters.decode(spelled)
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        if spelled or token.finish != "stop":
            self._held.append((self._written, token))
        self._written += len(text)
        parts = self._parser.feed(text, last=token.finish is not None)
        # Stop strings are for the content: they would cut a call in two, or end all at a thought.
        ends = token.finish is not None or self._parser.is_done
        parts.content = self._stops.feed(parts.content, last=ends)
        self.finish = "stop" if self._stops.hit else token.finish
        if self._parser.is_done or (self.finish == "stop" and self._parser.has_whole_calls):
            self.finish = "tool_calls"
        return Delta(self._index, parts, self._release(), self.finish)

    def _release(self) -> list[tuple[int, Token]]:
        """Tokens are held back with their text, or logprobs would give a stop string away."""
        count = sum(offset < self._written - len(self._stops.held) for offset, _ in self._held)
        if self.finish and not self._stops.hit:
            count = len(self._held)
        released, self._held = self._held[:count], self._held[count:]
        return released
