"""The way of a request from its texts to its outputs."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic

from headway.config import Config
from headway.errors import Cause, RequestError, overloaded
from headway.gateway.catalog import Catalog, Model
from headway.gateway.tenants import Tenants
from headway.gateway.text import Item
from headway.runners import Input
from headway.scheduling import Tenant, Tier
from headway.scheduling.admission import queue_timeout_ms
from headway.worker.client import WorkerClient
from headway.worker.messages import Route

INLINE_SIZE = 2_000  # tokenizing this much takes less time than handing it to a thread
CHUNK_SIZE = 16_000  # requests take turns at the tokenizer, this much at a time
ITEM_SIZE = 50  # what an input costs to tokenize beyond its characters
MAX_UNTOKENIZED_SIZE = 256_000_000


@dataclass(frozen=True, slots=True)
class Outcome:
    outputs: list[bytes]  # float32, one for each input
    tokens: int
    tokenize_s: float
    queue_s: float  # until its first input started
    inference_s: float  # from then until its last was done
    device_ms: float


class Gateway:
    def __init__(self, config: Config, worker: WorkerClient) -> None:
        self.config = config
        self.tenants = Tenants(config)
        self.catalog = Catalog(config.models)
        self.worker = worker
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        self._untokenized = 0

    @property
    def healthy(self) -> bool:
        return self.catalog.healthy and not self.worker.listening.done()

    async def run(self, tenant: Tenant, tier: Tier, model: Model, items: Sequence[Item]) -> Outcome:
        self._check(items)
        route, began = Route(tenant, tier, model.name), monotonic()
        size = sum(map(_size, items))
        if size <= INLINE_SIZE:
            inputs = model.text.encode(items)
        else:
            # Asked first, so that a flood is refused before it costs any tokenizing.
            estimates = list(map(model.text.estimate, items))
            await self.worker.probe(route, estimates, _timeout_ms(tier, model, estimates))
            inputs = await self._tokenize(model, items, size)
        lengths = [item.tokens for item in inputs]
        call = await self.worker.run(route, inputs, _timeout_ms(tier, model, lengths))
        started = call.started or call.ended
        times = (call.submitted - began, started - call.submitted, call.ended - started)
        return Outcome(call.outputs, sum(lengths), *times, call.device_ms)

    def _check(self, items: Sequence[Item]) -> None:
        limit = self.config.server.max_inputs
        if not items:
            raise RequestError(Cause.EMPTY, "There are no inputs.", param="input")
        if len(items) > limit:
            message = f"There are {len(items):,} inputs; one request may have {limit:,}."
            raise RequestError(Cause.INVALID, message, param="input")
        for index, item in enumerate(items):
            if not item:
                raise RequestError(Cause.EMPTY, f"Input {index} is empty.", param="input")

    async def _tokenize(self, model: Model, items: Sequence[Item], size: int) -> list[Input]:
        if self._untokenized > MAX_UNTOKENIZED_SIZE:
            raise overloaded("Too much text is waiting to be tokenized.", 5000)
        loop, inputs = asyncio.get_running_loop(), []
        self._untokenized += size
        try:
            for chunk in _chunks(items):
                inputs += await loop.run_in_executor(
                    self._tokenizer_thread, model.text.encode, chunk
                )
        finally:
            self._untokenized -= size
        return inputs


def _timeout_ms(tier: Tier, model: Model, lengths: list[int]) -> float:
    return queue_timeout_ms(tier, model.loaded.plan.request_ms(lengths) / model.loaded.lanes)


def _size(item: Item) -> int:
    return len(item) + ITEM_SIZE


def _chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += _size(item)
        if size >= CHUNK_SIZE or end == len(items):
            yield items[start:end]
            start, size = end, 0
