"""The front's end of a worker process."""

import asyncio
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Self

from headway.config import WorkerConfig
from headway.errors import Cause, RequestError, SetupError, overloaded
from headway.runners import Input
from headway.scheduling import Event, Failed, Finished, Rejected
from headway.worker import messages
from headway.worker.messages import HEADER, Answer, Loaded, Order, Report, Route, Verdict

EXIT_WAIT_S = 2
MAX_UNSENT_BYTES = 256 * 1024 * 1024


@dataclass(eq=False)
class Call:
    """One request in the worker's hands. Times are `time.monotonic()`."""

    jobs: range
    outputs: list[bytes]
    missing: int
    done: asyncio.Future[None]
    submitted: float = field(default_factory=monotonic)
    started: float | None = None
    ended: float = 0
    device_ms: float = 0
    padding: int = 0

    def fail(self, error: RequestError) -> None:
        if not self.done.done():
            self.done.set_exception(error)


class WorkerClient:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._writer = process, writer
        self._calls: dict[int, Call] = {}  # by job
        self._questions: dict[int, asyncio.Future[Answer]] = {}
        self._next_id = 0
        self.listening = asyncio.create_task(self._listen(reader))  # done when the worker is gone

    @classmethod
    async def start(cls, config: WorkerConfig, state_dir: Path) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "headway.worker.process"),
                *(str(theirs.fileno()), config.model_dump_json(), state_dir),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which drains
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours, limit=1 << 20))

    async def stop(self) -> int:
        """Returns the worker's exit status."""
        self._writer.close()
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._process.wait(), EXIT_WAIT_S)
        self._process.kill()
        return await self._process.wait()

    async def load(self, order: Callable[[int], messages.Load]) -> Loaded:
        answer = await self._ask(order(self._take_ids(1).start))
        if isinstance(answer, messages.Refused):
            raise SetupError(answer.reason)
        assert isinstance(answer, Loaded)
        return answer

    async def probe(self, route: Route, lengths: list[int], queue_timeout_ms: float) -> None:
        """Raises if a request of about these lengths would be refused."""
        try:
            async with asyncio.timeout(queue_timeout_ms / 1000):
                answer = await self._ask(messages.Probe(self._take_ids(1).start, route, lengths))
        except TimeoutError:
            raise _not_started(queue_timeout_ms) from None
        if isinstance(answer, Verdict) and answer.retry_after_ms is not None:
            raise _queue_full(answer.retry_after_ms)

    async def run(self, route: Route, inputs: Sequence[Input], queue_timeout_ms: float) -> Call:
        """Runs one request to its end. If it fails or is cancelled, the rest of it is dropped."""
        loop, jobs = asyncio.get_running_loop(), self._take_ids(len(inputs))
        call = Call(jobs, [b""] * len(jobs), len(jobs), loop.create_future())
        # The timer is here and not in the worker, so that it is on time whatever the device does.
        timer = loop.call_later(queue_timeout_ms / 1000, _expire, call, queue_timeout_ms)
        try:
            with self._tracking(call):
                self._send(messages.Submit(jobs.start, route, list(inputs)))
                await call.done
        finally:
            timer.cancel()
        return call

    @contextmanager
    def _tracking(self, call: Call) -> Iterator[None]:
        self._calls.update(dict.fromkeys(call.jobs, call))
        try:
            yield
        finally:
            call.done.cancel()
            unfinished = [job for job in call.jobs if self._calls.pop(job, None)]
            if unfinished and not self._writer.is_closing():
                self._writer.write(messages.frame(messages.Cancel(unfinished)))

    def _take_ids(self, count: int) -> range:
        self._next_id += count
        return range(self._next_id - count, self._next_id)

    async def _ask(self, question: messages.Load | messages.Probe) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._questions[question.id] = answer
        try:
            self._send(question)
            return await answer
        finally:
            answer.cancel()
            del self._questions[question.id]

    def _send(self, order: Order) -> None:
        """Never waits, so that a worker which has stopped reading holds up no timer."""
        if self._writer.is_closing():
            raise _worker_gone()
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise overloaded("The worker is not keeping up.", 1000)
        self._writer.write(messages.frame(order))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                for report in messages.decode_reports(await reader.readexactly(size)):
                    self._receive(report)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.close()
            for call in self._calls.values():
                call.fail(_worker_gone())
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(_worker_gone())

    def _receive(self, report: Report) -> None:
        if isinstance(report, messages.Started):
            for call in filter(None, map(self._calls.get, report.jobs)):
                call.started = call.started or monotonic()
        elif isinstance(report, Answer):
            answer = self._questions.get(report.id)
            if answer is not None and not answer.done():
                answer.set_result(report)
        elif ended := self._calls.pop(report.job, None):
            _record(ended, report)


def _record(call: Call, event: Event) -> None:
    index = event.job - call.jobs.start
    if isinstance(event, Finished):
        call.outputs[index] = event.output
        call.device_ms += event.device_ms
        call.padding += event.padding
        call.missing -= 1
        if not call.missing and not call.done.done():
            call.ended = monotonic()
            call.done.set_result(None)
    elif isinstance(event, Rejected) and not call.done.done():
        call.fail(_queue_full(event.retry_after_ms))
    elif isinstance(event, Failed):
        message = f"The model failed on input {index}: {event.error}"
        call.fail(RequestError(Cause.MODEL_FAILED, message))


def _expire(call: Call, timeout_ms: float) -> None:
    if call.started is None:
        call.fail(_not_started(timeout_ms))


def _not_started(timeout_ms: float) -> RequestError:
    return overloaded(f"The request did not start within {timeout_ms:,.0f} ms.", timeout_ms)


def _queue_full(retry_after_ms: float) -> RequestError:
    return overloaded("The queue for requests like this one is full.", retry_after_ms)


def _worker_gone() -> RequestError:
    return RequestError(Cause.UNAVAILABLE, "The worker process has stopped.")
