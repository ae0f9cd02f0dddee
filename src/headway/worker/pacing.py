"""Keeps launches a little ahead of a device, or a pause would come after all of a batch's work."""

from collections import deque
from math import inf

from headway.models.runner import DeviceEvent, Stream
from headway.scheduling import Batch

# Of launched work: enough to complete one batch and prepare the next meanwhile.
AHEAD_MS, ROW_AHEAD_MS = 10, 0.05
MIN_POINTS_AHEAD = 2

PointCounts = dict[tuple[str, int], int]  # the pause points in a batch, by model and size


class Pacer:
    """Paces one batch, by the number of pause points that the last batch of its size had."""

    def __init__(self, stream: Stream | None, batch: Batch, counts: PointCounts) -> None:
        self._stream, self._counts, self._points = stream, counts, 0
        self._key = (batch.model, batch.tokens.bit_length())
        self._launched = deque[DeviceEvent]()
        part = (AHEAD_MS + ROW_AHEAD_MS * len(batch.slices)) / batch.predicted_ms
        self._most = inf if part >= 1 else max(part * counts.get(self._key, 0), MIN_POINTS_AHEAD)

    def at_pause_point(self) -> DeviceEvent | None:
        """What to wait for before launching more."""
        self._points += 1
        if self._stream is None or self._most == inf:
            return None
        self._launched.append(self._stream.record())
        return self._launched.popleft() if len(self._launched) > self._most else None

    def on_launched(self) -> None:
        self._counts[self._key] = self._points
