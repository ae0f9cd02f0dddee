"""The way of a request from its texts to its outputs."""

import asyncio
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from headway.config import Config
from headway.errors import Cause, RequestError, overloaded
from headway.gateway.catalog import Catalog, Model
from headway.gateway.tenants import Tenants
from headway.gateway.text import Item, Reading, length_of
from headway.scheduling import Tenant, Tier
from headway.scheduling.admission import queue_timeout_ms
from headway.worker.client import WorkerClient
from headway.worker.messages import Route

INLINE_SIZE = 2_000  # tokenizing this much takes less time than handing it to a thread
CHUNK_SIZE = 16_000  # one turn at the tokenizer
ITEM_SIZE = 50  # what an input costs to tokenize beyond its characters
MAX_UNTOKENIZED_SIZE = 256_000_000
MAX_TOKEN_STATES = 32_768  # each is a whole vector in the answer

T = TypeVar("T")
ItemT = TypeVar("ItemT", bound=Item)


@dataclass(frozen=True, slots=True)
class Outcome:
    outputs: list[bytes]  # float32, one for each input
    lengths: list[int]
    padding: int
    tokenize_s: float
    queue_s: float  # until its first input started
    inference_s: float  # from then until its last was done
    device_ms: float

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


class Gateway:
    def __init__(self, config: Config, worker: WorkerClient) -> None:
        self.config = config
        self.tenants = Tenants(config)
        self.catalog = Catalog(config.models)
        self.worker = worker
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._untokenized = 0

    @property
    def healthy(self) -> bool:
        return self.catalog.healthy and not self.worker.listening.done()

    async def run(
        self, tenant: Tenant, tier: Tier, model: Model, items: Sequence[Item], reading: Reading
    ) -> Outcome:
        self.check(items)
        route, began = Route(tenant, tier, model.name), monotonic()
        if sum(map(_size, items)) > INLINE_SIZE:
            # Asked first, so that a flood is refused before it costs any tokenizing.
            estimates = list(map(model.text.estimate, items))
            await self.worker.probe(route, estimates, _timeout_ms(tier, model, estimates))
        encode = partial(model.text.encode, reading=reading)
        inputs = await self.in_turns((tenant, tier), encode, items)
        lengths = [item.tokens for item in inputs]
        if reading.per_token and sum(lengths) > MAX_TOKEN_STATES:
            message = f"One request may ask for the states of {MAX_TOKEN_STATES:,} tokens."
            raise RequestError(Cause.INVALID, message)
        call = await self.worker.run(route, inputs, _timeout_ms(tier, model, lengths))
        started = call.started or call.ended
        times = (call.submitted - began, started - call.submitted, call.ended - started)
        return Outcome(call.outputs, lengths, call.padding, *times, call.device_ms)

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
        """Does a tokenizer's work: a little at once, and more on its thread, a chunk at a time.

        Owners take turns there, however many requests each has.
        """
        size = sum(map(_size, items))
        if size <= INLINE_SIZE:
            return work(items)
        if self._untokenized > MAX_UNTOKENIZED_SIZE:
            raise overloaded("Too much text is waiting to be tokenized.", 5000)
        loop, results = asyncio.get_running_loop(), []
        turn = self._turns.setdefault(owner, asyncio.Lock())
        self._untokenized += size
        try:
            for chunk in _chunks(items):
                async with turn:
                    results += await loop.run_in_executor(self._tokenizer_thread, work, chunk)
        finally:
            self._untokenized -= size
        return results


def _timeout_ms(tier: Tier, model: Model, lengths: list[int]) -> float:
    return queue_timeout_ms(tier, model.loaded.plan.request_ms(lengths) / model.loaded.lanes)


def _size(item: Item) -> int:
    return length_of(item) + ITEM_SIZE


def _chunks(items: Sequence[ItemT]) -> Iterator[Sequence[ItemT]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += _size(item)
        if size >= CHUNK_SIZE or end == len(items):
            yield items[start:end]
            start, size = end, 0
