"""The scheduler's promises, each a check of one seeded scenario. See docs/scheduling.md."""

from dataclasses import replace
from itertools import combinations, pairwise
from statistics import median

from headway.scheduling import Cancelled, Failed, Finished, Rejected, Tenant
from tests.scheduling.simulation import (
    BULK,
    CHAT,
    INTERACTIVE,
    LARGE,
    PADDED,
    SMALL,
    STANDARD,
    TIERS,
    Simulation,
    generating,
    percentile,
    tenants,
)

CAPPED = replace(STANDARD, name="capped", window_ms=20, max_batch_size=3)
LEAD_MS = 250


def _mixed_traffic(sim, per_second, seconds, tiers):
    requests = []
    for tenant in tenants(3):
        for plan in sim.plans.values():
            tier = sim.random.choice(tiers)
            lengths = sim.texts(sim.random.choice([1, 1, 4, 12]), 3, sim.random.choice([30, 400]))
            requests.append(sim.poisson(tenant, tier, plan, lengths, per_second, 0, seconds * 1000))
    return requests


def _batch_may_leave_at(sim, jobs):
    """For each set of jobs that may share a batch: when it is full or a window among them ends."""
    pools = {}
    for job in jobs:
        pools.setdefault((job.model, sim.plans[job.model].bucket(job.tokens)), []).append(job)
    times = {}
    for key, pool in pools.items():
        plan = sim.plans[key[0]]
        rows = min(plan.max_rows, *(job.tier.max_batch_size for job in pool))
        full = len(pool) >= rows or sum(job.tokens for job in pool) >= plan.max_tokens
        ends = min(sim.request_of[job.id].arrived + job.tier.window_ms for job in pool)
        times[key] = 0 if full else ends
    return times


def window(seed):
    """A batch leaves when it is full or a window ends: no sooner, and on a free lane no later."""
    sim = Simulation(seed, [SMALL, LARGE, PADDED], watch=True)
    _mixed_traffic(sim, 0.2, 60, [*TIERS, BULK, CAPPED])
    sim.poisson(Tenant("full"), BULK, SMALL, sim.texts(70, 3, 8), 0.2, 0, 60_000)
    sim.run()
    assert not sim.waiting
    for dispatch in sim.dispatches:
        job = dispatch.batch.slices[0].job
        pool = (job.model, sim.plans[job.model].bucket(job.tokens))
        assert _batch_may_leave_at(sim, dispatch.waiting)[pool] <= dispatch.at
    for _, until, waiting in sim.idle_spans:
        assert all(until <= when for when in _batch_may_leave_at(sim, waiting).values())


def budget(seed):
    """No batch passes its budgets, padding included; only a lone indivisible input may."""
    sim = Simulation(seed, [SMALL, LARGE, PADDED, CHAT])
    _mixed_traffic(sim, 0.3, 15, [*TIERS, CAPPED])
    sim.submit(Tenant("rows"), BULK, SMALL, [2] * 300)
    sim.submit(Tenant("rows"), CAPPED, SMALL, [2] * 20)
    sim.submit(Tenant("padding"), BULK, PADDED, [6] * 200 + [5, 8, 200, 6] * 30)
    oversized = sim.submit(Tenant("long"), STANDARD, LARGE, [400, 10])
    sim.run()
    assert oversized.served
    for dispatch in sim.dispatches:
        plan, slices = sim.plans[dispatch.batch.model], dispatch.batch.slices
        sizes = [piece.tokens for piece in slices]
        tokens = len(sizes) * max(sizes) if plan.padded else sum(sizes)
        assert dispatch.batch.tokens == tokens
        assert tokens <= plan.max_tokens or (len(sizes) == 1 and not plan.divisible)
        assert len(sizes) <= min(plan.max_rows, *(s.job.tier.max_batch_size for s in slices))
        if plan.padded:
            assert max(sizes) - min(sizes) < max(4, max(sizes) / 8)


def fair_shares(seed):
    """Backlogged flows get device time by weight, whatever their models, sizes and numbers."""
    sim = Simulation(seed, [SMALL, LARGE, PADDED])
    weights = {}
    for index in range(4):
        tenant = Tenant(f"t{index}", sim.random.choice([1, 2, 3]))
        tiers = sim.random.sample(TIERS, 2 if index == 0 else sim.random.choice([1, 2]))
        if index == 0:
            tiers = [STANDARD, replace(STANDARD, name="twin")]
        for tier in tiers:
            plan = sim.random.choice([SMALL, LARGE, PADDED])
            lengths = sim.texts(60, *sim.random.choice([(20, 40), (100, 250)]))
            sim.flood(tenant, tier, plan, lengths, clients=sim.random.randint(6, 12))
            part = tier.weight / sum(t.weight for t in tiers)
            weights[tenant.name, tier.name] = tenant.weight * max(t.weight for t in tiers) * part
    sim.run(until=120_000)
    _assert_in_proportion(sim, sim.device_ms, weights)
    assert sum(sim.device_ms.values()) > 0.99 * 120_000 * sim.lanes


def _assert_in_proportion(sim, device_ms, weights):
    slack_ms = LEAD_MS + (sim.lanes + 1) * 350  # the lead, and batches not yet counted
    for a, b in combinations(weights, 2):
        gap = abs(device_ms[a] / weights[a] - device_ms[b] / weights[b])
        assert gap <= slack_ms / weights[a] + slack_ms / weights[b]
    assert all(device_ms[flow] > 0 for flow in weights)


def no_banked_credit(seed):
    """A flow that was idle or nearly so for a minute returns to its share and no more."""
    sim = Simulation(seed, [SMALL])
    early, late = tenants(2)
    sim.flood(early, BULK, SMALL, sim.texts(30, 100, 250), clients=6)
    sim.poisson(late, BULK, SMALL, sim.texts(1, 5, 10), 0.5, 0, 60_000)
    sim.flood(late, BULK, SMALL, sim.texts(30, 100, 250), clients=6, start=60_000)
    sim.run(until=60_000)
    before = sim.device_ms.copy()
    sim.run(until=80_000)
    _assert_in_proportion(sim, sim.device_ms - before, {("t0", "bulk"): 1, ("t1", "bulk"): 1})


def targets(seed):
    """A flow under half its share meets its target beside floods of every shape."""
    sim = Simulation(seed, [SMALL, LARGE, PADDED])
    rivals = tenants(6)
    shapes = [(1, 5, 20), (1, 200, 250), (40, 100, 250), (4, 20, 60)]
    for rival in rivals:
        plan = sim.random.choice([SMALL, LARGE, PADDED])
        sim.flood(rival, INTERACTIVE, plan, sim.texts(*sim.random.choice(shapes)), clients=48)
    rate = 0.45 / (len(rivals) + 1) * sim.lanes * 1000 / SMALL.cost.predict_ms(25, 625)
    queries = sim.poisson(Tenant("q"), INTERACTIVE, SMALL, sim.texts(1, 5, 25), rate, 3000, 30_000)
    sim.run(until=31_000)
    latencies = [query.latency for query in queries]
    assert all(query.served for query in queries)
    assert max(latencies) <= INTERACTIVE.first_output_ms
    assert median(latencies) <= 40  # the tail is set by rivals whose requests are just as short


def targets_of_larger_requests(seed):
    """A flow of multi-batch requests meets its target too, beside slow batches and light rivals."""
    slow = replace(LARGE, max_tokens=1024)
    sim = Simulation(seed, [SMALL, slow])
    sim.flood(Tenant("ingest"), BULK, slow, sim.texts(40, 200, 250), clients=4)
    for rival in tenants(3):
        sim.poisson(rival, STANDARD, SMALL, sim.texts(1, 60, 120), 10, 0, 60_000)
    victim, requests = Tenant("victim", 10), []
    for when in range(5000, 60_000, 5000):
        sim.at(when, lambda: requests.append(sim.submit(victim, INTERACTIVE, SMALL, [150] * 8)))
    sim.run(until=61_000)
    assert percentile([request.latency for request in requests], 0.8) <= INTERACTIVE.first_output_ms


def queries_stay_first(seed):
    """Neither a target that is out of reach nor another flow's long window slows queries."""
    sim = Simulation(seed, [SMALL, LARGE])
    anyone, tight = Tenant("anyone"), replace(INTERACTIVE, first_output_ms=5)
    sim.flood(anyone, tight, SMALL, sim.texts(16, 200, 256), clients=6)
    patient = replace(BULK, window_ms=2000)
    trickle = sim.poisson(Tenant("trickle"), patient, LARGE, sim.texts(1, 5, 9), 1, 0, 20_000)
    queries = sim.poisson(anyone, tight, SMALL, sim.texts(1, 5, 25), 10, 2000, 25_000)
    sim.run(until=26_000)
    assert percentile([query.latency for query in queries], 0.9) <= 50
    assert max(request.latency for request in trickle) <= 4000


def urgent_batches_are_not_held_up(seed):
    """A batch is not filled past its jobs' deadlines, nor paused for a lower tier."""
    plan = replace(SMALL, max_tokens=8192, max_rows=256)
    sim = Simulation(seed, [plan], lanes=1)
    for tenant in tenants(20):
        sim.at(1, lambda tenant=tenant: sim.submit(tenant, STANDARD, plan, [5]))
    urgent = sim.submit(Tenant("urgent"), INTERACTIVE, plan, [250] * 30)
    sim.run()
    assert sim.dispatches[0].ended <= INTERACTIVE.first_output_ms
    assert not any(dispatch.interrupted is sim.dispatches[0].batch for dispatch in sim.dispatches)
    assert urgent.served


def deadlines(seed):
    """Work that is not light still goes before many flows that have missed their targets."""
    plan = replace(SMALL, max_tokens=256)
    sim = Simulation(seed, [plan])
    for rival in tenants(20):
        sim.flood(rival, replace(STANDARD, max_queue_ms=1e9), plan, sim.texts(30, 100, 250), 3)
    victim, requests = Tenant("victim"), []
    for when in range(20_000, 80_000, 15_000):
        # A burst that is cancelled at once leaves its flow counted as heavy.
        for _ in range(6):
            sim.at(when, lambda: sim.cancel(sim.submit(victim, STANDARD, plan, [200] * 7)))
        sim.at(when, lambda: requests.append(sim.submit(victim, STANDARD, plan, [200] * 4)))
    sim.run(until=80_000)
    assert max(request.latency for request in requests) <= 6 * plan.full_batch_ms


def small_before_large(seed):
    """Inside one flow, queries pass ingestion, which keeps most of its rate."""

    def scenario(flood, queries):
        sim = Simulation(seed, [SMALL])
        anyone = Tenant("anyone")
        inputs = sim.random.choice([1, 16, 100])
        if flood:
            sim.flood(anyone, INTERACTIVE, SMALL, sim.texts(inputs, 200, 256), 32 // inputs + 4)
        rate = 10 if queries else 1e-9
        sent = sim.poisson(anyone, INTERACTIVE, SMALL, sim.texts(1, 5, 25), rate, 2000, 30_000)
        sim.run(until=31_000)
        tokens = sum(s.tokens for d in sim.dispatches for s in d.batch.slices if s.tokens >= 200)
        return [query.latency for query in sent], tokens

    (idle, _), (_, solo) = scenario(False, True), scenario(True, False)
    flooded, beside = scenario(True, True)
    assert percentile(flooded, 0.95) <= 4 * median(idle)
    assert beside >= 0.85 * solo


def large_not_starved(seed):
    """A large request gets its class's share beside endless small ones of its own flow."""
    sim = Simulation(seed, [SMALL])
    anyone = Tenant("anyone")
    sim.flood(anyone, INTERACTIVE, SMALL, sim.texts(1, 8, 12), clients=200)
    sim.run(until=2000)
    large = sim.submit(anyone, INTERACTIVE, SMALL, [250] * 80)
    sim.run(until=25_000)
    alone_ms = 20 * SMALL.cost.predict_ms(1000, 250_000) / sim.lanes
    assert large.latency <= 3 * alone_ms


def large_does_not_block(seed):
    """A request too large to be light is not held until an older, larger one is done."""
    sim = Simulation(seed, [SMALL])
    anyone, tier = Tenant("anyone"), sim.random.choice(TIERS)
    sim.submit(anyone, tier, SMALL, [250] * 2000)
    sim.run(until=100)
    medium = sim.submit(anyone, tier, SMALL, [250] * 16)
    sim.run()
    assert medium.latency <= 3 * 4 * SMALL.full_batch_ms


def pauses_are_bounded(seed):
    """A paused batch still ends, however much light work keeps arriving."""
    sim = Simulation(seed, [SMALL], lanes=1)
    sim.flood(Tenant("bulk"), BULK, SMALL, sim.texts(40, 200, 250), clients=4)
    for tenant in tenants(8):
        sim.poisson(tenant, INTERACTIVE, SMALL, sim.texts(1, 5, 25), 25, 100, 20_000)
    sim.run(until=25_000)
    paused = {dispatch.interrupted for dispatch in sim.dispatches}
    spans = [(d.ended - d.at, d.batch.predicted_ms) for d in sim.dispatches if d.batch in paused]
    assert spans
    allowed_ms = 2 * (INTERACTIVE.first_output_ms + 50)  # for each of the queries' two classes
    assert all(ms <= 1.4 * predicted + allowed_ms for ms, predicted in spans)


def nothing_leaks(seed):
    """Through refusals, failures and cancellations every job ends once, and nothing is left."""
    sim = Simulation(seed, [SMALL, PADDED, CHAT], failure_rate=0.03)
    strict = replace(STANDARD, name="strict", max_queue_ms=100)
    groups = _mixed_traffic(sim, 0.5, 15, [*TIERS, strict])
    one = sim.texts(1, 20, 200)
    groups += [
        sim.poisson(Tenant("a"), strict, SMALL, sim.texts(8, 100, 200), 5, 0, 15_000),
        sim.poisson(Tenant("b"), INTERACTIVE, CHAT, one, 1, 0, 15_000, script=generating(20)),
    ]
    cancelled_at = {}

    def cancel_some():
        requests = [request for group in groups for request in group if not request.endings]
        for request in sim.random.sample(requests, min(len(requests), 2)):
            sim.cancel(request)
            for job in request.jobs:
                cancelled_at.setdefault(job.id, sim.now)

    for when in range(0, 15_000, 300):
        sim.at(when, cancel_some)
    sim.run()

    assert sim.endings.keys() == sim.request_of.keys()
    assert all(len(endings) == 1 for endings in sim.endings.values())
    kinds = {type(endings[0]) for endings in sim.endings.values()}
    assert kinds == {Finished, Rejected, Cancelled, Failed}
    assert all(isinstance(sim.endings[job][0], Cancelled) for job in cancelled_at)
    for dispatch in sim.dispatches:
        assert all(dispatch.at <= cancelled_at.get(s.job.id, 1e18) for s in dispatch.batch.slices)
    scheduler = sim.scheduler
    assert len(scheduler) == 0
    assert not scheduler._runs
    assert not scheduler._backlog._pools
    assert not scheduler._backlog._queues
    scheduler.admit(-1, Tenant("new"), BULK, "small", [1], sim.now + 60_000)
    assert sum(map(len, scheduler._shares._tenants.values())) == 1


def growing_jobs(seed):
    """Chat fits: a prompt is cut into chunks, and streams keep their gap beside a flood."""
    sim = Simulation(seed, [SMALL, CHAT])
    sim.flood(Tenant("ingest"), BULK, SMALL, sim.texts(40, 200, 250), clients=4)
    sim.run(until=1000)
    prompts = [sim.random.randint(70, 200) for _ in range(2)]
    streams = [
        sim.submit(Tenant("chat"), INTERACTIVE, CHAT, [prompt], script=generating(100))
        for prompt in prompts
    ]
    sim.run(until=30_000)
    for stream, prompt in zip(streams, prompts, strict=True):
        job = stream.jobs[0]
        slices = [s for d in sim.dispatches for s in d.batch.slices if s.job is job]
        assert stream.served
        assert len(stream.outputs) == 100
        assert len(slices) > 100
        assert all(a.start + a.tokens == b.start for a, b in pairwise(slices))
        assert job.done == job.tokens == prompt + 99
        gaps = [b - a for a, b in pairwise(stream.outputs)]
        assert percentile(gaps, 0.9) <= INTERACTIVE.gap_ms
