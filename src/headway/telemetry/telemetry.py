"""Passes each finished request and batch to the metrics, logs, traces and profiler."""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NoReturn

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest

from headway.backends.upstream.backend import Upstream
from headway.backends.workers.pool import WorkerPool
from headway.config import Config
from headway.protocol.messages import BatchStats
from headway.telemetry.metrics import DeviceMetrics, RequestMetrics, TeiMetrics, families
from headway.telemetry.persistence import DiskWriter
from headway.telemetry.profiler import Profiler
from headway.telemetry.recent import RecentActivity
from headway.telemetry.record import RequestRecord

WRITE_EVERY_S = 1
OTHERS = "(others)"
MAX_LABELLED, MAX_ACCOUNTED = 100, 100_000  # unconfigured tenants, named by a header
OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Telemetry:
    def __init__(self, config: Config) -> None:
        self.configured: Container[str] = config.tenants
        self.recent, self.profiler = RecentActivity(), Profiler()
        self._requests, self._device, self._tei = RequestMetrics(), DeviceMetrics(), TeiMetrics()
        self._writer = DiskWriter(config.server)
        self._named: dict[str, int] = {}  # in the order of their first requests
        self._tracer = None
        if config.server.otlp_endpoint or any(map(os.environ.get, OTLP_VARIABLES)):
            from headway.telemetry.traces import RequestTracer

            self._tracer = RequestTracer(config.server)

    def add_request(self, record: RequestRecord) -> None:
        self._requests.add(record, self._label(record.tenant))
        self._tei.add(record)
        self._writer.add(record, self._label(record.tenant, MAX_ACCOUNTED))
        self.recent.add_request(record)
        self.profiler.add_request(record)
        if self._tracer:
            self._tracer.add(record)

    def add_tokens(
        self, record: RequestRecord, tokens: int, gap_ms: float | None, target_ms: float
    ) -> None:
        flow = (record.model, record.tier, self._label(record.tenant))
        self._requests.add_tokens(flow, tokens, gap_ms, target_ms)

    def add_quarantine(self, tenant: str, model: str, scope: str) -> None:
        self._requests.quarantines.add((model, self._label(tenant), scope))

    def add_batch(self, batch: BatchStats) -> None:
        self._device.add(batch, [self._label(share.tenant) for share in batch.shares])
        self._tei.add_batch(batch)
        self.recent.add_batch(batch)
        self.profiler.add_batch(batch)
        for share in batch.shares:
            tenant = self._label(share.tenant, MAX_ACCOUNTED)
            self._writer.add_device_time(share.adapter or batch.model, share, tenant)

    async def exposition(
        self, pool: WorkerPool, upstreams: Iterable[Upstream], open_requests: int
    ) -> bytes:
        device, heartbeat = self._device, pool.heartbeat
        recent = await asyncio.to_thread(self.recent.device, len(pool.workers))
        for gauge in (device.waiting, device.rate, device.kv_use):
            gauge.values = defaultdict(float, dict.fromkeys(gauge.values, 0))
        waiting = Counter(heartbeat.waiting)
        for upstream in upstreams:
            waiting.update(upstream.queue.waiting())
            for server in upstream.servers:
                labels = (upstream.name, server.url)
                device.upstream_up.values[labels] = server.is_up
                device.in_flight.values[labels] = server.in_flight
                for outcome, calls in server.outcomes.items():
                    device.upstream_calls.values[(*labels, outcome)] = calls
        for tenant, jobs in waiting.items():
            device.waiting.add((self._label(tenant),), jobs)
        for model, use in heartbeat.kv_use.items():
            device.kv_use.add((model,), use)
        for each in recent["models"]:
            device.rate.add((each["model"],), each["tokens_per_second"])
        device.busy.values[()], device.open.values[()] = recent["busy"], open_requests
        device.up.values[()] = sum(worker.state == "ready" for worker in pool.workers.values())
        device.restarts.values[()] = pool.restarts
        self._tei.queue_size.values[()] = sum(device.waiting.values.values())
        return await asyncio.to_thread(generate_latest, self)

    def collect(self) -> list[Metric]:
        """prometheus_client's collector interface."""
        ours = families(self._requests, self._device, self._tei, *self._tei.groups.values())
        return [*ours, *PROCESS_COLLECTOR.collect()]

    async def keep_writing(self) -> NoReturn:
        while True:
            await asyncio.sleep(WRITE_EVERY_S)
            await asyncio.shield(self._writer.write())

    async def close(self) -> None:
        await self._writer.write()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def _label(self, tenant: str, limit: int = MAX_LABELLED) -> str:
        """Bounds cardinality: unconfigured tenants past the first `limit` share one name."""
        if not tenant or tenant in self.configured:
            return tenant
        if len(self._named) < MAX_ACCOUNTED:
            self._named.setdefault(tenant, len(self._named))
        return tenant if self._named.get(tenant, limit) < limit else OTHERS
