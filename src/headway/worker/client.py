"""The front's end of a worker process."""

import asyncio
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Self

from headway.errors import Cause, RequestError, SetupError, overloaded
from headway.runners import Input
from headway.runners.generation import Prompt, Sampling
from headway.runners.speaking import Sentence
from headway.scheduling import Output, Playback
from headway.worker import messages
from headway.worker.calls import Call, not_started, queue_full
from headway.worker.messages import HEADER, Answer, Loaded, Order, Report, Route, Verdict

EXIT_WAIT_S = 2
MAX_UNSENT_BYTES = 256 * 1024 * 1024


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
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "headway.worker.process", str(theirs.fileno())),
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

    def set_up(self, setup: messages.Setup) -> None:
        self._send(setup)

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
            raise not_started(queue_timeout_ms) from None
        if isinstance(answer, Verdict) and answer.retry_after_ms is not None:
            raise queue_full(answer.retry_after_ms)

    def submit(self, route: Route, inputs: Sequence[Input], queue_timeout_ms: float) -> Call:
        """The call must be closed, as must those of `generate` and `speak`."""
        call = Call(self._take_ids(len(inputs)), streams=False)
        return self._open(
            call, messages.Submit(call.jobs.start, route, list(inputs)), queue_timeout_ms
        )

    def generate(
        self, route: Route, prompts: list[Prompt], sampling: Sampling, queue_timeout_ms: float
    ) -> Call:
        call = Call(self._take_ids(len(prompts) * sampling.n), streams=True)
        order = messages.Generate(call.jobs.start, route, prompts, sampling)
        return self._open(call, order, queue_timeout_ms)

    def open_playback(self, model: str, length_ms: float, pace: float) -> Playback:
        return Playback(self._take_ids(1).start, model, length_ms, pace)

    def speak(
        self, route: Route, playback: Playback, sentence: Sentence, queue_timeout_ms: float | None
    ) -> Call:
        call = Call(self._take_ids(1), streams=True)
        order = messages.Speak(call.jobs.start, route, playback, sentence)
        return self._open(call, order, queue_timeout_ms)

    def close_playback(self, playback: Playback) -> None:
        self._cancel([playback.id])

    def close(self, call: Call) -> None:
        if call.timer:
            call.timer.cancel()
        self.drop(call.jobs)

    def drop(self, jobs: Iterable[int]) -> None:
        self._cancel([job for job in jobs if self._calls.pop(job, None)])

    def _cancel(self, ids: list[int]) -> None:
        if ids and not self._writer.is_closing():
            self._writer.write(messages.frame(messages.Cancel(ids)))

    def _open(self, call: Call, order: Order, timeout_ms: float | None) -> Call:
        self._send(order)
        self._calls.update(dict.fromkeys(call.jobs, call))
        # The timer is here and not in the worker, so that it is on time whatever the device does.
        if timeout_ms is not None:
            loop = asyncio.get_running_loop()
            call.timer = loop.call_later(timeout_ms / 1000, call.expire, timeout_ms)
        return call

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
        elif concerned := self._calls.get(report.job):
            concerned.record(report)
            if not isinstance(report, Output):
                del self._calls[report.job]


def _worker_gone() -> RequestError:
    return RequestError(Cause.UNAVAILABLE, "The worker process has stopped.")
