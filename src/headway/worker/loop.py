"""The worker's loop: ask the scheduler, run the batch, report."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from torch import AcceleratorError

from headway.errors import one_line
from headway.models.runner import BatchItem, BatchSteps, Launched, Runner, finish, pause_points
from headway.protocol import messages
from headway.protocol.messages import Ack, BatchStats, FlowStats, Heartbeat, Report, Started, Work
from headway.scheduling import Batch, Event, Job, ModelPlan, Output, Result, Scheduler
from headway.worker.trials import Trials

log = logging.getLogger(__name__)

PAUSE_CHECK_MS = 1  # a decoder may reach a pause point several times in this
URGENT_MS = 1000


def now_ms() -> float:
    return time.monotonic() * 1000


@dataclass
class Lane:
    number: int
    is_busy: bool = False
    stuck: int = 0  # pings since the lane last made progress
    pending: Callable[[], None] | None = None  # completes a batch that is fully launched on the GPU

    def finish_pending(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending()


class Worker:
    """One thread calls `handle`, and each lane's thread calls `run_lane`.

    The lock guards the scheduler and the payloads. It is never held while a model runs or a report
    is sent, so commands are handled at once however busy the device is.
    """

    def __init__(self, lanes: int, publish: Callable[[Sequence[Report]], None]) -> None:
        self._scheduler = Scheduler(lanes)
        self._lanes = [Lane(number) for number in range(lanes)]
        self._plans: dict[str, ModelPlan] = {}
        self._runners: dict[str, Runner] = {}
        self._payloads: dict[int, object] = {}
        self._unstarted: set[int] = set()
        self._lock = threading.Condition()
        self._in_order = threading.Lock()
        self._publish = publish
        self._trials = Trials(lanes, publish)
        self._is_stopped = False

    def add_model(self, plan: ModelPlan, runner: Runner) -> None:
        with self._lock:
            self._plans[plan.name], self._runners[plan.name] = plan, runner
            self._scheduler.add_model(plan)
        if self._is_stopped:
            runner.close()

    def handle(self, command: Work) -> None:
        jobs: Mapping[Job, object] = {}
        if isinstance(command, messages.JobCommand):
            jobs = self._runners[command.routing.model].make_jobs(command)
        with self._lock:
            reports = self._apply(command, jobs)
            self._lock.notify()  # even a cancellation can free memory for a job that waits
        if reports:
            self._publish(reports)
        elif isinstance(command, messages.JobCommand):  # it is admitted
            self._runners[command.routing.model].prepare(command, jobs, self._resume)

    def open_ids(self) -> list[int]:
        with self._lock:
            return self._scheduler.open_ids()

    def run_lane(self, number: int = 0) -> None:
        lane = self._lanes[number]
        while (batch := self._next_batch(may_wait=not lane.pending)) or lane.pending:
            lane.is_busy = True
            if batch:
                self._run(batch, lane, may_overlap=True)
            else:
                lane.finish_pending()
            lane.is_busy, lane.stuck = False, 0

    def stop(self) -> None:
        """Each lane returns once its batch is done."""
        with self._lock:
            self._is_stopped = True
            self._lock.notify_all()
            runners = list(self._runners.values())
        for runner in runners:
            runner.close()

    def _resume(self, ids: Sequence[int], result: Result | None) -> None:
        with self._lock:
            events = self._release(self._scheduler.resume(ids, now_ms(), result))
            self._lock.notify()
        if events:
            self._publish(events)

    def _apply(self, command: Work, jobs: Mapping[Job, object]) -> Sequence[Report]:
        if isinstance(command, messages.Cancel):
            for runner in self._runners.values():
                runner.cancel(command.ids)
            return self._release(self._scheduler.cancel(command.ids, now_ms()))
        if isinstance(command, messages.Ping):
            for lane in self._lanes:
                lane.stuck += lane.is_busy
            stuck = max(lane.stuck for lane in self._lanes)
            return [Heartbeat(stuck, self._scheduler.waiting(), self._scheduler.kv_use())]
        if isinstance(command, messages.ImportBlocks):
            # Blocks that do not fit, or are evicted before their request comes, are recomputed.
            sent = command.blocks
            if blocks := self._scheduler.import_blocks(command.model, sent.digests, sent.first):
                self._runners[command.model].import_blocks(sent, blocks)
            return [Ack(command.id, None)]
        if isinstance(command, messages.Admit):
            flow = (command.routing.tenant, command.routing.tier, command.routing.model)
            asked = (command.lengths, now_ms(), command.max_new_tokens)
            return [Ack(command.id, self._scheduler.admit(command.id, *flow, *asked))]
        self._payloads.update({job.id: payload for job, payload in jobs.items()})
        self._unstarted.update(job.id for job in jobs)
        lead, ticket = command.routing.lead, command.routing.ticket
        return self._release(self._scheduler.submit(list(jobs), now_ms(), lead, ticket))

    def _next_batch(self, *, may_wait: bool) -> Batch | None:
        with self._lock:
            while not self._is_stopped:
                if batch := self._scheduler.next_batch(now_ms()):
                    if self._scheduler.wakeup_ms() < inf:
                        self._lock.notify()  # there is work left for another lane
                    return batch
                if not may_wait:
                    break
                wait_ms = self._scheduler.wakeup_ms() - now_ms()
                self._lock.wait(None if wait_ms == inf else max(wait_ms, 0) / 1000)
            return None

    def _run(self, batch: Batch, lane: Lane, *, may_overlap: bool = False) -> None:
        """Runs a batch. The previous one is completed only once this one has launched work."""
        runner = self._runners[batch.model]
        if lane.pending and not runner.launches_async:
            lane.finish_pending()  # or its results would wait for this batch's first pause point
            with self._lock:
                self._scheduler.retime(batch, 0, now_ms())
        started_ms = now_ms()
        with self._lock:
            started = [job.id for job, _, _ in batch.slices if job.id in self._unstarted]
            self._unstarted.difference_update(started)
        if started:
            self._publish([Started(started)])
        tables = batch.tables or [()] * len(batch.slices)
        items = [
            BatchItem(self._payloads[job.id], start, size, table)
            for (job, start, size), table in zip(batch.slices, tables, strict=True)
        ]
        steps, check_at = self._trials.guard(_run_or_bisect(runner, items), batch, lane.number), 0.0
        end = partial(self._complete, batch, lane, items, started_ms)
        while True:
            try:
                point = next(steps)
            except StopIteration as stop:
                lane.finish_pending()
                end(stop.value)
                return
            lane.finish_pending()
            if isinstance(point, Launched):
                break
            lane.stuck = 0
            if now_ms() >= check_at:
                while urgent := self._interrupting_batch(batch):
                    self._run(urgent, lane)
                check_at = now_ms() + PAUSE_CHECK_MS
        lane.pending = lambda: end(finish(steps), point.device_ms())
        # An urgent result should not wait while the next batch is prepared.
        due_ms = min([job.due_ms for job, _, _ in batch.slices])
        if not may_overlap or due_ms < started_ms + URGENT_MS:
            lane.finish_pending()

    def _complete(
        self,
        batch: Batch,
        lane: Lane,
        items: Sequence[BatchItem[Any]],
        started_ms: float,
        results: Sequence[Result],
        device_ms: float | None = None,
    ) -> None:
        for exported in self._runners[batch.model].export_blocks(batch, items, results):
            self._publish([exported])
        with self._lock:
            now = now_ms()
            if device_ms is not None:
                self._scheduler.retime(batch, device_ms, now)
                started_ms = now - device_ms
            charges_ms = self._scheduler.charges_ms(batch, now)
            events = self._release(self._scheduler.complete(batch, results, now))
            self._in_order.acquire()  # or another lane could send a job's next token first
        try:
            self._publish([self._account(batch, lane, started_ms, now, charges_ms), *events])
        finally:
            self._in_order.release()

    def _account(
        self, batch: Batch, lane: Lane, started_ms: float, now: float, charges_ms: list[float]
    ) -> BatchStats:
        shares: dict[tuple[str, str, str | None], FlowStats] = {}
        for (job, _, tokens), ms in zip(batch.slices, charges_ms, strict=True):
            flow = (job.tenant.name, job.tier.name, job.adapter)
            if flow not in shares:
                weight = job.tenant.weight * job.tier.weight
                shares[flow] = FlowStats(*flow[:2], weight, adapter=job.adapter)
            shares[flow].tokens += tokens
            shares[flow].ms += ms / len(self._lanes)
        plan, rows = self._plans[batch.model], len(batch.slices)
        occupancy = min(max(batch.tokens / plan.max_tokens, rows / plan.max_rows), 1)
        times = (started_ms, now, sum(charges_ms), batch.predicted_ms)
        model = batch.model.partition(messages.STAGE_MARK)[0]
        jobs = [job.id for job, _, _ in batch.slices]
        job_ms = [ms / len(self._lanes) for ms in charges_ms]
        flows, work = [*shares.values()], (batch.attention, batch.context)
        return BatchStats(
            model, lane.number, *times, jobs, batch.tokens, occupancy, flows, *work, job_ms
        )

    def _interrupting_batch(self, batch: Batch) -> Batch | None:
        with self._lock:
            now = now_ms()
            if not self._scheduler.should_pause(batch, now):
                return None
            return self._scheduler.next_batch(now, instead_of=batch)

    def _release(self, events: list[Event]) -> list[Event]:
        ended = [event.job for event in events if not isinstance(event, Output)]
        for job in ended:
            del self._payloads[job]
            self._unstarted.discard(job)
        for runner in self._runners.values() if ended else ():
            runner.on_end(ended)
        return events


def _run_or_bisect(runner: Runner, items: Sequence[BatchItem[Any]]) -> BatchSteps[list[Result]]:
    """Runs a batch. If it raises, each half is retried, so that a bad input fails alone."""
    try:
        return (yield from runner.run(items))
    except AcceleratorError:
        raise  # after a CUDA fault nothing runs again in this process
    except Exception as error:
        if len(items) == 1:
            log.warning("the model raised %s on an input", type(error).__name__)
            return [Result(error=one_line(error))]
    half = len(items) // 2  # a half is not overlapped with the next batch
    first = yield from pause_points(_run_or_bisect(runner, items[:half]))
    return first + (yield from pause_points(_run_or_bisect(runner, items[half:])))
