"""Buffers the request log and usage, and writes them to disk on a thread."""

import asyncio
import logging
import secrets
import sqlite3
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from logging.handlers import RotatingFileHandler
from pathlib import Path

from msgspec import json

from headway.config.schema import ServerConfig
from headway.errors import SetupError
from headway.front import Front
from headway.peers.locks import locked
from headway.protocol.messages import FlowStats
from headway.store import usage
from headway.telemetry.record import RequestRecord

log = logging.getLogger(__name__)

OLD_LOGS = 5
MAX_UNWRITTEN = 200_000  # records; if the disk stalls, the oldest are dropped

UsageRow = defaultdict[str, float]


class RequestLog(RotatingFileHandler):
    terminator = ""

    def __init__(self, path: Path, max_bytes: int, front: Front) -> None:
        self._turn = front.run_dir / "request-log.lock" if front.run_dir else None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            super().__init__(path, maxBytes=max_bytes, backupCount=OLD_LOGS, encoding="utf-8")
        except OSError as error:
            raise SetupError(f"cannot write the request log {path}: {error.strerror}") from None
        self.close()

    def write(self, records: list[RequestRecord]) -> None:
        lines = logging.makeLogRecord({"msg": json.Encoder().encode_lines(records).decode()})
        with locked(self._turn) if self._turn else nullcontext():  # or two fronts might rotate it
            try:
                self.emit(lines)
            finally:
                self.close()  # so that the file is created again if someone has moved it

    def handleError(self, record: logging.LogRecord) -> None:
        raise


class DiskWriter:
    """A write error is logged once, and fails no request. Unwritten usage is retried."""

    def __init__(self, server: ServerConfig, front: Front) -> None:
        self._state_dir = server.state_dir
        path = server.request_log
        self._log = path and RequestLog(path, server.request_log_bytes, front)
        self._records: deque[RequestRecord] = deque(maxlen=MAX_UNWRITTEN if self._log else 0)
        self._usage = defaultdict[usage.UsageKey, UsageRow](lambda: defaultdict(int))
        self._increment = usage.UsageIncrement(secrets.token_hex(16), 0, {})  # the latest
        self._is_stored = True
        self._failing: set[str] = set()
        self._writing = asyncio.Lock()

    def add(self, record: RequestRecord, tenant: str) -> None:
        self._records.append(record)
        if not tenant:
            return
        row = self._row(tenant, record.model, record.tier)
        row["requests"] += 1
        row[record.outcome] += 1
        if record.was_queued:
            row["queued"] += 1
            row["queue_seconds"] += record.queue_ms / 1000
        if record.started:
            row["started"] += 1
            row["input_tokens"] += record.input_tokens
            row["output_tokens"] += record.output_tokens
            row["cached_tokens"] += record.cached_tokens
            row["audio_seconds"] += record.audio_ms / 1000
            row["model_seconds"] += record.model_ms / 1000

    def add_device_time(self, model: str, share: FlowStats, tenant: str) -> None:
        """Device time is charged from batches, so a client that disconnects still pays."""
        self._row(tenant, model, share.tier)["device_seconds"] += share.ms / 1000

    async def write(self) -> None:
        async with self._writing:
            records = [*self._records]
            self._records.clear()
            if records and self._log:
                await self._try_write("the request log", self._log.write, records)
            if not self._is_stored:
                await self._store_increment()
            if self._is_stored and self._usage:
                writer, serial, _ = self._increment
                self._increment = usage.UsageIncrement(writer, serial + 1, dict(self._usage))
                self._usage.clear()
                await self._store_increment()

    async def _store_increment(self) -> None:
        """A write that was reported as failed may have been stored, so it is repeated unchanged."""
        self._is_stored = False
        arguments = (self._state_dir, self._increment)
        self._is_stored = await self._try_write("usage", usage.add_usage, *arguments)

    async def _try_write(self, what: str, write: Callable[..., None], *arguments: object) -> bool:
        try:
            await asyncio.to_thread(write, *arguments)
        except (OSError, sqlite3.Error) as error:
            if what not in self._failing:
                log.error("cannot write %s: %s", what, error)
            self._failing.add(what)
        else:
            self._failing.discard(what)
        return what not in self._failing

    def _row(self, tenant: str, model: str, tier: str) -> UsageRow:
        return self._usage[int(time.time()) // usage.HOUR_S * usage.HOUR_S, tenant, model, tier]
