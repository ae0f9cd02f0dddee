"""The worker's loop: ask the scheduler, run the batch, report."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from headway.errors import one_line
from headway.runners import Floats, Input, Runner, Steps
from headway.scheduling import Batch, Event, Job, ModelPlan, Output, Result, Scheduler
from headway.worker.messages import Cancel, Probe, Report, Started, Submit, Verdict

log = logging.getLogger(__name__)


def now_ms() -> float:
    return time.monotonic() * 1000


class Worker:
    """One thread calls `handle`, and each lane's thread calls `run_lane`.

    The lock guards the scheduler and the inputs. It is never held while a model runs or a report
    is sent, so orders are taken at once however busy the device is.
    """

    def __init__(self, lanes: int, publish: Callable[[Sequence[Report]], None]) -> None:
        self._scheduler = Scheduler(lanes)
        self._runners: dict[str, Runner] = {}
        self._inputs: dict[int, Input] = {}
        self._lock = threading.Condition()
        self._publish = publish

    def add_model(self, plan: ModelPlan, runner: Runner) -> None:
        with self._lock:
            self._runners[plan.name] = runner
            self._scheduler.add_model(plan)

    def handle(self, order: Probe | Submit | Cancel) -> None:
        with self._lock:
            reports = self._apply(order)
        if reports:
            self._publish(reports)

    def run_lane(self) -> None:
        while True:
            self._run(self._wait_for_batch())

    def _apply(self, order: Probe | Submit | Cancel) -> Sequence[Report]:
        if isinstance(order, Cancel):
            return self._release(self._scheduler.cancel(order.jobs, now_ms()))
        tenant, tier, model = order.route.tenant, order.route.tier, order.route.model
        if isinstance(order, Probe):
            retry_ms = self._scheduler.retry_after_ms(tenant, tier, model, order.lengths, now_ms())
            return [Verdict(order.id, retry_ms)]
        inputs = dict(enumerate(order.inputs, order.first_job))
        self._inputs.update(inputs)
        self._lock.notify()
        jobs = [Job(job, tenant, tier, model, item.tokens) for job, item in inputs.items()]
        return self._release(self._scheduler.submit(jobs, now_ms()))

    def _wait_for_batch(self) -> Batch:
        with self._lock:
            while (batch := self._scheduler.next_batch(now_ms())) is None:
                wait_ms = self._scheduler.wakeup_ms() - now_ms()
                self._lock.wait(None if wait_ms == inf else max(wait_ms, 0) / 1000)
            if self._scheduler.wakeup_ms() < inf:
                self._lock.notify()  # there is work left for another lane
            return batch

    def _run(self, batch: Batch) -> None:
        jobs = [piece.job.id for piece in batch.slices]
        self._publish([Started(jobs)])
        steps = _isolated(self._runners[batch.model], [self._inputs[job] for job in jobs])
        try:
            while True:
                next(steps)
                while urgent := self._interruption(batch):
                    self._run(urgent)
        except StopIteration as end:
            results = end.value
        with self._lock:
            events = self._release(self._scheduler.complete(batch, results, now_ms()))
        self._publish(events)

    def _interruption(self, batch: Batch) -> Batch | None:
        with self._lock:
            now = now_ms()
            if not self._scheduler.should_pause(batch, now):
                return None
            return self._scheduler.next_batch(now, instead_of=batch)

    def _release(self, events: list[Event]) -> list[Event]:
        for event in events:
            if not isinstance(event, Output):
                del self._inputs[event.job]
        return events


def _isolated(runner: Runner, inputs: Sequence[Input]) -> Steps[list[Result]]:
    """Runs a batch, and if it raises runs each half, so that a bad input fails alone."""
    try:
        outputs = yield from runner.run(inputs)
        return [_result(output) for output, _ in zip(outputs, inputs, strict=True)]
    except Exception as error:
        if len(inputs) == 1:
            log.warning("the model raised %s on an input", type(error).__name__)
            return [Result(error=one_line(error))]
    half = len(inputs) // 2
    first = yield from _isolated(runner, inputs[:half])
    return first + (yield from _isolated(runner, inputs[half:]))


def _result(output: Floats) -> Result:
    if not np.isfinite(output).all():
        return Result(error="its output holds NaN or infinity")
    return Result(output.tobytes())
