"""Parked jobs, the choices of one prompt and costly sampling, on the virtual clock."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from headway.scheduling import Cancelled, Failed, Finished, Job, Result, Scheduler, Tenant
from headway.scheduling.blocks import BLOCK, BlockPool
from tests.scheduling.simulation import (
    BULK,
    INTERACTIVE,
    LLM,
    TIERS,
    Simulation,
    generating,
    percentile,
    tenants,
)
from tests.sweeps import sampled

A, B = tenants(2)
PATIENT = replace(BULK, window_ms=0, max_queue_ms=1e12)


def own(plan):
    """A scheduler changes its cost model as it learns."""
    return replace(plan, cost=replace(plan.cost))


class LateMasks(Simulation):
    """A job's mask is ready `mask_ms(job)` after each of its tokens."""

    def __init__(self, seed, plan, mask_ms, **options):
        super().__init__(seed, [plan], **options)
        self.mask_ms, self.late, self.parks = mask_ms, set(), 0

    def resume(self, job):
        self.late.discard(job)
        self._publish(self.scheduler.resume([job.id], self.now))

    def _compute(self, piece, table):
        super()._compute(piece, table)
        if piece.job in self.late and piece.tokens == piece.job.pending:
            self._kv[table[-1]] = piece.job.id  # a block that it has filled is not final yet

    def _result(self, piece):
        job, samples = piece.job, piece.tokens == piece.job.pending
        if samples and job in self.late:
            self.parks += 1
            if self.random.random() < 0.2:  # it comes between sampling and completing
                self.resume(job)
            return Result(parks=True)
        if samples and (delay_ms := self.mask_ms(job)):
            self.late.add(job)
            self.at(self.now + delay_ms, lambda: self.resume(job))
        return super()._result(piece)


def test_a_late_mask_delays_only_its_own_sequence():
    sim = LateMasks(0, LLM, lambda job: 1000 * (job.id == 0))
    slow, fast = (sim.submit(A, INTERACTIVE, LLM, [20], script=generating(n)) for n in (5, 400))
    sim.run()
    assert (slow.served, len(slow.outputs), sim.parks) == (True, 5, 4)
    assert max(b - a for a, b in pairwise(fast.outputs)) < 15


@pytest.mark.parametrize("seed", sampled(range(8), 3))
def test_parked_jobs_survive_preemption_and_cancelling(seed):
    plan = replace(LLM, blocks=48)
    sim = LateMasks(seed, plan, lambda _: sim.random.choice([0, 1, 30, 200]), failure_rate=0.001)
    sent = []

    def send():
        tier, length = sim.random.choice(TIERS), sim.random.randint(1, 400)
        request = sim.submit(
            *(sim.random.choice(tenants(4)), replace(tier, max_queue_ms=1e9), plan, [length]),
            script=generating(30),
            shared=sim.random.choice([0, 100]),
            starts_parked=True,
        )
        sent.append(request)
        sim.at(sim.now + sim.random.uniform(0, 500), lambda: sim.resume(request.jobs[0]))
        if sim.random.random() < 0.3:
            sim.at(sim.now + sim.random.uniform(0, 2000), lambda: sim.cancel(request))

    for when in range(0, 12_000, 200):
        sim.at(when, send)
    sim.run()
    assert sim.parks > 100
    assert all(len(request.endings) == 1 for request in sent)
    assert {type(request.endings[0]) for request in sent} >= {Finished, Cancelled}
    assert all(len(request.outputs) == 30 for request in sent if request.served)
    cache = sim.scheduler._kv_caches[plan.name]
    assert (cache.pool.available, cache._unallocated, len(sim.scheduler)) == (plan.blocks, 0, 0)
    assert not any([cache._allocations, cache._waiting, cache._prefixes])


def test_a_job_that_starts_parked_holds_no_memory_and_can_be_ended():
    scheduler = Scheduler()
    scheduler.add_model(own(LLM))
    scheduler.submit([Job(id_, A, PATIENT, "llm", 99, starts_parked=True) for id_ in range(4)], 0)
    assert scheduler.next_batch(0) is None
    assert not scheduler._kv_caches["llm"]._allocations
    assert scheduler.cancel([0], 0) == [Cancelled(0)]
    assert scheduler.resume([0, 1], 0, Result(b"bad")) == [Finished(1, b"bad", 0)]
    assert scheduler.resume([2], 0, Result(error="lost")) == [Failed(2, "lost")]
    assert scheduler.resume([3], 0) == scheduler.resume([3], 0) == []
    assert [piece.job.id for piece in scheduler.next_batch(0).slices] == [3]


def test_the_choices_of_a_prompt_share_its_price_its_look_up_and_its_blocks(monkeypatch):
    def counted(name, size):
        def method(pool, argument):
            touched[name] += size(argument)
            return real(pool, argument)

        real = getattr(BlockPool, name)
        monkeypatch.setattr(BlockPool, name, method)

    touched, scheduler, blocks = Counter(), Scheduler(), 500
    for name, size in [("find", len), ("release", len), ("reference", lambda _: 1)]:
        counted(name, size)
    plan = replace(own(LLM), max_tokens=10_000, step_ms=1e9, blocks=700)
    scheduler.add_model(plan)
    digests, length = [b"%d" % at for at in range(blocks)], blocks * BLOCK + 1
    jobs = [Job(id_, A, PATIENT, "llm", length, digests=digests) for id_ in range(128)]
    scheduler.submit(jobs, 0)
    assert sum(job.pending for job in jobs) == length + 127
    scheduler.cancel(range(128), 0)

    scheduler.add_model(replace(plan, blocks=70_000))
    scheduler.end_import("llm", digests, scheduler.begin_import("llm", digests, 0), 0)
    touched.clear()
    jobs = [Job(id_, A, PATIENT, "llm", length, digests=digests) for id_ in range(128, 256)]
    scheduler.submit(jobs, 0)
    scheduler.complete(batch := scheduler.next_batch(0), [Result(new_tokens=1)] * 128, 1)
    assert batch.tokens == 128
    scheduler.submit([Job(256, Tenant("b", 1e4), PATIENT, "llm", 69_500 * BLOCK)], 1)
    assert not any(job.done for job in jobs)  # they are all preempted
    assert max(touched.values()) < 3 * blocks


def test_a_step_is_planned_with_its_sampling_time():
    scheduler = Scheduler()
    scheduler.add_model(plan := own(LLM))
    scheduler.submit([Job(id_, A, PATIENT, "llm", 1) for id_ in range(100)], 0)
    batch = scheduler.next_batch(0)
    scheduler.complete(batch, [Result(new_tokens=1, sampling_ms=5)] * 100, batch.predicted_ms)
    batch = scheduler.next_batch(now := batch.predicted_ms)
    real_ms = plan.cost.predict_ms(batch.tokens, batch.attention) + 5 * len(batch.slices)
    assert real_ms == pytest.approx(batch.predicted_ms)
    assert real_ms <= plan.step_ms
    before = replace(plan.cost)
    scheduler.complete(batch, [Result()] * len(batch.slices), now + real_ms)
    assert plan.cost.token_ms == pytest.approx(before.token_ms)


@pytest.mark.parametrize(("lengths", "tokens"), [([3000], 1), ([5] * 128, 500)])
def test_a_lower_tier_fills_only_part_of_a_live_streams_step(lengths, tokens):
    sim = Simulation(0, [LLM], lanes=1)
    live = sim.submit(A, INTERACTIVE, LLM, [20], script=generating(100))
    sim.flood(B, BULK, LLM, lambda: lengths, 2, start=20, script=generating(tokens * len(lengths)))
    sim.run(until=6000)
    gaps = [b - a for a, b in pairwise(live.outputs)]
    assert 0.5 * LLM.step_ms < percentile(gaps, 0.9) < 0.75 * LLM.step_ms
