"""Where every request and batch is reported."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NoReturn

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest

from headway.backends.upstream.backend import Upstream
from headway.backends.workers.pool import WorkerPool
from headway.config import Config
from headway.protocol.messages import BatchStats
from headway.telemetry.metrics import DeviceMetrics, RequestMetrics
from headway.telemetry.persistence import Keeper
from headway.telemetry.profiler import Profiler
from headway.telemetry.recent import Recent
from headway.telemetry.record import RequestRecord
from headway.telemetry.series import families
from headway.telemetry.tei import TeiMetrics

WRITE_EVERY_S = 1
OTHERS = "(others)"
MAX_LABELLED, MAX_ACCOUNTED = 100, 100_000  # tenants that only a header names
OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Telemetry:
    def __init__(self, config: Config) -> None:
        self.configured: Container[str] = config.tenants
        self.recent, self.profiler = Recent(), Profiler()
        self._requests, self._device, self._tei = RequestMetrics(), DeviceMetrics(), TeiMetrics()
        self._keeper = Keeper(config.server)
        self._named: dict[str, int] = {}  # in the order of their first requests
        self._traces = None
        if config.server.otlp_endpoint or any(map(os.environ.get, OTLP_VARIABLES)):
            from headway.telemetry.traces import Traces

            self._traces = Traces(config.server)

    def add_request(self, record: RequestRecord) -> None:
        self._requests.add(record, self._name(record.tenant, MAX_LABELLED))
        self._tei.add(record)
        self._keeper.add(record, self._name(record.tenant, MAX_ACCOUNTED))
        self.recent.add(record)
        self.profiler.add_request(record)
        if self._traces:
            self._traces.add(record)

    def add_tokens(
        self, record: RequestRecord, tokens: int, gap_ms: float | None, target_ms: float
    ) -> None:
        flow = (record.model, record.tier, self._name(record.tenant, MAX_LABELLED))
        self._requests.add_tokens(flow, tokens, gap_ms, target_ms)

    def add_batch(self, batch: BatchStats) -> None:
        self._device.add(batch, [self._name(share.tenant, MAX_LABELLED) for share in batch.shares])
        self._tei.add_batch(batch)
        self.recent.add_batch(batch)
        self.profiler.add_batch(batch)
        for share in batch.shares:
            self._keeper.add_share(batch.model, share, self._name(share.tenant, MAX_ACCOUNTED))

    async def exposition(
        self, pool: WorkerPool, upstreams: Iterable[Upstream], open_requests: int
    ) -> bytes:
        device, pulse = self._device, pool.pulse
        recent = await asyncio.to_thread(self.recent.device, len(pool.workers))
        for gauge in (device.waiting, device.rate, device.kv_use):
            gauge.values = defaultdict(float, dict.fromkeys(gauge.values, 0))
        for tenant, jobs in pulse.waiting.items():
            device.waiting.add((self._name(tenant, MAX_LABELLED),), jobs)
        for upstream in upstreams:
            for tenant, jobs in upstream.queue.waiting().items():
                device.waiting.add((self._name(tenant, MAX_LABELLED),), jobs)
            for server in upstream.servers:
                labels = (upstream.name, server.url)
                device.upstream_up.values[labels] = server.is_up
                device.in_flight.values[labels] = server.in_flight
                for outcome, calls in server.outcomes.items():
                    device.upstream_calls.values[(*labels, outcome)] = calls
        for model, use in pulse.kv_use.items():
            device.kv_use.add((model,), use)
        for each in recent["models"]:
            device.rate.add((each["model"],), each["tokens_per_second"])
        device.busy.values[()], device.open.values[()] = recent["busy"], open_requests
        device.up.values[()] = sum(worker.state == "ready" for worker in pool.workers.values())
        device.restarts.values[()] = pool.restarts
        self._tei.queue_size.values[()] = sum(device.waiting.values.values())
        return await asyncio.to_thread(generate_latest, self)

    def collect(self) -> list[Metric]:
        """For Prometheus's client."""
        ours = families(self._requests, self._device, self._tei, *self._tei.groups.values())
        return [*ours, *PROCESS_COLLECTOR.collect()]

    async def keep_writing(self) -> NoReturn:
        while True:
            await asyncio.sleep(WRITE_EVERY_S)
            await asyncio.shield(self._keeper.write())

    async def close(self) -> None:
        await self._keeper.write()
        if self._traces:
            await asyncio.to_thread(self._traces.close)

    def _name(self, tenant: str, most: int) -> str:
        if not tenant or tenant in self.configured:
            return tenant
        if len(self._named) < MAX_ACCOUNTED:
            self._named.setdefault(tenant, len(self._named))
        return tenant if self._named.get(tenant, most) < most else OTHERS
