"""The way of a request from its texts to its outputs."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from headway.backends.handle import RequestHandle
from headway.backends.workers.backend import Dispatcher
from headway.backends.workers.link import Launch, Process
from headway.backends.workers.pool import WorkerPool
from headway.batches.service import BatchService
from headway.config import Config
from headway.errors import Cause, RequestError
from headway.protocol.messages import Loaded
from headway.scheduling import Tier
from headway.scheduling.admission import queue_timeout_ms
from headway.service import routing
from headway.service.cache.store import Cache
from headway.service.catalog import Catalog
from headway.service.context import RequestContext
from headway.service.models import Model
from headway.store.limits import Limits
from headway.store.tenants import Caller, Tenants
from headway.tasks.encode.inputs import EncodeOptions, IdReader, Item, length_of
from headway.tasks.speak import voices
from headway.telemetry.record import RequestRecord
from headway.telemetry.telemetry import Telemetry

INLINE_SIZE = 2_000  # tokenizing this much takes less time than handing it to a thread
ALWAYS_ASIDE = INLINE_SIZE + 1  # the size of work whose time cannot be told from its length
CHUNK_SIZE = 16_000  # one turn at the tokenizer
ITEM_SIZE = 50  # what an input costs to tokenize beyond its characters
MAX_TOKEN_STATES = 32_768  # each is a whole vector in the answer

T = TypeVar("T")
ItemT = TypeVar("ItemT", bound=Item)


@dataclass(frozen=True, slots=True)
class Outcome:
    outputs: list[bytes]  # float32, one for each input
    lengths: list[int]
    tokenize_s: float = 0
    call: RequestHandle | None = None  # unless all came from a cache

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


class Gateway:
    def __init__(self, config: Config, launch: Launch = Process.launch) -> None:
        self.limits = Limits()
        self.catalog = Catalog(config)
        self.caches = {name: Cache(m.cache) for name, m in config.models.items() if m.cache}
        self.id_readers = {name: IdReader(config.models[name]) for name in self.catalog.upstreams}
        self.telemetry = Telemetry(config)
        self.pool = WorkerPool(config, self.telemetry.add_batch, launch)
        self.dispatcher = Dispatcher(self.pool)
        self.visits: dict[RequestContext, None] = {}  # the open ones, oldest first
        self.last_tries = asyncio.Lock()  # of requests that may be what stops the worker
        self.is_stopping = False
        self.reload_error: str | None = None
        self.open_speeches: Counter[str] = Counter()  # by tenant
        self.open_transfers: Counter[str] = Counter()
        self.batches = BatchService(config.server.state_dir / "batches", self._storage_quota)
        self._tokenizer_thread = ThreadPoolExecutor(1, "headway-tokenizer")
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self.reconfigure(config)

    @property
    def healthy(self) -> bool:
        states, configs = self.states, self.catalog.configs
        own = [state for name, state in states.items() if name not in self.catalog.upstreams]
        is_any_ready = "ready" in own or bool(self.catalog.upstreams)
        is_whole = all(states[name] == "ready" for name in configs if configs[name].required)
        return self.catalog.is_loaded and is_any_ready and is_whole and not self.is_stopping

    @property
    def states(self) -> dict[str, str]:
        """Of each model, as it is now."""
        states: dict[str, str] = dict(self.catalog.states)
        for name in [name for name, state in states.items() if state == "ready"]:
            if upstream := self.catalog.upstreams.get(name):
                states[name] = "ready" if upstream.is_up else "down"
            else:
                states[name] = self.pool.trouble(name) or "ready"
        return states

    def reconfigure(self, config: Config) -> None:
        """Open requests go on as they began."""
        self.tenants, self.config = Tenants(config), config
        self.telemetry.configured = config.tenants
        for upstream in self.catalog.upstreams.values():
            upstream.set_tiers(config.all_tiers)

    async def load(self) -> None:
        await self.pool.start()
        await self.catalog.load(self.pool, self.config)
        voices.check(self.catalog)
        routing.check(self.catalog)

    async def close(self) -> None:
        await self.pool.stop()
        for upstream in self.catalog.upstreams.values():
            await upstream.close()
        self._tokenizer_thread.shutdown(wait=False, cancel_futures=True)

    def visit(self, record: RequestRecord) -> RequestContext:
        return RequestContext(record, self.dispatcher, self.limits, self.telemetry)

    def begin_visit(
        self, visit: RequestContext, caller: Caller, tier: Tier, *, is_limited: bool = True
    ) -> None:
        visit.enter(caller, tier, is_limited=is_limited)
        self.visits[visit] = None

    def end_visit(self, visit: RequestContext, status: int) -> None:
        self.visits.pop(visit, None)
        visit.end(status)

    async def run(
        self, visit: RequestContext, model: Model, items: Sequence[Item], reading: EncodeOptions
    ) -> Outcome:
        self.check(items)
        route, began = visit.route, monotonic()
        tenant, tier = route.tenant, route.tier
        if sum(map(_size, items)) > INLINE_SIZE:
            # Asked first, so that a flood is refused before it costs any tokenizing.
            estimates = list(map(model.text.estimate, items))
            await self.dispatcher.probe(route, estimates, timeout_ms(tier, model.loaded, estimates))
        encode = partial(model.text.encode, reading=reading)
        inputs = await self.in_turns((tenant, tier), encode, items)
        lengths = [item.tokens for item in inputs]
        if reading.per_token and sum(lengths) > MAX_TOKEN_STATES:
            message = f"One request may ask for the states of {MAX_TOKEN_STATES:,} tokens."
            raise RequestError(Cause.INVALID, message)
        visit.charge(lengths)
        call = self.dispatcher.submit(route, inputs, timeout_ms(tier, model.loaded, lengths))
        try:
            outputs = [output for _, output in sorted(await visit.take(visit.follow(call)))]
        finally:
            visit.release(call)
        visit.note_output(call.ended)
        return Outcome(outputs, lengths, call.submitted - began, call)

    def check(self, items: Sequence[Item]) -> None:
        self.check_count(len(items))
        for index, item in enumerate(items):
            if not length_of(item):
                raise RequestError(Cause.EMPTY, f"Input {index} is empty.", param="input")

    def check_count(self, inputs: int) -> None:
        limit = self.config.server.max_inputs
        if not inputs:
            raise RequestError(Cause.EMPTY, "There are no inputs.", param="input")
        if inputs > limit:
            message = f"There are {inputs:,} inputs; one request may have {limit:,}."
            raise RequestError(Cause.INVALID, message, param="input")

    async def in_turns(
        self, owner: Hashable, work: Callable[[Sequence[ItemT]], list[T]], items: Sequence[ItemT]
    ) -> list[T]:
        """Does a tokenizer's work, a chunk at a time."""
        size = sum(map(_size, items))
        parts = [items] if size <= INLINE_SIZE else _chunks(items)
        results = await self.aside(owner, size, [partial(work, part) for part in parts])
        return [result for part in results for result in part]

    async def aside(self, owner: Hashable, size: int, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Work on `size` characters in all: a little is done at once, and more on a thread.

        Owners take turns there, a task at a time, however many requests each has.
        """
        if size <= INLINE_SIZE:
            return [task() for task in tasks]
        loop, results = asyncio.get_running_loop(), []
        turn = self._turns.setdefault(owner, asyncio.Lock())
        for task in tasks:
            async with turn:
                results.append(await loop.run_in_executor(self._tokenizer_thread, task))
        return results

    def _storage_quota(self, tenant: str) -> int:
        own = self.tenants.named(tenant).config.max_storage_bytes
        return self.config.server.max_storage_bytes if own is None else own


def timeout_ms(tier: Tier, loaded: Loaded, lengths: list[int], growth: int = 0) -> float:
    return queue_timeout_ms(tier, loaded.plan.alone_ms(lengths, loaded.lanes, growth))


def _size(item: Item) -> int:
    return length_of(item) + ITEM_SIZE


def _chunks(items: Sequence[ItemT]) -> Iterator[Sequence[ItemT]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += _size(item)
        if size >= CHUNK_SIZE or end == len(items):
            yield items[start:end]
            start, size = end, 0
