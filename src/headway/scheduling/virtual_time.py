"""Virtual time over all workers: how far each flow is ahead of its fair share.

A worker's scheduler sees only its own device, so a tenant that sends to every worker would get a
share at each. A request therefore carries its flow's lead, and the worker delays it by that much.
"""

from dataclasses import dataclass
from itertools import count, islice

from headway.scheduling.ranking import Ranking
from headway.scheduling.shares import CREDIT_MS

FlowKey = tuple[str, str]  # a tenant and a tier

MAX_LEAD_MS = 30_000  # of the flow's own device time


@dataclass(eq=False, slots=True)
class FlowTime:
    key: FlowKey
    serial: int
    weight: float = 1
    served: float = 0  # virtual time: device time divided by weight
    open: int = 0  # assignments
    unstarted: int = 0


class VirtualTime:
    def __init__(self) -> None:
        self.workers = 1
        self._clock = 0.0
        self._flows: dict[FlowKey, FlowTime] = {}
        self._waiting: Ranking[FlowTime] = Ranking()
        self._idle: Ranking[FlowTime] = Ranking()  # kept until the clock has passed them
        self._serials = count()

    def enter(self, key: FlowKey, weight: float) -> float:
        """Records a new assignment. Returns the flow's lead, in ms of its own device time."""
        if (flow := self._flows.get(key)) is None:
            flow = self._flows[key] = FlowTime(key, next(self._serials))
        elif not flow.open:
            self._idle.discard(flow)
        least = self._clock - bool(flow.open) * CREDIT_MS / weight
        if least > flow.served or not flow.unstarted:
            flow.served = max(flow.served, least)
            self._waiting.put(flow, (flow.served, flow.serial))
        flow.weight, flow.open, flow.unstarted = weight, flow.open + 1, flow.unstarted + 1
        return max(flow.served - self._clock, 0) * weight

    def start(self, key: FlowKey) -> None:
        flow = self._flows[key]
        flow.unstarted -= 1
        if not flow.unstarted:
            self._waiting.discard(flow)

    def leave(self, key: FlowKey) -> None:
        flow = self._flows[key]
        flow.open -= 1
        if not flow.open:
            self._idle.put(flow, (flow.served, flow.serial))
            self._advance(self._clock)

    def charge(self, key: FlowKey, ms: float) -> None:
        if (flow := self._flows.get(key)) is None:
            return
        flow.served += ms / flow.weight
        for ranking in (self._waiting, self._idle):
            if flow in ranking:
                ranking.put(flow, (flow.served, flow.serial))
        # Skip the least served flows: they may only be waiting for a lane, and want no more.
        passed = min(self.workers, len(self._waiting) // 4)
        marker = next(islice(self._waiting, passed, None), flow)
        self._advance(max(marker.served, flow.served - MAX_LEAD_MS / flow.weight))

    def _advance(self, clock: float) -> None:
        self._clock = max(self._clock, clock)
        while self._idle and self._idle.first_key()[0] <= self._clock:
            self._idle.discard(flow := self._idle.first())
            del self._flows[flow.key]
