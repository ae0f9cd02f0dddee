import random
from dataclasses import replace

import pytest

from headway.scheduling import Job, Rejected, Scheduler, Tenant, admission
from tests.scheduling.simulation import BULK, INTERACTIVE, SMALL, STANDARD, Simulation, tenants
from tests.sweeps import sampled

STRICT = replace(STANDARD, max_queue_ms=2000)
pytestmark = pytest.mark.parametrize("seed", sampled(range(4), 2))


def test_admitted_requests_start_within_a_set_limit(seed):
    sim = Simulation(seed, [SMALL])
    flooder, rival = tenants(2)
    sim.flood(rival, STANDARD, SMALL, sim.texts(40, 200, 250), clients=4, end=40_000)
    sent = sim.poisson(flooder, STRICT, SMALL, sim.texts(6, 200, 250), 10, 5000, 30_000)
    sim.run()
    waits = [request.started - request.arrived for request in sent if request.served]
    assert len(waits) < len(sent) / 2
    assert 0.8 * STRICT.max_queue_ms < max(waits) < 1.4 * STRICT.max_queue_ms


def test_a_refusal_is_whole_and_its_retry_time_is_true(seed):
    sim = Simulation(seed, [SMALL])
    anyone, lengths = Tenant("anyone"), [250] * 100
    sim.submit(anyone, STRICT, SMALL, lengths)
    sim.run()  # lets the cost model settle
    sim.submit(anyone, STRICT, SMALL, lengths)
    refused = sim.submit(anyone, STRICT, SMALL, lengths)
    assert [type(event) for event in refused.endings] == [Rejected] * 100
    retry_ms = refused.endings[0].retry_after_ms
    sim.run(until=refused.arrived + 0.4 * retry_ms)
    assert sim.submit(anyone, STRICT, SMALL, lengths).endings
    sim.run(until=refused.arrived + 1.4 * retry_ms)
    assert not sim.submit(anyone, STRICT, SMALL, lengths).endings


def test_only_the_flooding_class_is_refused(seed):
    sim = Simulation(seed, [SMALL])
    flooder, neighbor = tenants(2)
    flood = sim.poisson(flooder, STRICT, SMALL, sim.texts(20, 200, 250), 10, 0, 10_000)
    own = sim.poisson(flooder, STRICT, SMALL, sim.texts(1, 5, 20), 5, 0, 10_000)
    other = sim.poisson(neighbor, STRICT, SMALL, sim.texts(2, 200, 250), 1, 0, 10_000)
    sim.run()
    assert not all(request.served for request in flood)
    assert all(request.served for request in own + other)


def test_plain_ingestion_is_queued_and_an_endless_one_is_not(seed):
    sim = Simulation(seed, [SMALL])
    texts = sim.texts(1000, 5, 60)
    sent = [sim.submit(Tenant("anyone"), INTERACTIVE, SMALL, texts()) for _ in range(80)]
    assert not any(request.endings for request in sent[:16])
    assert sent[-1].endings


def test_the_number_of_jobs_is_bounded(seed, monkeypatch):
    monkeypatch.setattr(admission, "MAX_JOBS", 100)
    sim = Simulation(seed, [SMALL])
    patient = replace(BULK, max_queue_ms=1e12)
    flood = [sim.submit(Tenant("flooder"), patient, SMALL, [200] * 10) for _ in range(50)]
    assert sum(not request.endings for request in flood) == 10
    crowd = [sim.submit(tenant, patient, SMALL, [200] * 10) for tenant in tenants(50)]
    assert not crowd[0].endings
    assert len(sim.scheduler) == 200


def test_under_lasting_overload_what_is_admitted_starts_in_time(seed):
    """This holds while smaller requests and another tenant's queries keep going first."""
    sim, tier = Simulation(seed, [SMALL]), replace(INTERACTIVE, max_queue_ms=3000)
    sim.poisson(
        Tenant("search"), INTERACTIVE, SMALL, sim.texts(1, 20, 40), 15 * sim.lanes, 0, 40_000
    )
    sim.poisson(Tenant("flood"), tier, SMALL, sim.texts(1, 40, 60), 15 * sim.lanes, 0, 40_000)
    large = sim.poisson(Tenant("flood"), tier, SMALL, sim.texts(2, 200, 250), 25, 0, 40_000)
    sim.run()
    # At first, admission has no arrival rate to forecast from.
    waits_ms = [e.started - e.arrived for e in large if e.served and e.arrived > 3000]
    assert len(waits_ms) < len(large) / 2
    assert 0.5 * tier.max_queue_ms < max(waits_ms) < 1.25 * tier.max_queue_ms


@pytest.mark.parametrize("count", [5, 2000])
def test_requests_that_arrive_together_are_treated_as_if_in_turn(count, seed):
    def outcome(submit):
        scheduler, pick = Scheduler(), random.Random(seed).choice
        scheduler.add_model(replace(SMALL, cost=replace(SMALL.cost)))
        jobs = [Job(n, Tenant("t"), INTERACTIVE, "small", pick([9, 9, 200])) for n in range(count)]
        rejected = [event.job for event in submit(scheduler, [([j], None, None) for j in jobs])]
        batches = []
        while batch := scheduler.next_batch(0):
            batches.append([piece.job.id for piece in batch.slices])
        return rejected, batches

    together = outcome(lambda scheduler, requests: scheduler.submit_all(requests, 0))
    in_turn = outcome(lambda s, requests: [e for r in requests for e in s.submit(r[0], 0)])
    assert together == in_turn
    assert bool(together[0]) == (count > 5)
