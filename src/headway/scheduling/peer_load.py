"""A worker's load when several fronts send it work. Each front adds the others' to its own."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from headway.scheduling.virtual_time import FlowKey, VirtualTime
from headway.scheduling.worker_load import FlowLoad, PlacementRequest, WorkerLoad

KEPT_SUMMARIES = 4
MAX_PROMPTS = 256  # that a front tells the others of, with each summary
NEGLIGIBLE_MS = 0.01


class FlowSummary(Struct, frozen=True, array_like=True):
    key: FlowKey
    weight: float
    ms: float
    streams: int


class LoadSummary(Struct, frozen=True, array_like=True):
    """The load that one front has on one worker."""

    flows: list[FlowSummary] = []
    streams: dict[str, int] = {}  # by model
    kv_tokens: dict[str, int] = {}


class CachedPrompt(Struct, frozen=True, array_like=True):
    model: str
    prefix_hashes: Sequence[Any]


@dataclass(slots=True)
class PeerFlow:
    """One flow's work at one worker, through all other fronts."""

    virtual_time: VirtualTime
    ms: float = 0
    streams: int = 0
    is_waiting: bool = True
    reported_ms: deque[float] = field(default_factory=lambda: deque(maxlen=KEPT_SUMMARIES))


@dataclass(eq=False)
class SharedWorkerLoad(WorkerLoad):
    """Other fronts' work on a flow counts as one more assignment of that flow."""

    _peers: dict[FlowKey, PeerFlow] = field(default_factory=dict)
    _peer_streams: Counter[str] = field(default_factory=Counter)
    _peer_kv_tokens: Counter[str] = field(default_factory=Counter)
    _unshared: deque[CachedPrompt] = field(default_factory=lambda: deque(maxlen=MAX_PROMPTS))

    @property
    def own_assignments(self) -> int:
        return super().own_assignments - len(self._peers)

    def remember(self, request: PlacementRequest) -> None:
        super().remember(request)
        if request.prefix_hashes:
            self._unshared.append(CachedPrompt(request.model, request.prefix_hashes))

    def take_prompts(self) -> list[CachedPrompt]:
        """The prompts that this front has had cached since the last call."""
        prompts = [*self._unshared]
        self._unshared.clear()
        return prompts

    def summary(self) -> LoadSummary:
        flows = []
        for key, flow in self.flows.items():
            if (peer := self._peers.get(key)) is None:
                flows.append(FlowSummary(key, flow.weight, flow.ms, flow.streams))
            elif flow.assignments > 1:
                own = (flow.ms - peer.ms, flow.streams - peer.streams)
                flows.append(FlowSummary(key, flow.weight, *own))
        streams, tokens = self.streams - self._peer_streams, self.kv_tokens - self._peer_kv_tokens
        return LoadSummary(flows, streams, tokens)

    def set_peers(self, others: Sequence[LoadSummary], virtual_time: VirtualTime) -> None:
        """Takes each other front's latest summary.

        Queued work changes faster than summaries travel. If every front believed one in full, all
        would rush to the same worker at once. So each moves its estimate only part of the way.
        """
        reported: dict[FlowKey, FlowLoad] = {}
        for flow in (flow for summary in others for flow in summary.flows):
            total = reported.setdefault(flow.key, FlowLoad(flow.weight, assignments=1))
            total.ms, total.streams = total.ms + max(flow.ms, 0), total.streams + flow.streams
        for key in [key for key in reported if key not in self._peers]:
            self._add_peer(key, reported[key].weight, virtual_time)
        for key in [*self._peers]:
            self._update_peer(key, reported.get(key), gain=1 / (2 * len(others) + 2))
        _replace(self.streams, self._peer_streams, [each.streams for each in others])
        _replace(self.kv_tokens, self._peer_kv_tokens, [each.kv_tokens for each in others])

    def clear_peers(self) -> None:
        for key in [*self._peers]:
            self._remove_peer(key)
        _replace(self.streams, self._peer_streams, [])
        _replace(self.kv_tokens, self._peer_kv_tokens, [])

    def _add_peer(self, key: FlowKey, weight: float, virtual_time: VirtualTime) -> None:
        if key not in self.flows:
            self.flows[key] = FlowLoad(weight)
            self.weight += weight
        self.flows[key].assignments += 1
        self._peers[key] = PeerFlow(virtual_time)
        virtual_time.enter(key, weight)

    def _update_peer(self, key: FlowKey, reported: FlowLoad | None, gain: float) -> None:
        peer, now = self._peers[key], reported or FlowLoad(0)
        peer.reported_ms.append(now.ms)
        ms = min(peer.ms + gain * (now.ms - peer.ms), max(peer.reported_ms))
        if reported is None and ms < NEGLIGIBLE_MS:
            self._remove_peer(key)
            return
        self._set_peer(key, ms, now.streams)
        if (is_waiting := now.ms >= NEGLIGIBLE_MS) != peer.is_waiting:
            peer.is_waiting = is_waiting
            if is_waiting:  # a new assignment takes the place of the one that has started
                peer.virtual_time.enter(key, now.weight)
                peer.virtual_time.leave(key)
            else:
                peer.virtual_time.start(key)

    def _set_peer(self, key: FlowKey, ms: float, streams: int) -> None:
        peer, flow = self._peers[key], self.flows[key]
        self.work_ms += ms - peer.ms
        flow.ms, flow.streams = flow.ms + ms - peer.ms, flow.streams + streams - peer.streams
        peer.ms, peer.streams = ms, streams

    def _remove_peer(self, key: FlowKey) -> None:
        self._set_peer(key, 0, 0)
        peer = self._peers.pop(key)
        if peer.is_waiting:
            peer.virtual_time.start(key)
        peer.virtual_time.leave(key)
        self.flows[key].assignments -= 1
        if not self.flows[key].assignments:
            self.weight -= self.flows.pop(key).weight
        if not self.flows:
            self.work_ms = self.weight = 0  # resets accumulated rounding errors


def _replace(total: Counter[str], part: Counter[str], new: list[dict[str, int]]) -> None:
    total.subtract(part)
    part.clear()
    for counts in new:
        part.update(counts)
    total.update(part)
