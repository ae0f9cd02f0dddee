"""Admission predicts the wait for KV memory."""

from dataclasses import replace

import pytest

from headway.scheduling import Tenant
from tests.scheduling.simulation import (
    BULK,
    INTERACTIVE,
    LLM,
    STANDARD,
    Simulation,
    generating,
    percentile,
    tenants,
)
from tests.sweeps import sampled

ANYONE = Tenant("anyone")
STRICT, PATIENT = (replace(STANDARD, max_queue_ms=ms) for ms in (8000, 1e9))
PLAN = replace(LLM, blocks=128)
pytestmark = pytest.mark.parametrize("seed", sampled(range(3), 2))


def answers(tokens, most=None):
    return {"script": generating(tokens), "max_new_tokens": most or tokens}


@pytest.mark.parametrize(
    ("prompt", "options", "rivals"),
    [
        ((300, 500), answers(100), 0),
        ((1100, 1200), answers(200), 0),
        ((300, 500), answers(30, most=1500), 0),
        ((20, 900), answers(100), 0),
        ((1020, 1100), answers(100) | {"shared": 1000}, 0),
        ((150, 250), answers(100), 2),
    ],
    ids=["alike", "one fits", "short answers", "mixed", "a shared prefix", "beside other flows"],
)
def test_a_flood_waits_for_about_its_limit(seed, prompt, options, rivals):
    sim = Simulation(seed, [PLAN], lanes=1)
    for rival in tenants(rivals):
        sim.flood(rival, PATIENT, PLAN, sim.texts(1, *prompt), 10, end=30_000, **options)
    sent = sim.poisson(ANYONE, STRICT, PLAN, sim.texts(1, *prompt), 8, 0, 20_000, **options)
    sim.run()
    waits_ms = [request.started - request.arrived for request in sent if request.served]
    assert 0.6 * STRICT.max_queue_ms < percentile(waits_ms, 0.9) < 1.2 * STRICT.max_queue_ms


def test_requests_that_would_not_wait_for_a_full_cache_are_admitted(seed):
    sim = Simulation(seed, [PLAN], lanes=1)
    flood = sim.poisson(ANYONE, STRICT, PLAN, lambda: [1100], 4, 0, 10_000, **answers(300))
    short = sim.poisson(ANYONE, STRICT, PLAN, lambda: [30], 1, 0, 10_000, **answers(20))
    hasty = replace(INTERACTIVE, max_queue_ms=500)
    other = sim.poisson(Tenant("other"), hasty, PLAN, lambda: [400], 1, 0, 10_000, **answers(5))
    sim.run()
    assert not all(request.served for request in flood)
    assert all(request.served for request in short + other)


def test_a_request_that_cannot_preempt_is_told_when_the_memory_is_free(seed):
    sim, tier = Simulation(seed, [PLAN], lanes=1), replace(BULK, max_queue_ms=200)
    holder = sim.submit(Tenant("other"), INTERACTIVE, PLAN, [1500], **answers(250))
    sim.run(until=1200)
    [refusal] = sim.submit(ANYONE, tier, PLAN, [1000], **answers(10)).endings
    sim.run()
    assert refusal.retry_after_ms == pytest.approx(holder.ended - 1200, rel=0.3)
