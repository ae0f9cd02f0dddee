"""The front's end of a worker, whichever process that is at the moment."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Literal, Protocol

from msgspec import structs

from headway.backends.handle import RequestHandle
from headway.backends.workers.link import Launcher, Link
from headway.config import WorkerConfig
from headway.errors import SetupError, WorkerLost, overloaded
from headway.protocol import messages
from headway.protocol.messages import BatchStats, Command, Heartbeat, Loaded, Reply, Report
from headway.scheduling import Output
from headway.scheduling.placement import Assignment
from headway.scheduling.worker_load import WorkerLoad

MAX_UNSENT_BYTES = 256 * 1024 * 1024

State = Literal["starting", "ready", "doubtful"]  # in doubt, it has not answered lately
Question = messages.Load | messages.Probe | messages.ImportBlocks


class Watcher(Protocol):
    def on_batch(self, worker: "WorkerClient", batch: BatchStats) -> None: ...
    def on_change(self) -> None: ...


@dataclass(eq=False, slots=True)
class Sent:
    """The jobs of a call that one worker has."""

    call: RequestHandle
    booking: Assignment | None
    on_pages: Callable[[messages.KVBlocks], None] | None = None


class WorkerClient:
    def __init__(self, name: str, config: WorkerConfig, seat: Launcher, watcher: Watcher) -> None:
        self.name, self.config, self.seat, self._watcher = name, config, seat, watcher
        self.site = WorkerLoad(config.role, config.tiers, config.min_prompt_tokens)
        self.state: State = "starting"
        self.is_draining, self.restarts, self.computed_tokens = False, 0, 0
        self.pulse, self.unanswered = Heartbeat(), 0  # pings
        self.setup: messages.Setup | None = None
        self.loads: list[messages.Load] = []
        self._link: Link | None = None
        self._sent: dict[int, Sent] = {}  # by job
        self._questions: dict[int, tuple[Question, asyncio.Future[Reply]]] = {}

    @property
    def link(self) -> Link:
        assert self._link
        return self._link

    def set_state(self, state: State) -> None:
        if state != self.state:
            self.state, self.site.is_unresponsive = state, state == "doubtful"
            self._watcher.on_change()

    async def start(self) -> None:
        """A new process, with every model that the last one had."""
        self._link = await self.seat.connect()
        self.listening = asyncio.create_task(self._listen())  # done when that process is gone
        self.site.forget()
        if self.setup:
            self.link.send(self.setup)
        for order in self.loads:
            await self._load(order)
        if not self.link.is_open:
            raise WorkerLost
        self.set_state("ready")

    async def stop(self) -> None:
        if self._link:
            await self._link.stop()
            await asyncio.wait([self.listening])

    def ping(self) -> None:
        self.unanswered += 1
        self.link.send(messages.Ping())

    def set_up(self, setup: messages.Setup) -> None:
        self.setup = setup
        self.link.send(setup)

    async def load(self, order: messages.Load) -> Loaded:
        loaded = await self._load(order)
        self.loads.append(structs.replace(order, copies=1))
        return loaded

    def send(self, order: Command, jobs: range, sent: Sent) -> None:
        self.check()
        self.link.send(order)
        self._sent.update(dict.fromkeys(jobs, sent))

    def drop(self, jobs: Iterable[int]) -> None:
        self.cancel([job for job in jobs if self._sent.pop(job, None)])

    def cancel(self, ids: list[int]) -> None:
        if ids and self.state != "starting":
            self.link.send(messages.Cancel(ids))

    def hand_back(self, has_another: Callable[[str, str], bool]) -> None:
        """What it has not begun runs again, if another worker has that model and tier."""
        for sent in set(self._sent.values()):
            booking = sent.booking
            if booking and not booking.has_started:
                ask = booking.request
                if has_another(ask.model, ask.tier.name):
                    sent.call.fail(WorkerLost())
        for asked, answer in self._questions.values():
            if not isinstance(asked, messages.Probe) or answer.done():
                continue
            if has_another(asked.routing.model, asked.routing.tier.name):
                answer.set_exception(WorkerLost())

    async def ask(self, question: Question) -> Reply:
        if not self.link.is_open:
            raise WorkerLost
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._questions[question.id] = question, answer
        try:
            self.link.send(question)
            return await answer
        finally:
            answer.cancel()
            del self._questions[question.id]

    def check(self) -> None:
        if self.state == "starting":
            raise WorkerLost
        if self.link.unsent_bytes > MAX_UNSENT_BYTES:
            raise overloaded("The worker is not keeping up.", 1000)

    async def _load(self, order: messages.Load) -> Loaded:
        try:
            answer = await self.ask(order)
        except WorkerLost:
            status = await self.link.stop()
            fate = "was lost" if status is None else f"stopped with status {status}"
            raise SetupError(f"the worker process {fate}") from None
        if isinstance(answer, messages.LoadFailed):
            raise SetupError(answer.reason)
        assert isinstance(answer, Loaded)
        self.site.lanes, self.site.plans[order.model] = answer.lanes, answer.plan
        self._watcher.on_change()
        return answer

    async def _listen(self) -> None:
        try:
            async for reports in self.link.reports():
                for report in reports:
                    self._receive(report)
        finally:
            self.set_state("starting")
            self.pulse, self.unanswered = Heartbeat(), 0
            calls, self._sent = {sent.call for sent in self._sent.values()}, {}
            started = sum(call.started is not None for call in calls)
            for call in sorted(calls, key=lambda call: call.jobs.start):
                call.fail(WorkerLost(suspects=started if call.started else 0))
            for _, answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(WorkerLost())

    def _receive(self, report: Report) -> None:
        if isinstance(report, BatchStats):
            for each in self._concerned(report.jobs):
                each.call.note_batch(report.ran_ms / 1000, report.ended_ms / 1000)
            self.computed_tokens += report.tokens
            self._watcher.on_batch(self, report)
        elif isinstance(report, Heartbeat):
            self.pulse, self.unanswered = report, 0
        elif isinstance(report, messages.Started):
            for each in self._concerned(report.jobs):
                each.call.started = each.call.started or monotonic()
                if each.booking:
                    each.booking.start()
        elif isinstance(report, Reply):
            _, answer = self._questions.get(report.id, (None, None))
            if answer is not None and not answer.done():
                answer.set_result(report)
        elif sent := self._sent.get(report.job):
            if isinstance(report, messages.KVBlocks):
                assert sent.on_pages
                return sent.on_pages(report)
            sent.call.record(report)
            if sent.booking:
                sent.booking.count_output()
            if not isinstance(report, Output):
                del self._sent[report.job]
        return None

    def _concerned(self, jobs: list[int]) -> set[Sent]:
        return set(filter(None, map(self._sent.get, jobs)))
