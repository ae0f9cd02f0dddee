"""A worker as the front sees it: what it holds, and what it has been sent."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

from headway.scheduling.blocks import BLOCK
from headway.scheduling.jobs import Tenant, Tier
from headway.scheduling.plan import TYPICAL_GROWTH, ModelPlan
from headway.scheduling.virtual_time import FlowKey

Role = Literal["both", "prefill", "decode"]

MARK = 4 * BLOCK  # tokens
TIE_BREAK = 0.01  # of the work that a request would pass
SLOWED_BY_PROMPTS = 3  # a stream's steps, while prompts wait


class PlacementRequest(NamedTuple):
    """A request to be placed."""

    tenant: Tenant
    tier: Tier
    model: str
    lengths: Sequence[int]
    growth: int = 0  # the most tokens that each job will add
    marks: Sequence[Hashable] = ()  # one for each MARK tokens of its prompt, with all before them
    work_ms: float | None = None  # where lengths do not tell it
    is_whole: bool = False  # its jobs may not be divided among workers

    @property
    def flow(self) -> FlowKey:
        return self.tenant.name, self.tier.name

    @property
    def weight(self) -> float:
        return self.tenant.weight * self.tier.weight


@dataclass(slots=True)
class Claim:
    """One flow's work at a site."""

    weight: float
    ms: float = 0
    bookings: int = 0
    streams: int = 0


@dataclass(eq=False)
class WorkerLoad:
    role: Role = "both"
    tiers: Collection[str] | None = None  # that it is reserved for
    least_moved: int | None = None  # tokens of a prompt, for it to prefill; None: by the cost
    lanes: int = 1
    is_doubtful: bool = False  # it has not answered lately
    plans: dict[str, ModelPlan] = field(default_factory=dict)
    work_ms: float = 0  # on a lane, streams aside
    weight: float = 0  # of its claims
    claims: dict[FlowKey, Claim] = field(default_factory=dict)
    streams: Counter[str] = field(default_factory=Counter)  # by model
    held: Counter[str] = field(default_factory=Counter)  # their tokens, as they may come to be
    _marks: defaultdict[str, OrderedDict[Hashable, None]] = field(
        default_factory=lambda: defaultdict(OrderedDict)
    )

    @property
    def wait_ms(self) -> float:
        """What its load would add to a newcomer's time."""
        late_ms = [self._crowding_ms(model, 0) for model in self.streams]
        return self.work_ms / self.lanes + max(late_ms, default=0)

    def cached(self, ask: PlacementRequest) -> int:
        """Tokens of its prompt. It is a belief: the worker does not say what it evicts."""
        known = self._marks[ask.model].__contains__
        return MARK * sum(1 for _ in takewhile(known, ask.marks)) if ask.marks else 0

    def remember(self, ask: PlacementRequest) -> None:
        marks = self._marks[ask.model]
        for mark in reversed(ask.marks):  # so that a prefix outlives what follows it
            marks[mark] = None
            marks.move_to_end(mark)
        while len(marks) * MARK > self.plans[ask.model].blocks * BLOCK:
            marks.popitem(last=False)

    def forget(self) -> None:
        self._marks.clear()

    def cost_ms(self, ask: PlacementRequest) -> float:
        """Until its first outputs, on a lane of its own."""
        if ask.work_ms is not None:
            return ask.work_ms
        plan, cached = self.plans[ask.model], self.cached(ask)
        if plan.divisible:  # its jobs have one prompt, which is computed once
            return plan.cost.fixed_ms + plan.price_ms(ask.lengths[0] - cached, cached)
        return plan.request_ms(ask.lengths)

    def first_ms(self, ask: PlacementRequest, cost_ms: float) -> float:
        """It waits for its own flow's work, and for as much of others' as their shares allow."""
        own = self.claims.get(ask.flow)
        own_ms, others = (own.ms, self.weight - own.weight) if own else (0, self.weight)
        shared_ms = (own_ms + cost_ms) * (1 + others / ask.weight)
        return (min(self.work_ms + cost_ms, shared_ms) + TIE_BREAK * self.work_ms) / self.lanes

    def streaming_ms(self, ask: PlacementRequest) -> float:
        """From its first output to its last."""
        if not ask.growth:
            return 0
        steps, jobs = min(ask.growth, TYPICAL_GROWTH), len(ask.lengths)
        tokens = sum(ask.lengths) + jobs * steps
        alone_ms = steps * self._step_ms(ask.model, jobs, tokens)
        slowed_ms = min(self.work_ms / self.lanes, SLOWED_BY_PROMPTS * alone_ms)
        return alone_ms + slowed_ms + self._crowding_ms(ask.model, tokens)

    def _step_ms(self, model: str, jobs: int, tokens: int) -> float:
        return self.plans[model].cost.predict_ms(
            self.streams[model] + jobs, self.held[model] + tokens
        )

    def _crowding_ms(self, model: str, tokens: int) -> float:
        """For more streams than fit its memory, or a step."""
        plan, step_ms = self.plans[model], self._step_ms(model, 0, 0)
        memory = (self.held[model] + tokens) / (plan.blocks * BLOCK)
        fill = max(memory, self.streams[model] / plan.max_rows, step_ms / plan.step_ms)
        return max(fill - 1, 0) * TYPICAL_GROWTH * step_ms if self.streams[model] else 0
