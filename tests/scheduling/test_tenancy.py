"""Isolation, and weights that change while work waits."""

from dataclasses import replace

import pytest

from headway.scheduling import Tenant
from tests.scheduling.simulation import BULK, LLM, PADDED, SMALL, TIERS, Simulation, generating

TENANTS = [Tenant("a"), Tenant("b"), Tenant("walled", 1, "tenant"), Tenant("lone", 1, "request")]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("plan", [SMALL, PADDED, LLM], ids=lambda plan: plan.name)
def test_isolation_holds_and_starves_nobody(seed, plan):
    sim, options = Simulation(seed, [plan]), {"script": generating(20)} if plan.divisible else {}
    floods = [
        sim.flood(
            tenant, sim.random.choice(TIERS), plan, sim.texts(2, 30, 32), 6, end=5000, **options
        )
        for tenant in TENANTS
    ]
    sim.run()
    kinds = set()
    for dispatch in sim.dispatches:
        jobs = [job for job, _, _ in dispatch.batch.slices]
        names = frozenset(job.tenant.name for job in jobs)
        kinds.add((names, len({id(sim.request_of[job.id]) for job in jobs}) > 1))
    assert {kind for kind in kinds if "lone" in kind[0]} == {(frozenset({"lone"}), False)}
    assert {names for names, _ in kinds if "walled" in names} == {frozenset({"walled"})}
    assert {(frozenset({"walled"}), True), (frozenset("ab"), True)} <= kinds
    assert all(request.endings for requests in floods for request in requests)
    assert len(sim.scheduler) == 0


@pytest.mark.parametrize("seed", range(4))
def test_a_new_weight_and_window_apply_to_a_busy_flow(seed):
    sim, in_window = Simulation(seed, [SMALL]), replace(BULK, window_ms=1000)
    sim.flood(Tenant("a"), BULK, SMALL, sim.texts(8, 100, 200), 8)
    sim.flood(Tenant("b"), in_window, SMALL, sim.texts(8, 100, 200), 8, end=10_000)
    sim.flood(Tenant("b", 3), BULK, SMALL, sim.texts(8, 100, 200), 8, start=10_000)
    sim.run(until=15_000)
    sim.device_ms.clear()
    sim.run(until=45_000)
    assert sim.device_ms["b", "bulk"] / sim.device_ms["a", "bulk"] == pytest.approx(3, rel=0.15)
