"""Collects what a parser finds in a delta."""

import json
import secrets

from headway.tasks.generate.outputs import Delta, ToolCallDelta
from headway.tasks.generate.scanner import ControlCodes


class DeltaWriter:
    def __init__(self, codes: ControlCodes) -> None:
        self.delta = Delta()
        self.calls = 0
        self.in_call = False
        self.decode = codes.decode
        self._space: list[str] = []  # held back, since it is left out if a marker follows

    def content(self, text: str) -> None:
        self.delta.content += self.decode(text)

    def reasoning(self, text: str) -> None:
        self.delta.reasoning += self.decode(text)

    def trim(self, text: str) -> str:
        """Holds back the white space at the end of `text`."""
        if not (kept := text.rstrip()):
            self._space.append(text)
            return ""
        before, self._space = "".join(self._space), [text[len(kept) :]]
        return before + kept

    def take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def begin_call(self, name: str) -> None:
        self.delta.calls.append(ToolCallDelta(self.calls, "", name, new_call_id()))
        self.calls, self.in_call, self._space = self.calls + 1, True, []

    def arguments(self, text: str) -> None:
        if text:
            self.delta.calls.append(ToolCallDelta(self.calls - 1, self.decode(text)))

    def string_part(self, text: str) -> None:
        """Adds to a JSON string in the arguments."""
        self.arguments(json.dumps(self.decode(text), ensure_ascii=False)[1:-1])

    def end_call(self) -> None:
        self.in_call = False


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
