"""Placement, virtual time and autoscaling, on a virtual clock."""

import random
from dataclasses import replace

import pytest

from benchmarks.fleet import share_errors
from headway.config import BUILT_IN_TIERS, build_config
from headway.errors import SetupError
from headway.scheduling import Tenant
from headway.scheduling.blocks import BlockPool
from headway.scheduling.placement import Placement
from headway.scheduling.scaling import Scaler
from headway.scheduling.worker_load import PlacementRequest
from headway.tools.outcomes import OK, summarize
from headway.tools.simulate.fleet import Fleet, simulate
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.requests import Request
from tests.sweeps import sampled
from tests.synthetic_traffic import merged, profile, scenario, traffic

INTERACTIVE, STANDARD, BULK = BUILT_IN_TIERS.values()
SPLIT = {"p": {"role": "prefill"}, "d": {"role": "decode"}}


def pooled(workers, **more):
    config = build_config({"workers": workers})
    pools = tuple(config.workers.values())
    return Scenario(profile(**more), config, sum(each.replicas for each in pools), pools=pools)


def placement_on(where):
    placement, loads = Placement(), where.worker_loads()
    placement.set_workers(loads)
    return placement, loads


def chat(length, prefix_hashes=(), tenant="a"):
    return PlacementRequest(Tenant(tenant), INTERACTIVE, "generate", [length], 100, prefix_hashes)


def test_the_least_loaded_and_the_faster_are_chosen():
    placement, (slow, fast) = placement_on(scenario(2))
    slow.plans["embed"].cost.token_ms *= 3
    request = PlacementRequest(Tenant("a"), BULK, "embed", [500])
    chosen = [placement.place(request).parts[0].worker for _ in range(40)]
    assert chosen[0] is fast
    assert 9 <= chosen.count(slow) <= 12


@pytest.mark.parametrize("workers", [3, 100])
def test_a_cached_prefix_draws_a_request_until_its_worker_is_too_busy(workers):
    placement, _ = placement_on(scenario(workers))
    request = chat(2000, range(31))
    [first] = placement.place(request).parts
    first.start()
    first.release()
    assert all(placement.best(request) is first.worker for _ in range(20))
    first.worker.work_ms = 100_000
    assert placement.best(request) is not first.worker


def test_pools_are_kept_for_their_tiers():
    tables = {"live": {"tiers": ["interactive"]}, "deep": {"tiers": ["bulk"]}}
    placement, (live, deep) = placement_on(pooled(tables))
    found = [placement.fitting("embed", tier) for tier in BUILT_IN_TIERS]
    assert found == [[live], [live, deep], [deep]]
    placement.set_workers([live, deep], [live])
    assert not placement.place(PlacementRequest(Tenant("a"), BULK, "embed", [5])).parts


def test_a_suspect_worker_is_a_last_resort():
    placement, loads = placement_on(pooled(SPLIT | {"other": {}}))
    for load, expected in zip(loads, [loads[1:], loads[2:], loads[1:]], strict=True):
        load.is_unresponsive = True
        placement.set_workers(loads)
        assert placement.fitting("generate", "bulk") == expected
        assert not placement.fitting("generate", "bulk", prefills=True)


def test_a_lead_counts_only_among_workers_that_take_the_same_requests():
    tables = {"a": {"tiers": ["interactive"]}, "b": {"tiers": ["bulk"], "replicas": 2}}
    for more, groups in (({}, 2), ({"c": {}}, 1)):
        placement, _ = placement_on(pooled(tables | more))
        assert len(set(map(id, placement.virtual_time_of.values()))) == groups


def test_a_large_request_is_divided():
    placement, loads = placement_on(scenario(4))
    loads[0].work_ms = 10**6
    parts = placement.place(PlacementRequest(Tenant("a"), BULK, "embed", [100] * 1000)).parts
    assert {part.worker for part in parts} == set(loads)
    assert [(part.first, len(part.request.lengths)) for part in parts] == [
        (250 * n, 250) for n in range(4)
    ]


def test_only_a_prompt_worth_moving_is_split():
    placement, (prefill, decode) = placement_on(pooled(SPLIT))
    assert placement.place(chat(100)).prefill is None
    placed = placement.place(chat(2000, range(31)))
    assert (placed.prefill.worker, placed.parts[0].worker) == (prefill, decode)
    assert placement.place(chat(2000, range(31))).prefill
    placed.parts[0].start()
    assert placement.place(chat(2000, range(31))).prefill is None  # it is there now
    placement.set_workers([prefill, decode], [decode])
    assert placement.place(chat(2000)).prefill is None


@pytest.mark.parametrize("seed", sampled(range(3), 1))
def test_every_request_ends_and_nothing_stays_assigned(seed):
    tables = SPLIT | {"more": {"replicas": 2, "max_batch_size": 4}}
    rng, where = random.Random(seed), pooled(tables, kv_blocks=400, kv_token_bytes=10**5)
    requests = merged(
        traffic(20, 15, (10, 3000), (1, 200), seed, tenant="a", cached=256),
        traffic(20, 15, (5, 500), seed=seed, tenant="b"),
        [Request(rng.uniform(0, 15e3), (400,) * 200, model="embed") for _ in range(8)],
    )
    fleet, ended = Fleet(where), []
    fleet.on_end = ended.append
    outcomes = fleet.replay(requests).outcomes
    assert sorted(map(id, ended)) == sorted(map(id, outcomes))
    assert 0 < sum(each.status == OK for each in outcomes) < len(requests)
    for load, worker in fleet._workers.items():
        assert (load.flows, load.work_ms, load.kv_tokens.total(), load.streams.total()) == (
            {},
            0,
            0,
            0,
        )
        assert (len(worker.scheduler), worker.scheduler.kv_use()) == (0, {"generate": 0})


def test_shares_hold_over_all_workers():
    assert max(share_errors(4, 40, 16)) < 0.05
    assert max(share_errors(4, 40, 2, leads=False)) > 0.25


def test_queries_and_streams_go_on_beside_a_flood_on_every_worker():
    flood = [Request(0.1 * n, (500,) * 100, model="embed", tenant="flood") for n in range(30)]
    queries = traffic(20, 20, (5, 25), tenant="search")
    chats = traffic(1, 20, (20, 50), (50, 50), tenant="flood")
    outcomes = simulate(scenario(4), merged(flood, queries, chats)).outcomes
    live = [each for each in outcomes if len(each.request.lengths) == 1]
    assert all(each.status == OK and each.first_ms < 500 for each in live)


def test_splitting_spares_streams_and_a_slow_link_costs_first_tokens():
    requests = merged(
        traffic(1, 30, (20, 40), (200, 200), workload="chat"),
        traffic(1.5, 30, (2000, 3000), (1, 1), seed=1, workload="long"),
    )

    def summary(where, workload):
        outcomes = simulate(where, requests).outcomes
        return summarize([each for each in outcomes if each.request.workload == workload])

    split = pooled(SPLIT, kv_token_bytes=10**5)
    assert summary(split, "chat").gap_ms.p95 < 0.7 * summary(scenario(2), "chat").gap_ms.p95
    fast, slow = (summary(replace(split, link_gbps=n), "long").total_ms.p50 for n in (100, 0.5))
    assert slow > 3 * fast


def test_fast_forward_among_workers_changes_little():
    requests = traffic(6, 30, (50, 400), (20, 300))
    skipped, stepped = (
        summarize(Fleet(scenario(3), fast_forwards=fast_forwards).replay(requests).outcomes)
        for fast_forwards in (True, False)
    )
    assert skipped.total_ms.mean == pytest.approx(stepped.total_ms.mean, rel=0.03)
    assert skipped.first_output_ms.mean == pytest.approx(stepped.first_output_ms.mean, rel=0.05)


def test_imported_blocks_are_only_cache():
    pool, digests = BlockPool(4), [bytes([n]) for n in range(6)]
    held = pool.allocate()
    taken = pool.begin_import(digests[:2], 0, 9)
    assert list(taken) == [0, 1]
    assert not pool.find(digests)  # until they are written
    pool.end_import(digests[:2], taken)
    pool.end_import(digests, taken := pool.begin_import(digests, 2, 9))
    assert (list(taken), len(pool.find(digests)), pool.available) == ([2], 3, 3)
    assert held not in pool.find(digests)


def test_scaling_waits_out_bursts_and_lulls():
    def changes(ready, starting, wait_ms, demand, seconds):
        return [
            scaler.change(1000 * next(clock), ready, starting, wait_ms, demand)
            for _ in range(seconds)
        ]

    scaler, clock = Scaler(1, 3, 1000, 10_000), iter(range(1000))
    assert changes(1, 0, 5000, 1, 2) + changes(1, 0, 0, 0, 20) == [0] * 22
    assert changes(1, 0, 5000, 1, 3) == [0, 0, 1]
    assert not any(changes(1, 1, 5000, 1, 20) + changes(3, 0, 5000, 3, 20))
    assert not any(changes(2, 0, 0, 0.7, 20))
    assert changes(2, 0, 0, 0.3, 11) == [0] * 10 + [-1]


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        ({"w": {"models": ["a"]}}, "models.b: no worker has it"),
        ({"w": {"models": ["a", "bb"]}}, "did you mean b"),
        ({"w": {"role": "prefill"}}, 'needs a "decode" one'),
        ({"w": {"tiers": ["bluk"]}}, "did you mean bulk"),
        ({"w": {"max_replicas": 2}}, r"add \[cluster\]"),
        ({"w": {"replicas": 3, "max_replicas": 2}}, "at least replicas"),
        ({"w": {"min_prompt_tokens": 9}}, "only for role"),
    ],
)
def test_invalid_pools_are_reported(workers, words):
    with pytest.raises(SetupError, match=words):
        build_config({"models": {"a": {"source": "a"}, "b": {"source": "b"}}, "workers": workers})
