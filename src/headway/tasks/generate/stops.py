"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds text back while it could be the start of a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""  # or, after a hit, cut off
        self.hit = False

    def feed(self, text: str, *, last: bool) -> str:
        text = self.held + text
        found = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        self.hit = bool(found)
        if found:  # the first to be completed, so that it does not matter how text arrives
            cut = min(found)[1]
        else:
            cut = min((safe_end(text, s) for s in self._strings if not last), default=len(text))
        self.held = text[cut:]
        return text[:cut]


def safe_end(text: str, marker: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `marker`."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
