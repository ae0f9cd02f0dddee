"""Admission from an estimate, before a request is prepared."""

from dataclasses import replace

import pytest

from headway.scheduling import Tenant, admission
from tests.scheduling.simulation import BULK, LLM, SMALL, STANDARD, Simulation, generating, tenants
from tests.sweeps import sampled

ANYONE = Tenant("anyone")
STRICT = replace(STANDARD, max_queue_ms=4000)
pytestmark = pytest.mark.parametrize("seed", sampled(range(4), 2))


class Front:
    """Asks for a ticket on arrival, prepares one request at a time, and then submits it."""

    def __init__(self, sim, prepare_ms):
        self.requests, self.refused = [], 0
        self._sim, self._prepare_ms, self._free_ms = sim, prepare_ms, 0

    def send(self, tenant, tier, plan, lengths, estimate=None, **options):
        def submit():
            self.requests.append(sim.submit(tenant, tier, plan, lengths, ticket=ticket, **options))

        sim, ticket = self._sim, next(self._sim.ids)
        asked = (estimate or lengths, sim.now, options.get("max_new_tokens", 0))
        if sim.scheduler.admit(ticket, tenant, tier, plan.name, *asked):
            self.refused += 1
        else:
            self._free_ms = max(self._free_ms, sim.now) + self._prepare_ms
            sim.at(self._free_ms, submit)

    @property
    def longest_wait_ms(self):
        assert all(request.served for request in self.requests)
        return max(request.started - request.arrived for request in self.requests)


def warmed_up(seed, plan=SMALL):
    sim = Simulation(seed, [plan], lanes=1 if plan.divisible else None)
    sim.submit(Tenant("first"), BULK, plan, [250] * 100)
    sim.run()
    return sim


@pytest.mark.parametrize("senders", [1, 3])
def test_a_burst_is_refused_before_any_of_it_is_prepared(seed, senders):
    sim = warmed_up(seed)
    front = Front(sim, prepare_ms=12)
    for tenant in tenants(senders) * (120 // senders):
        front.send(tenant, STRICT, SMALL, [250] * 4)
    assert front.refused >= 80
    sim.run()
    assert 0.7 * STRICT.max_queue_ms < front.longest_wait_ms <= STRICT.max_queue_ms


def test_an_admitted_request_is_not_rejected_whatever_arrives_meanwhile(seed):
    sim = warmed_up(seed)
    front = Front(sim, prepare_ms=100)
    front.send(ANYONE, STRICT, SMALL, [250] * 4, estimate=[10] * 4)
    rivals = [sim.submit(ANYONE, STRICT, SMALL, [250] * 4) for _ in range(60)]
    sim.submit(Tenant("other"), STRICT, SMALL, [250] * 200)
    assert rivals[-1].endings
    sim.run()
    assert [request.served for request in front.requests] == [True]


def test_a_ticket_holds_its_place_against_its_own_class_until_it_is_cancelled(seed):
    sim, large = warmed_up(seed), [250] * 200
    assert sim.scheduler.admit(-1, ANYONE, STRICT, SMALL.name, large, sim.now) is None
    assert sim.submit(ANYONE, STRICT, SMALL, large).endings
    assert not sim.submit(ANYONE, STRICT, SMALL, [10]).endings
    assert not sim.submit(Tenant("other"), STRICT, SMALL, large).endings
    sim.scheduler.cancel([-1], sim.now)
    assert not sim.submit(ANYONE, STRICT, SMALL, large).endings
    assert not sim.scheduler._admission._preparing


@pytest.mark.parametrize("errors", [[1], [0.2], [5], [0.1, 0.3, 1, 4]], ids=str)
def test_wrong_estimates_do_not_get_a_flood_past_the_limit(seed, errors):
    def send():
        estimate = [200] * 2
        lengths = [int(200 * sim.random.choice(errors))] * 2
        front.send(ANYONE, STRICT, SMALL, lengths, estimate)

    sim = warmed_up(seed)
    front = Front(sim, prepare_ms=2)
    gap_ms = SMALL.request_ms([int(200 * sum(errors) / len(errors))] * 2) / sim.lanes / 3
    for number in range(int(12_000 / gap_ms)):
        sim.at(sim.now + number * gap_ms, send)
    sim.run()
    assert 0.5 * STRICT.max_queue_ms < front.longest_wait_ms < 1.25 * STRICT.max_queue_ms


def test_a_burst_with_a_cached_prefix_is_not_refused_for_its_size(seed):
    sim = warmed_up(seed, LLM)
    front = Front(sim, prepare_ms=5)
    options = {"shared": 2000, "script": generating(4), "max_new_tokens": 4}
    sim.submit(ANYONE, STRICT, LLM, [2020], **options)
    for count in (1, 40):
        sim.run()
        for _ in range(count):
            front.send(ANYONE, STRICT, LLM, [2020], **options)
    sim.run()
    assert not front.refused
    assert front.longest_wait_ms <= STRICT.max_queue_ms


def test_tickets_count_toward_kv_memory(seed):
    sim = warmed_up(seed, plan := replace(LLM, blocks=64))
    front = Front(sim, prepare_ms=5)
    for _ in range(40):
        front.send(ANYONE, STRICT, plan, [200], script=generating(100), max_new_tokens=100)
    sim.run()
    assert 0.4 * STRICT.max_queue_ms < front.longest_wait_ms <= 1.1 * STRICT.max_queue_ms


def test_tickets_count_toward_the_job_limit(seed, monkeypatch):
    monkeypatch.setattr(admission, "MAX_JOBS", 100)
    front = Front(Simulation(seed, [SMALL]), prepare_ms=5)
    for _ in range(50):
        front.send(ANYONE, replace(BULK, max_queue_ms=1e12), SMALL, [200] * 10)
    assert front.refused == 40
