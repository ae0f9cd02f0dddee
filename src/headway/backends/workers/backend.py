"""Sending a request to the workers that placement picks."""

import asyncio
import secrets
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

from msgspec import structs

from headway.backends.handle import RequestHandle, not_started, queue_full
from headway.backends.workers.client import Sent, WorkerClient
from headway.backends.workers.pool import WorkerPool
from headway.errors import RequestError, WorkerLost
from headway.protocol import messages
from headway.protocol.generation import Prompt, SamplingParams, decode_token
from headway.protocol.inputs import Input
from headway.protocol.messages import Ack, Routing
from headway.protocol.speech import Sentence
from headway.scheduling import Playback
from headway.scheduling.blocks import BLOCK
from headway.scheduling.placement import Assignment, PlacementResult
from headway.scheduling.worker_load import HASH_STRIDE, PlacementRequest

LONGEST_BOOKED_MS = 10_000  # of a speech's work, which is spread over its playing
MAX_MOVING_BYTES = 128 * 2**20  # past this, pages are dropped, and computed again where they decode
LONGEST_MOVE_S = 10  # after the prefill; likewise
GREEDY = SamplingParams(temperature=0)


class Dispatcher:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    async def probe(self, route: Routing, lengths: list[int], queue_timeout_ms: float) -> None:
        """Raises if a request of about these lengths would be refused."""
        site = self._pool.placement.best(_ask(route, lengths))
        if site is None:
            raise WorkerLost
        worker = self._pool.workers[site]
        worker.check()
        try:
            async with asyncio.timeout(queue_timeout_ms / 1000):
                answer = await worker.ask(messages.Probe(self._id(), route, lengths))
        except TimeoutError:
            raise not_started(queue_timeout_ms) from None
        if isinstance(answer, Ack) and answer.retry_after_ms is not None:
            raise queue_full(answer.retry_after_ms)

    def submit(
        self, route: Routing, inputs: Sequence[Input], queue_timeout_ms: float
    ) -> RequestHandle:
        placed = self._place(_ask(route, [each.tokens for each in inputs]))
        call = self._open(len(inputs), placed.parts, queue_timeout_ms, streams=False)
        for part in placed.parts:
            span = slice(part.first, part.first + len(part.request.lengths))
            order = messages.Submit(call.jobs[span].start, _led(route, part), [*inputs[span]])
            self._pool.workers[part.worker].send(order, call.jobs[span], Sent(call, part))
        return call

    def generate(
        self,
        route: Routing,
        prompts: list[Prompt],
        sampling: SamplingParams,
        owner: str | None,
        queue_timeout_ms: float,
    ) -> RequestHandle:
        """`owner` is whose prefix cache it uses, if any."""
        placed = self._place(self._ask_to_generate(route, prompts, sampling.n, owner))
        [part], jobs = placed.parts, len(prompts) * sampling.n
        call = self._open(jobs, placed.parts, queue_timeout_ms, streams=True)
        order = messages.Generate(call.jobs.start, _led(route, part), prompts, sampling)
        if placed.prefill is None:
            self._pool.workers[part.worker].send(order, call.jobs, Sent(call, part))
        else:
            moving = asyncio.create_task(self._move(call, order, part, placed.prefill))
            call.on_close += [moving.cancel, placed.prefill.release]
        return call

    def open_playback(self, route: Routing, length_ms: float, pace: float) -> "SpeechSession":
        site = self._pool.placement.best(_ask(route, [1]))
        work_ms = length_ms * pace * site.plans[route.model].play_cost if site else 0
        ask = _ask(route, [1])._replace(work_ms=min(work_ms, LONGEST_BOOKED_MS))
        [booking] = self._place(ask).parts
        playback = Playback(self._id(), route.model, length_ms, pace)
        return SpeechSession(self._pool.workers[booking.worker], booking, route, playback, self._id)

    def _ask_to_generate(
        self, route: Routing, prompts: list[Prompt], n: int, owner: str | None
    ) -> PlacementRequest:
        lengths = [len(prompt.ids) for prompt in prompts]
        ask = _ask(route, [each for each in lengths for _ in range(n)], prompts[0].max_tokens)
        if len(prompts) > 1:  # they stay together, and are prefilled where they decode
            site = self._pool.placement.best(ask)
            return ask._replace(work_ms=site.plans[route.model].request_ms(lengths) if site else 0)
        is_marked = owner is not None and len(self._pool.workers) > 1
        return ask._replace(prefix_hashes=_marks(prompts[0].ids, owner)) if is_marked else ask

    def _id(self) -> int:
        return self._pool.take_ids(1).start

    def _place(self, ask: PlacementRequest) -> PlacementResult:
        placed = self._pool.placement.place(ask)
        bookings = [*placed.parts, *filter(None, [placed.prefill])]
        try:
            if not bookings:
                raise WorkerLost
            for booking in bookings:
                self._pool.workers[booking.worker].check()
        except RequestError:
            for booking in bookings:
                booking.release()
            raise
        return placed

    def _open(
        self, jobs: int, parts: list[Assignment], timeout_ms: float | None, *, streams: bool
    ) -> RequestHandle:
        workers = {self._pool.workers[part.worker] for part in parts}
        call = RequestHandle(self._pool.take_ids(jobs), partial(_drop, workers), streams=streams)
        call.on_close += [part.release for part in parts]
        if timeout_ms is not None:
            call.must_start_within(timeout_ms)
        return call

    async def _move(
        self, call: RequestHandle, order: messages.Generate, part: Assignment, prefill: Assignment
    ) -> None:
        """The decode worker finds the prompt in its prefix cache, and computes what is missing."""
        decoder = self._pool.workers[part.worker]
        try:
            prompt = structs.replace(order.prompts[0], salt=secrets.token_hex(16))
            found = await self._prefill(call, order.routing, prompt, part, prefill)
            prompt = structs.replace(prompt, cached=found)
            decoder.send(structs.replace(order, prompts=[prompt]), call.jobs, Sent(call, part))
        except RequestError as error:
            call.fail(error)

    async def _prefill(
        self,
        call: RequestHandle,
        route: Routing,
        prompt: Prompt,
        part: Assignment,
        prefill: Assignment,
    ) -> int:
        """Each chunk's pages are moved while the next is computed. Returns the tokens cached."""

        def forward(pages: messages.KVBlocks) -> None:
            call.started = call.started or own.started
            if decoder.state != "starting" and decoder.link.unsent_bytes < MAX_MOVING_BYTES:
                order = messages.ImportBlocks(self._id(), route.model, pages)
                moves.append(asyncio.ensure_future(decoder.ask(order)))

        decoder, worker = self._pool.workers[part.worker], self._pool.workers[prefill.worker]
        moves: list[asyncio.Future[messages.Reply]] = []
        own = self._open(1, [prefill], None, streams=True)
        ids = prompt.ids[: prefill.request.lengths[0]]
        head = Prompt(ids, 1, prompt.salt, export_from=part.cached // BLOCK)
        order = messages.Generate(own.jobs.start, _led(route, prefill), [head], GREEDY)
        try:
            worker.send(order, own.jobs, Sent(own, prefill, forward))
            [(_, output)] = await own.take()
            own.close()
            if moves:
                await asyncio.wait(moves, timeout=LONGEST_MOVE_S)
            return decode_token(output).cached
        finally:
            own.close()
            call.absorb(own)
            for move in moves:
                if not move.cancel() and not move.cancelled():
                    move.exception()  # a lost worker is met again at once


class SpeechSession:
    """Where one speech is made, sentence by sentence. It must be closed."""

    def __init__(
        self,
        worker: WorkerClient,
        booking: Assignment,
        route: Routing,
        playback: Playback,
        new_id: Callable[[], int],
    ) -> None:
        self.playback, self._worker, self._booking = playback, worker, booking
        self._route, self._new_id = _led(route, booking), new_id

    def speak(self, sentence: Sentence, queue_timeout_ms: float | None) -> RequestHandle:
        job = self._new_id()
        call = RequestHandle(range(job, job + 1), self._worker.drop, streams=True)
        order = messages.Speak(job, self._route, self.playback, sentence)
        self._worker.send(order, call.jobs, Sent(call, None))
        self._booking.start()
        if queue_timeout_ms is not None:
            call.must_start_within(queue_timeout_ms)
        return call

    def close(self) -> None:
        self._worker.cancel([self.playback.id])
        self._booking.release()


def _ask(route: Routing, lengths: Sequence[int], growth: int = 0) -> PlacementRequest:
    return PlacementRequest(route.tenant, route.tier, route.model, lengths, growth)


def _led(route: Routing, booking: Assignment) -> Routing:
    return structs.replace(route, lead=booking.lead if booking.lead.most_ms else None)


def _marks(ids: list[int], owner: str | None) -> list[int]:
    """A collision would only send a request to the wrong worker, so a weak hash will do."""
    packed, size = array("i", ids[:-1]).tobytes(), 4 * HASH_STRIDE
    runs = (packed[at : at + size] for at in range(0, len(packed) - size + 1, size))
    return [*accumulate(runs, lambda mark, run: hash((mark, run)), initial=hash(owner))][1:]


def _drop(workers: Iterable[WorkerClient], jobs: Iterable[int]) -> None:
    for worker in workers:
        worker.drop(jobs)
