"""The worker's loop: ask the scheduler, run the batch, report."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from math import inf
from typing import Any

from torch import AcceleratorError

from headway.errors import one_line
from headway.models.runner import (
    AfterPrevious,
    BatchItem,
    BatchSteps,
    Launched,
    Runner,
    finish,
    pause_points,
)
from headway.protocol import messages
from headway.protocol.messages import Ack, Heartbeat, JobCommand, Report, Started, Work
from headway.scheduling import Batch, Event, ModelPlan, Output, Result, Scheduler
from headway.worker.pacing import Pacer, PointCounts
from headway.worker.stats import batch_stats
from headway.worker.trials import Trials

log = logging.getLogger(__name__)

PAUSE_CHECK_MS = 1  # a decoder may reach a pause point several times in this


def now_ms() -> float:
    return time.monotonic() * 1000


@dataclass
class Lane:
    number: int
    is_busy: bool = False
    stuck: int = 0  # pings since the lane last made progress
    pending: Callable[[], None] | None = None  # completes a batch that is fully launched on the GPU
    pause_points: PointCounts = field(default_factory=dict)

    def finish_pending(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending()


class Worker:
    """One thread calls `handle`, and each lane's thread calls `run_lane`.

    The lock guards the scheduler and the payloads. It is never held while a model runs, KV blocks
    are copied or a report is sent, so commands are handled at once however busy the device is.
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

    def handle(self, *commands: Work) -> None:
        """Applies commands in order. Those that arrive together cost less in one call."""
        reports: list[Report] = []
        for _, alike in groupby(commands, type):
            together: list[Any] = list(alike)
            if isinstance(together[0], JobCommand):
                reports += self._submit(together)
            elif isinstance(together[0], messages.ImportBlocks):
                reports += map(self._import_blocks, together)
            else:
                with self._lock:
                    reports += [report for each in together for report in self._apply(each)]
        if reports:
            self._publish(reports)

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

    def _submit(self, commands: Sequence[JobCommand]) -> list[Event]:
        made = [self._runners[each.routing.model].make_jobs(each) for each in commands]
        payloads = {job.id: payload for jobs in made for job, payload in jobs.items()}
        requests = [
            (list(jobs), each.routing.lead, each.routing.ticket)
            for each, jobs in zip(commands, made, strict=True)
        ]
        with self._lock:
            self._payloads |= payloads
            self._unstarted.update(payloads)
            events = self._release(self._scheduler.submit_all(requests, now_ms()))
            self._lock.notify()
        rejected = {event.job for event in events}
        for command, jobs in zip(commands, made, strict=True):
            if not rejected or next(iter(jobs)).id not in rejected:
                self._runners[command.routing.model].prepare(command, jobs, self._resume)
        return events

    def _import_blocks(self, command: messages.ImportBlocks) -> Ack:
        """Blocks that do not fit, or are evicted before their request comes, are recomputed."""
        model, sent = command.model, command.blocks
        with self._lock:
            blocks = self._scheduler.begin_import(model, sent.digests, sent.first)
        if blocks:
            self._runners[model].import_blocks(sent, blocks)
            with self._lock:
                self._scheduler.end_import(model, sent.digests, blocks, now_ms())
                self._lock.notify()
        return Ack(command.id, None)

    def _apply(self, command: messages.Cancel | messages.Ping | messages.Admit) -> Sequence[Report]:
        if isinstance(command, messages.Cancel):
            for runner in self._runners.values():
                runner.cancel(command.ids)
            self._lock.notify()  # a cancellation can free memory for a job that waits
            return self._release(self._scheduler.cancel(command.ids, now_ms()))
        if isinstance(command, messages.Ping):
            for lane in self._lanes:
                lane.stuck += lane.is_busy
            stuck = max(lane.stuck for lane in self._lanes)
            return [Heartbeat(stuck, self._scheduler.waiting(), self._scheduler.kv_use())]
        flow = (command.routing.tenant, command.routing.tier, command.routing.model)
        asked = (command.lengths, now_ms(), command.max_new_tokens)
        return [Ack(command.id, self._scheduler.admit(command.id, *flow, *asked))]

    def _next_batch(self, *, may_wait: bool) -> Batch | None:
        with self._lock:
            while not self._is_stopped:
                if batch := self._scheduler.next_batch(now_ms()):
                    if len(self._lanes) > 1 and self._scheduler.wakeup_ms() < inf:
                        self._lock.notify()  # there is work left for another lane
                    return batch
                if not may_wait:
                    break
                wait_ms = self._scheduler.wakeup_ms() - now_ms()
                self._lock.wait(None if wait_ms == inf else max(wait_ms, 0) / 1000)
            return None

    def _run(self, batch: Batch, lane: Lane, *, may_overlap: bool = False) -> None:
        """Runs a batch. On a stream, it launches work before the previous one is completed."""
        runner = self._runners[batch.model]
        items = self._start(batch)  # first, since completing the previous step may end their jobs
        if lane.pending and not (may_overlap and runner.stream):
            lane.finish_pending()
            with self._lock:
                self._scheduler.retime(batch, 0, now_ms())
        end, check_at = partial(self._complete, batch, lane, items, now_ms()), 0.0
        steps = self._trials.guard(_run_or_bisect(runner, items), batch, lane.number)
        pacer = Pacer(runner.stream, batch, lane.pause_points)
        while True:
            try:
                point = next(steps)
            except StopIteration as stop:
                lane.finish_pending()
                end(stop.value)
                return
            if isinstance(point, Launched):
                break
            if isinstance(point, AfterPrevious):
                lane.finish_pending()
            elif event := pacer.at_pause_point():
                lane.finish_pending()
                event.synchronize()
            lane.stuck = 0
            if now_ms() >= check_at:
                while urgent := self._interrupting_batch(batch):
                    self._run(urgent, lane)
                check_at = now_ms() + PAUSE_CHECK_MS
        pacer.on_launched()
        lane.finish_pending()
        lane.pending = lambda: end(finish(steps), point.device_ms())
        if may_overlap and point.continuing:
            with self._lock:
                may_overlap = self._scheduler.run_ahead(batch, point.continuing, now_ms())
        if not may_overlap:
            lane.finish_pending()

    def _start(self, batch: Batch) -> list[BatchItem[Any]]:
        tables = batch.tables or [()] * len(batch.slices)
        with self._lock:
            started = [job.id for job, _, _ in batch.slices if job.id in self._unstarted]
            self._unstarted.difference_update(started)
        if started:
            self._publish([Started(started)])
        return [
            BatchItem(self._payloads[job.id], start, size, table)
            for (job, start, size), table in zip(batch.slices, tables, strict=True)
        ]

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
            plan, span_ms = self._plans[batch.model], (started_ms, now)
            stats = batch_stats(batch, plan, lane.number, len(self._lanes), span_ms, charges_ms)
            self._publish([stats, *events])
        finally:
            self._in_order.release()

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
    yield AfterPrevious()
    half = len(items) // 2  # a half is not overlapped with the next batch
    first = yield from pause_points(_run_or_bisect(runner, items[:half]))
    return first + (yield from pause_points(_run_or_bisect(runner, items[half:])))
