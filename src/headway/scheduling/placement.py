"""Which worker a request goes to. The server and the simulator both ask here."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from headway.scheduling.blocks import BLOCK
from headway.scheduling.jobs import Lead
from headway.scheduling.plan import TYPICAL_GROWTH
from headway.scheduling.virtual_time import VirtualTime
from headway.scheduling.worker_load import Claim, PlacementRequest, WorkerLoad

MOST_COMPARED = 12  # of more workers, so many are, in turn; and those that last had its prefix
MAX_PREFIXES = 100_000
LEAST_PART = 1  # full batches: a large request is divided among workers in parts of no less

Offer = tuple[frozenset[str], frozenset[str] | None]  # a site's models and tiers


@dataclass(eq=False, slots=True)
class Assignment:
    """A request's jobs at one site. Whoever has it says how they get on, and releases it."""

    site: WorkerLoad
    ask: PlacementRequest
    first: int  # the index of its first job in the request
    left_ms: float
    lead: Lead
    cached: int  # tokens, as is believed
    standings: VirtualTime
    jobs: int  # that have given no output
    has_started: bool = False
    is_released: bool = False

    def start(self) -> None:
        if not self.has_started:
            self.site.remember(self.ask)
            self._stop_waiting()

    def give_output(self) -> None:
        if self.jobs and not self.is_released:
            self._work(-self.left_ms / self.jobs)
            self.jobs -= 1

    def give_outputs(self) -> None:
        self.start()
        while self.jobs and not self.is_released:
            self.give_output()

    def release(self) -> None:
        if self.is_released:
            return
        site, ask, self.is_released = self.site, self.ask, True
        if not self.has_started:
            self._stop_waiting()
        self._work(-self.left_ms)
        self._streams(-1)
        self.standings.leave(ask.flow)
        claim = site.claims[ask.flow]
        claim.bookings -= 1
        if not claim.bookings:
            site.weight -= site.claims.pop(ask.flow).weight
        if not site.claims:
            site.work_ms = site.weight = 0  # sheds rounding errors

    def take_up(self, cost_ms: float) -> None:
        site, ask = self.site, self.ask
        if ask.flow not in site.claims:
            site.claims[ask.flow] = Claim(ask.weight)
            site.weight += ask.weight
        site.claims[ask.flow].bookings += 1
        self._work(cost_ms)
        self._streams(1)

    def _stop_waiting(self) -> None:
        self.has_started = True
        self.standings.start(self.ask.flow)

    def _work(self, ms: float) -> None:
        self.left_ms += ms
        self.site.work_ms += ms
        self.site.claims[self.ask.flow].ms += ms

    def _streams(self, sign: int) -> None:
        site, ask, jobs = self.site, self.ask, len(self.ask.lengths)
        if ask.growth:
            site.streams[ask.model] += sign * jobs
            site.claims[ask.flow].streams += sign * jobs
            site.held[ask.model] += sign * (sum(ask.lengths) + jobs * _steps(ask))


class PlacementResult(NamedTuple):
    parts: list[Assignment]  # none, if no worker can take it now
    prefill: Assignment | None = None


class Placement:
    def __init__(self) -> None:
        self.standings: dict[WorkerLoad, VirtualTime] = {}
        self._standings_by_group = defaultdict[frozenset[Offer], VirtualTime](VirtualTime)
        self._all: Sequence[WorkerLoad] = []
        self._open: set[WorkerLoad] = set()
        self._fitting: dict[tuple[str, str, bool], list[WorkerLoad]] = {}
        self._homes: OrderedDict[Hashable, WorkerLoad] = OrderedDict()  # by a prefix's mark
        self._turn = 0

    def set_sites(
        self, sites: Sequence[WorkerLoad], open_: Iterable[WorkerLoad] | None = None
    ) -> None:
        """Whenever one comes, goes or gains a model. Those not `open_` still hold their tiers."""
        self._all, self._open = sites, set(sites if open_ is None else open_)
        self._fitting, self.standings = {}, {}
        for group in _groups(set(map(_offer, sites))):
            members = [site for site in sites if _offer(site) in group]
            standings = self._standings_by_group[group]
            standings.workers = len(self._open.intersection(members))
            self.standings |= dict.fromkeys(members, standings)

    def fitting(self, model: str, tier: str, *, prefills: bool = False) -> list[WorkerLoad]:
        """A tier that no pool of this model is for may use any. One in doubt is a last resort."""
        if (key := (model, tier, prefills)) not in self._fitting:
            able = [s for s in self._all if model in s.plans and _prefills(s, model) == prefills]
            own = [site for site in able if site.tiers is None or tier in site.tiers]
            open_ = [site for site in (own if prefills else own or able) if site in self._open]
            sound = [site for site in open_ if not site.is_doubtful]
            self._fitting[key] = sound if prefills else sound or open_
        return self._fitting[key]

    def best(self, ask: PlacementRequest) -> WorkerLoad | None:
        sites = self.fitting(ask.model, ask.tier.name)
        return self._soonest(ask, sites) if sites else None

    def place(self, ask: PlacementRequest) -> PlacementResult:
        sites = self.fitting(ask.model, ask.tier.name)
        if not sites:
            return PlacementResult([])
        if ask.growth:
            return self._place_answer(ask, sites)
        parts: list[Assignment] = []
        for first, part in self._parts(ask, sites):
            # One part each, or a worker could refuse the second for the first.
            taken = {booking.site for booking in parts}
            free = [site for site in sites if site not in taken] if taken else sites
            parts.append(self._book(self._soonest(part, free), part, len(sites), first))
        return PlacementResult(parts)

    def _place_answer(self, ask: PlacementRequest, sites: list[WorkerLoad]) -> PlacementResult:
        site = self._soonest(ask, sites)
        prefill = None
        if movers := self._movers(site, ask):
            # The last token is left for where it decodes, since its logits are needed there.
            whole_blocks = (ask.lengths[0] - 1) // BLOCK * BLOCK
            part = ask._replace(lengths=[whole_blocks], growth=0)
            prefill = self._book(self._soonest(part, movers), part, len(movers))
        booked = ask._replace(work_ms=0) if prefill else ask
        return PlacementResult([self._book(site, booked, len(sites))], prefill)

    def _movers(self, site: WorkerLoad, ask: PlacementRequest) -> list[WorkerLoad]:
        """Where its prompt could be prefilled instead, if that is worth it.

        By default it is when the prompt would take more than one of the streams' steps.
        """
        if site.role != "decode" or ask.work_ms is not None or ask.lengths[0] <= BLOCK:
            return []
        movers = self.fitting(ask.model, ask.tier.name, prefills=True)
        if movers and (least := movers[0].least_moved) is not None:
            return movers if ask.lengths[0] - site.cached(ask) >= least else []
        return movers if site.cost_ms(ask) > site.plans[ask.model].step_ms else []

    def _parts(
        self, ask: PlacementRequest, sites: list[WorkerLoad]
    ) -> Iterator[tuple[int, PlacementRequest]]:
        tokens, plan = sum(ask.lengths), sites[0].plans[ask.model]
        count = min(len(sites), tokens // (LEAST_PART * plan.max_tokens * sites[0].lanes))
        if count < 2 or ask.is_whole:
            yield 0, ask
            return
        first = size = 0
        for end, length in enumerate(ask.lengths, 1):
            size += length
            if size >= ceil(tokens / count) or end == len(ask.lengths):
                yield first, ask._replace(lengths=ask.lengths[first:end])
                first, size = end, 0

    def _soonest(self, ask: PlacementRequest, sites: list[WorkerLoad]) -> WorkerLoad:
        def finish_ms(site: WorkerLoad) -> float:
            cost_ms = 0 if self._movers(site, ask) else site.cost_ms(ask)
            moving_ms = 0 if cost_ms else site.cost_ms(ask)
            return site.first_ms(ask, cost_ms) + moving_ms + site.streaming_ms(ask)

        return sites[0] if len(sites) == 1 else min(self._compared(ask, sites), key=finish_ms)

    def _compared(self, ask: PlacementRequest, sites: list[WorkerLoad]) -> list[WorkerLoad]:
        """They start at another each time, so that ties are spread."""
        count = min(len(sites), MOST_COMPARED)
        self._turn += count + 1
        some = [sites[(self._turn + step) % len(sites)] for step in range(count)]
        if count < len(sites):
            homes = {self._homes.get(mark) for mark in _landmarks(ask)}
            some += [site for site in sites if site in homes] if homes - {None} else ()
        return some

    def _book(
        self, site: WorkerLoad, ask: PlacementRequest, among: int, first: int = 0
    ) -> Assignment:
        """A request is put back by no more than it would cost at each of the other workers.

        So a flow keeps some of every worker that it is on. Beside its own streams, it is put back
        by no more than one of their gaps.
        """
        cost_ms, cost = site.cost_ms(ask), site.plans[ask.model].cost
        whole_ms = cost_ms + len(ask.lengths) * _steps(ask) * cost.token_ms
        most_ms, standings = (among - 1) * whole_ms, self.standings[site]
        if (claim := site.claims.get(ask.flow)) and claim.streams:
            most_ms = min(most_ms, ask.tier.gap_ms)
        lead = Lead(standings.enter(ask.flow, ask.weight) * site.lanes, most_ms)
        booking = Assignment(
            site, ask, first, 0, lead, site.cached(ask), standings, len(ask.lengths)
        )
        booking.take_up(cost_ms)
        for mark in _landmarks(ask) if among > MOST_COMPARED else ():
            self._homes[mark] = site
            self._homes.move_to_end(mark)
            if len(self._homes) > MAX_PREFIXES:
                self._homes.popitem(last=False)
        return booking


def _offer(site: WorkerLoad) -> Offer:
    return frozenset(site.plans), None if site.tiers is None else frozenset(site.tiers)


def _groups(offers: set[Offer]) -> Iterator[frozenset[Offer]]:
    """Those that take the same requests. A tenant's lead means nothing outside its group."""

    def meet(one: Offer, other: Offer) -> bool:
        (models, tiers), (other_models, other_tiers) = one, other
        return bool(models & other_models and (not tiers or not other_tiers or tiers & other_tiers))

    while offers:
        group = {offers.pop()}
        while joining := {offer for offer in offers if any(meet(offer, each) for each in group)}:
            group, offers = group | joining, offers - joining
        yield frozenset(group)


def _prefills(site: WorkerLoad, model: str) -> bool:
    return site.role == "prefill" and site.plans[model].divisible


def _steps(ask: PlacementRequest) -> int:
    return min(ask.growth, TYPICAL_GROWTH)


def _landmarks(ask: PlacementRequest) -> list[Hashable]:
    """The marks at each doubling of its length."""
    return [ask.marks[2**power - 1] for power in range(len(ask.marks).bit_length())]
