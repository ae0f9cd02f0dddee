"""The scheduler's guarantees for generation: steps, streams and the KV cache."""

from dataclasses import replace
from itertools import pairwise

from headway.scheduling import Cancelled, Failed, Finished, Tenant
from tests.scheduling.simulation import (
    BULK,
    INTERACTIVE,
    LARGE,
    LLM,
    SMALL,
    STANDARD,
    TIERS,
    Simulation,
    generating,
    percentile,
    tenants,
)

ANYONE = Tenant("anyone")


def _streams(sim, count, tokens, tenant=ANYONE, tier=INTERACTIVE, plan=LLM):
    script = generating(tokens)
    return [
        sim.submit(tenant, tier, plan, sim.texts(1, 20, 40)(), script=script) for _ in range(count)
    ]


def _gaps(streams):
    return [b - a for stream in streams for a, b in pairwise(stream.outputs)]


def _computed(sim):
    return sum(dispatch.batch.tokens for dispatch in sim.dispatches)


def short_prompts_pass_long_ones(seed):
    """A long prompt beside four streams is barely slowed, and delays no stream or short prompt."""
    sim = Simulation(seed, [LLM], lanes=1)
    streams, longs, shorts = _streams(sim, 4, 1500), [], []
    for when in range(2000, 30_000, 2500):
        sim.at(when, lambda: longs.append(sim.submit(ANYONE, INTERACTIVE, LLM, [2000])))
        behind = when + sim.random.uniform(50, 1200)
        sim.at(behind, lambda: shorts.append(sim.submit(ANYONE, INTERACTIVE, LLM, [40])))
    sim.run(until=32_000)
    assert max(short.latency for short in shorts) <= 3 * LLM.request_ms([40])
    assert max(_gaps(streams)) <= 1.1 * INTERACTIVE.gap_ms
    assert max(long.latency for long in longs) <= 1.3 * LLM.cost.predict_ms(2000, 2000 * 1000)


def streams_keep_their_gap_beside_other_models(seed):
    """Even against several floods of its own tier, whose batches are longer than the gap."""
    sim = Simulation(seed, [LARGE, LLM], lanes=1)
    for tenant in tenants(3):
        sim.flood(tenant, INTERACTIVE, LARGE, sim.texts(8, 200, 250), clients=4)
    sim.run(until=1000)
    streams = _streams(sim, 2, 300)
    sim.run(until=30_000)
    assert percentile(_gaps(streams), 0.99) <= INTERACTIVE.gap_ms


def streams_keep_their_gap_through_bursts(seed):
    """Bursts of light requests pause a flood, and so cannot be paused. They meet their target."""
    plan = replace(SMALL, max_rows=1)
    sim, bursts = Simulation(seed, [plan, LARGE, LLM], lanes=1), []
    sim.flood(Tenant("bulk"), BULK, LARGE, sim.texts(8, 200, 250), clients=4)
    streams = []
    for when in range(1000, 20_000, 2000):
        sim.at(when, lambda: streams.extend(_streams(sim, 1, 10)))
        for tenant in tenants(8):
            sim.at(
                when + 50, lambda t=tenant: bursts.append(sim.submit(t, INTERACTIVE, plan, [120]))
            )
    sim.run(until=21_000)
    assert max(_gaps(streams)) <= INTERACTIVE.gap_ms
    assert max(each.latency for each in bursts) <= INTERACTIVE.first_output_ms


def streams_do_not_starve_prompts(seed):
    """With more streams than a step has rows, every step still carries a waiting prompt."""
    plan = replace(LLM, max_rows=6)
    sim = Simulation(seed, [plan], lanes=1)
    _streams(sim, 30, 1000, plan=plan)
    sim.run(until=5000)
    prompt = sim.submit(Tenant("other"), BULK, plan, [200])
    sim.run(until=10_000)
    assert prompt.latency <= 3 * plan.request_ms([200])


def spare_room_is_used(seed):
    """One live stream keeps its gap, and does not cost bulk work the device."""

    def bulk_tokens(live):
        sim = Simulation(seed, [LLM], lanes=1)
        sim.flood(Tenant("bulk"), BULK, LLM, sim.texts(1, 100, 300), 32, script=generating(50))
        streams = _streams(sim, live, 10_000)
        sim.run(until=15_000)
        assert max(_gaps(streams), default=0) <= INTERACTIVE.gap_ms
        return _computed(sim)

    assert bulk_tokens(live=1) >= 0.7 * bulk_tokens(live=0)


def shares_hold_across_kinds(seed):
    """Streams, prompts and embeddings of three tenants get device time by weight."""
    sim = Simulation(seed, [SMALL, LLM], lanes=1)
    tier = sim.random.choice(TIERS)
    talker, reader, ingest = (Tenant(name, sim.random.choice([1, 2, 3])) for name in "abc")
    sim.flood(talker, tier, LLM, sim.texts(1, 5, 20), 100, script=generating(200))
    sim.flood(reader, tier, LLM, sim.texts(1, 500, 1000), 6)
    sim.flood(ingest, tier, SMALL, sim.texts(40, 100, 250), 6)
    sim.run(until=30_000)
    shares = [
        sim.device_ms[each.name, tier.name] / each.weight for each in (talker, reader, ingest)
    ]
    assert max(shares) <= 1.25 * min(shares)


def no_flow_holds_the_memory(seed):
    """With every block held and 200 requests queued, a newcomer starts at once; all finish."""
    plan = replace(LLM, blocks=64)
    sim = Simulation(seed, [plan])
    tier = replace(sim.random.choice(TIERS), max_queue_ms=1e9)
    queued = _streams(sim, 200, 100, Tenant("a"), tier, plan)
    sim.run(until=sim.random.uniform(500, 5000))
    newcomer = sim.submit(Tenant("b"), INTERACTIVE, plan, [200], script=generating(20))
    sim.run(until=sim.now + INTERACTIVE.first_output_ms)
    assert newcomer.outputs
    sim.run()
    assert all(request.served and len(request.outputs) == 100 for request in queued)


def no_flow_is_starved_of_memory(seed):
    """A prompt that needs more than its flow's share of a busy cache is still served."""
    plan = replace(LLM, blocks=256)
    sim = Simulation(seed, [plan])
    rivals = tenants(sim.random.choice([1, 16]))
    for rival in rivals:
        lengths, clients = sim.texts(1, 100, 300), 48 // len(rivals)
        sim.flood(rival, INTERACTIVE, plan, lengths, clients, script=generating(60))
    sim.run(until=2000)
    tier, length = sim.random.choice(TIERS), sim.random.choice([800, 1500])
    large = sim.submit(
        ANYONE, tier if len(rivals) == 1 else INTERACTIVE, plan, [length], script=generating(50)
    )
    while not large.endings and sim.now < 90_000:
        sim.run(until=sim.now + 1000)
    assert large.served


def small_prompts_get_blocks_first(seed):
    """Within a flow, small prompts bypass one that waits for KV blocks, but do not starve it."""
    plan = replace(LLM, blocks=256)
    sim = Simulation(seed, [plan])
    longs = [sim.submit(ANYONE, INTERACTIVE, plan, [2200], script=generating(300)) for _ in "ab"]
    lengths, script = sim.texts(1, 20, 60), generating(30)
    shorts = sim.poisson(ANYONE, INTERACTIVE, plan, lengths, 2, 0, 40_000, script=script)
    sim.run()
    assert max(long.ended for long in longs) < 30_000
    assert percentile([s.outputs[0] - s.arrived for s in shorts], 0.95) <= 500


def one_prompt_is_computed_once(seed):
    """A shared prompt is computed once, even for requests that arrive together."""
    sim = Simulation(seed, [LLM], lanes=1)
    sim.submit(ANYONE, INTERACTIVE, LLM, [2000] * 4, shared=2000)
    sim.run()
    assert _computed(sim) <= 2300


def preemption_does_not_thrash(seed):
    """Two jobs that do not both fit run one after the other, with little recomputation."""
    plan = replace(LLM, blocks=64)
    sim = Simulation(seed, [plan])
    sent = [sim.submit(t, STANDARD, plan, [400], script=generating(600)) for t in tenants(2)]
    sim.run(until=120_000)
    assert all(request.served for request in sent)
    assert _computed(sim) <= 1.5 * 2000


def a_cached_flood_starves_no_one(seed):
    """A flood computes its common prefix once, and a new prompt of its flow gets its share."""
    sim = Simulation(seed, [LLM], lanes=1)
    flood = sim.flood(ANYONE, INTERACTIVE, LLM, sim.texts(1, 1010, 1030), 40, shared=1000)
    sim.run(until=3000)
    new = sim.submit(ANYONE, INTERACTIVE, LLM, [1000])
    sim.run(until=10_000)
    assert new.latency <= 4 * LLM.request_ms([1000])
    assert _computed(sim) <= 2200 + 40 * len(flood)


def no_block_leaks(seed):
    """Through preemptions, failures and cancellations, every block ends free or cached."""
    plan = replace(LLM, blocks=48)
    sim = Simulation(seed, [SMALL, plan], failure_rate=0.002)
    sim.poisson(ANYONE, STANDARD, SMALL, sim.texts(4, 20, 200), 1, 0, 15_000)
    groups = []
    for tenant in tenants(4):
        options = {"script": generating(60), "shared": sim.random.choice([0, 100, 400])}
        tier, lengths = sim.random.choice(TIERS), sim.texts(1, 1, 600)
        groups.append(sim.poisson(tenant, tier, plan, lengths, 1.5, 0, 15_000, **options))

    def cancel_some():
        open_ones = [request for group in groups for request in group if not request.endings]
        for request in sim.random.sample(open_ones, min(len(open_ones), 1)):
            sim.cancel(request)

    for when in range(0, 15_000, 700):
        sim.at(when, cancel_some)
    sim.run()
    assert sim.endings.keys() == sim.request_of.keys()
    assert all(len(endings) == 1 for endings in sim.endings.values())
    assert {type(ends[0]) for ends in sim.endings.values()} >= {Finished, Cancelled, Failed}
    cache = sim.scheduler._kv_caches[plan.name]
    assert (cache.pool.available, cache._unallocated) == (plan.blocks, 0)
    assert len({*cache.pool._free, *cache.pool._evictable}) == plan.blocks
    assert not any([cache._allocations, cache._waiting, cache.reserved])
