"""The promises of generation hold when each step is planned before the last one has ended."""

import pytest

from headway.scheduling import Result
from tests.scheduling import generation
from tests.scheduling.simulation import PAUSE_POINTS, Simulation
from tests.scheduling.test_promises import MUTATIONS

AHEAD_MS = 12


class Overlapped(Simulation):
    """One lane, as in the worker's loop. Every job is expected to go on, until it ends."""

    overlaps = 0  # slices that were dispatched while their job was in the step before

    def __init__(self, seed, plans, **options):
        super().__init__(seed, plans, **options | {"lanes": 1})

    def _lane(self, dispatch):
        if dispatch.interrupted:
            yield from super()._lane(dispatch)
            return
        while dispatch:
            batch, plan = dispatch.batch, self.plans[dispatch.batch.model]
            ms = plan.cost.predict_ms(batch.tokens, batch.attention)
            ms *= self.random.lognormvariate(0, 0.08)
            self.scheduler.retime(batch, 0, self.now)
            for _ in range(PAUSE_POINTS if ms > AHEAD_MS else 0):
                yield (ms - AHEAD_MS) / PAUSE_POINTS
                while self.scheduler.should_pause(batch, self.now):
                    yield from self._lane(self._dispatch(instead_of=batch))
            results, following = self._launch(batch, ms), None
            if not plan.blocks or self.scheduler.run_ahead(batch, [True] * len(results), self.now):
                following = self._dispatch()
            for job, _, _ in following.batch.slices if following else ():
                Overlapped.overlaps += self.scheduler._entries[job.id].running - 1
            yield min(ms, AHEAD_MS)
            self._publish(self.scheduler.complete(batch, results, self.now))
            dispatch = following

    def _launch(self, batch, ms):
        results, tables = [], batch.tables or [None] * len(batch.slices)
        for piece, table in zip(batch.slices, tables, strict=True):
            job = piece.job
            self.device_ms[job.tenant.name, job.tier.name] += ms * piece.tokens / batch.tokens
            if job.id in self.endings:  # the step still writes, so no other job may have the block
                assert self.scheduler._kv_caches[job.model].pool.ref_counts[table[-1]]
                self._kv[table[-1]] = job.id
                results.append(Result())
                continue
            self.waiting[job.id] = job
            if table:
                self._compute(piece, table)
            results.append(self._result(piece))
        return results


@pytest.mark.parametrize(
    "promise", [each for each in MUTATIONS if each.__module__ == generation.__name__]
)
def test_promise_holds(promise, monkeypatch):
    monkeypatch.setattr(generation, "Simulation", Overlapped)
    monkeypatch.setattr(Overlapped, "overlaps", 0)
    promise(0)
    assert Overlapped.overlaps
