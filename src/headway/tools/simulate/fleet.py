"""A trace on any number of workers, placed as the server would place it."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import cast

from headway.scheduling.admission import queue_timeout_ms
from headway.scheduling.blocks import BLOCK
from headway.scheduling.placement import Assignment, Placement
from headway.scheduling.worker_load import WorkerLoad
from headway.tools.outcomes import TOO_LONG, Outcome
from headway.tools.simulate.agenda import Agenda
from headway.tools.simulate.plain import Policy, run_plain
from headway.tools.simulate.replay import Replay, Run
from headway.tools.simulate.setting import Setting, answer_tokens
from headway.tools.simulate.visits import Visit
from headway.tools.traces.requests import Request


def simulate(setting: Setting, requests: Sequence[Request], policy: Policy | None = None) -> Run:
    """With no policy, Headway's own."""
    if policy:
        return run_shares(setting, shares(setting, requests), policy)
    with _without_collections():
        return Fleet(setting).replay(requests)


class Fleet:
    """Requests name the profile's models."""

    def __init__(self, setting: Setting, *, coasts: bool = True) -> None:
        self.agenda, self.run = Agenda(), Run()
        self.on_end: Callable[[Outcome], None] = lambda _: None
        self._setting, self._placement = setting, Placement()
        sites = setting.sites()
        self._placement.set_sites(sites)
        self._workers = {
            site: Replay(setting, site.plans, self.agenda, self.run, seed, coasts=coasts)
            for seed, site in enumerate(sites)
        }
        self._only = self._workers[sites[0]] if len(sites) == 1 else None
        self._private = count(-1, -1)  # digests of blocks that no other prompt has

    def replay(self, requests: Sequence[Request]) -> Run:
        """They are in order of time."""

        def arrive(request: Request) -> None:
            if following := next(coming, None):
                self.agenda.at(following.at_ms, arrive, following)
            if self._only:
                self._only.foresee(following)
            self.arrive(request)

        is_mixed, coming = len({request.model for request in requests}) > 1, iter(requests)
        for worker in self._workers.values():
            worker.is_mixed = is_mixed
        if first := next(coming, None):
            self.agenda.at(first.at_ms, arrive, first)
        self.agenda.run()
        return self.run

    def arrive(self, request: Request) -> None:
        self.run.outcomes.append(outcome := Outcome(request))
        if (lengths := self._setting.lengths(request)) is None:
            outcome.status = TOO_LONG
            return
        ask, digests = self._setting.ask(request, lengths)
        visit = Visit(outcome, ask, self._setting, self.agenda.now, self.on_end)
        if self._only:
            worker = self._only
            visit.submit(worker, ask, digests, None)
        else:
            parts, prefill = self._placement.place(ask)
            worker = self._workers[parts[0].site]
            if prefill:
                self._split(visit, digests, parts[0], prefill)
            for part in () if prefill else parts:
                visit.submit(self._workers[part.site], part.ask, digests, part)
        alone_ms = worker.plans[ask.model].alone_ms(
            lengths, self._setting.profile.lanes, ask.growth
        )
        self.agenda.at(self.agenda.now + queue_timeout_ms(ask.tier, alone_ms), Visit.expire, visit)

    def _split(
        self, visit: Visit, known: list[bytes], decode: Assignment, prefill: Assignment
    ) -> None:
        """Pages move as they are computed, so only a slow link, or the last chunk's, add time."""

        def prefilled(_: float) -> None:
            plan, now = decoder.plans[decode.ask.model], self.agenda.now
            moved = max(prefill.ask.lengths[0] - decode.cached, 0)
            last = min(moved, plan.cost.tokens_within(plan.step_ms))
            token_ms = self._setting.link_ms(plan.name)
            self.agenda.at(max(now + last * token_ms, visit.started_ms + moved * token_ms), go_on)

        def go_on(_: None) -> None:
            decoder.adopt(decode.ask.model, digests, decode.cached // BLOCK)
            visit.submit(decoder, decode.ask, digests, decode)

        blocks, decoder = prefill.ask.lengths[0] // BLOCK, self._workers[decode.site]
        own = [next(self._private) for _ in range(blocks - len(known))]
        digests = [*known, *cast(list[bytes], own)][:blocks]
        visit.bookings.append(decode)
        visit.submit(self._workers[prefill.site], prefill.ask, digests, prefill, prefilled)


def shares(setting: Setting, requests: Sequence[Request]) -> list[Sequence[Request]]:
    """Each worker's requests, if all were alike, and each request took as long as foreseen.

    That lets a worker be simulated by itself.
    """
    if setting.workers == 1:
        return [requests]
    placement, agenda, sites = Placement(), Agenda(), replace(setting, pools=()).sites()
    placement.set_sites(sites)
    parts: dict[WorkerLoad, list[Request]] = {site: [] for site in sites}
    busy_until = dict.fromkeys(sites, 0.0)
    for request in requests:
        agenda.run(request.at_ms)
        ask, _ = setting.ask(request, setting.lengths(request) or [1])
        [booking] = placement.place(ask._replace(is_whole=True)).parts
        site = booking.site
        parts[site].append(request)
        busy_until[site] = max(busy_until[site], request.at_ms) + booking.left_ms / site.lanes
        agenda.at(busy_until[site], Assignment.give_outputs, booking)
        agenda.at(busy_until[site] + site.streaming_ms(ask), Assignment.release, booking)
    return list(parts.values())


def run_shares(setting: Setting, parts: Iterable[Sequence[Request]], policy: Policy | None) -> Run:
    whole, alone = Run(), replace(setting, workers=1, pools=())
    for part in parts:
        with _without_collections():
            run = run_plain(alone, part, policy) if policy else Fleet(alone).replay(part)
        whole.outcomes += run.outcomes
        whole.busy_ms, whole.padding = whole.busy_ms + run.busy_ms, whole.padding + run.padding
        whole.batches, whole.rows = whole.batches + run.batches, whole.rows + run.rows
    return whole


def least_ms(setting: Setting, request: Request) -> float:
    """Its time on a whole device, in batches so full that their fixed cost is nothing."""
    timing, steps = setting.profile.models[request.model].timing, max(answer_tokens(request) - 1, 0)
    total_ms = 0.0
    for length in setting.lengths(request) or ():
        read = steps * (length + steps // 2)
        total_ms += timing.token_ms * (length + steps) + timing.row_ms * (1 + steps)
        total_ms += timing.pair_ms * (length * length // (2 if steps else 1) + read)
        total_ms += timing.context_ms * (length + read)
    return total_ms / setting.profile.lanes


@contextmanager
def _without_collections() -> Iterator[None]:
    """What is there already is set aside, or each collection would walk the whole trace."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
