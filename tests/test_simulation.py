"""The simulator, against queueing theory and against itself without fast-forwarding."""

import random
from math import inf

import pytest

from headway.telemetry.profile import Timing
from headway.telemetry.profiler import Sample, fit
from headway.tools.outcomes import OK, REFUSED, TOO_LONG, by_workload, summarize
from headway.tools.simulate.baselines import NO_BATCHING, Policy
from headway.tools.simulate.fleet import Fleet, partition, simulate
from headway.tools.traces.requests import Request
from tests.synthetic_traffic import merged, scenario, traffic


def chat(at_ms, tokens, output, **fields):
    return Request(at_ms, (tokens,), output, "generate", model="generate", **fields)


@pytest.mark.parametrize("policy", [None, NO_BATCHING], ids=["Headway", "plain"])
def test_one_at_a_time_waits_as_pollaczek_and_khinchine_say(policy):
    alone = scenario(config={"tiers": {"interactive": {"max_batch_size": 1}}})
    run = simulate(alone, traffic(60, 200, (50, 50)), policy)  # 10 ms each, so 60% busy
    assert summarize(run.outcomes).total_ms.mean == pytest.approx(10 + 10 * 0.6 / 0.8, rel=0.05)
    assert run.busy_ms == pytest.approx(10 * len(run.outcomes))


@pytest.mark.parametrize("policy", [None, NO_BATCHING], ids=["Headway", "plain"])
def test_a_lone_answer_takes_its_prompt_and_its_steps(policy):
    [outcome] = simulate(scenario(front_ms=3), [chat(500, 100, 21)], policy).outcomes
    assert (outcome.first_ms, outcome.gap_ms) == pytest.approx((3 + 30, 10.2))


def test_static_batches_wait_to_fill_and_a_window_does_not():
    requests = [Request(at_ms, (n,), model="embed") for at_ms, n in ((0, 10), (4, 100), (90, 10))]
    static, window = (simulate(scenario(), requests, Policy(3, ms)) for ms in (inf, 5))
    assert [each.total_ms for each in static.outcomes] == pytest.approx([125, 121, 35])
    assert [each.total_ms for each in window.outcomes] == pytest.approx([30, 26, 11])
    assert (static.padding, window.padding) == (180, 90)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("blocks", [8192, 120], ids=["roomy", "preempting"])
def test_fast_forward_matches_scheduling_every_step(seed, blocks):
    streams = traffic(2, 40, (20, 600), (2, 150), seed, workload="chat")
    queries = traffic(seed % 2 * 5 or 0.1, 40, (5, 20), seed=seed + 9, workload="search")
    runs = [
        Fleet(scenario(kv_blocks=blocks), fast_forwards=fast_forwards).replay(
            merged(streams, queries)
        )
        for fast_forwards in (True, False)
    ]
    quick, exact = (by_workload(run.outcomes) for run in runs)
    assert runs[0].rows == pytest.approx(runs[1].rows, rel=0.02)
    assert runs[0].busy_ms == pytest.approx(runs[1].busy_ms, rel=0.02)
    for name, summary in exact.items():
        assert quick[name].answered == summary.requests
        assert quick[name].total_ms.mean == pytest.approx(summary.total_ms.mean, rel=0.05)
        assert quick[name].first_output_ms.p50 == pytest.approx(
            summary.first_output_ms.p50, rel=0.1
        )


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_flood_is_refused_and_queries_beside_it_are_not(lanes):
    flood = traffic(40 * lanes, 30, (500, 500), workload="flood", tenant="a", tier="flex")
    queries = traffic(5, 30, (10, 10), seed=1, workload="queries", tenant="b")
    ours, plain = (
        by_workload(simulate(scenario(lanes=lanes), merged(flood, queries), policy).outcomes)
        for policy in (None, Policy(32, 10))
    )
    assert ours["flood"].errors[REFUSED] > 0.3 * len(flood)
    assert (ours["queries"].errors, ours["queries"].total_ms.p95 < 25) == ({}, True)
    assert plain["queries"].total_ms.p50 > 5000


def test_a_plain_batch_must_fit_the_kv_cache_too():
    run = simulate(scenario(kv_blocks=16), [chat(0, 100, 1) for _ in range(4)], Policy(4, inf))
    assert [each.total_ms for each in run.outcomes] == pytest.approx([50, 50, 100, 100])


def test_the_prefix_cache_is_a_tenants_own():
    requests = [
        chat(5000 * n, 1100, 2, tenant=t, prefix=(1, 2, 10 + n)) for n, t in enumerate("aab")
    ]
    assert [each.cached for each in simulate(scenario(), requests).outcomes] == [0, 1024, 0]
    off = scenario(config={"models": {"generate": {"source": "x", "prefix_cache": "off"}}})
    assert not any(each.cached for each in simulate(off, requests).outcomes)


def test_an_encoder_cuts_what_a_generator_refuses():
    outcomes = simulate(
        scenario(), [Request(0, (9000,), model="embed"), chat(1, 4000, 200)]
    ).outcomes
    assert [(each.status, each.tokens) for each in outcomes] == [(OK, 4096), (TOO_LONG, 0)]


def test_workers_share_the_load():
    requests = traffic(60, 30, (100, 700))  # well over two workers' worth
    tokens = [sum(each.tokens for each in part) for part in partition(scenario(4), requests)]
    assert max(tokens) < 1.1 * min(tokens)
    assert summarize(simulate(scenario(1), requests).outcomes).errors
    assert summarize(simulate(scenario(4), requests).outcomes).total_ms.p95 < 200


def test_a_profile_recovers_a_device_from_its_noisy_batches():
    device, rng, samples = Timing(8, 0.05, 2e-5, 0.3, 0.002), random.Random(0), []
    for _ in range(1000):
        rows, length, past = rng.randint(1, 40), rng.choice([1, 1, 30, 200]), rng.randint(0, 2000)
        shape = (rows * length, rows * length * (past + length), rows, rows * (past + length))
        samples.append(Sample(*shape, device.ms(*shape) * rng.lognormvariate(0, 0.1)))
    samples[0] = samples[0]._replace(ms=60_000)  # the machine stalled
    found = fit(samples, [])
    assert [found.ms(*s[:4]) / device.ms(*s[:4]) for s in samples] == pytest.approx(
        [1] * 1000, 0.06
    )
    assert found.noise == pytest.approx(0.1, abs=0.01)
