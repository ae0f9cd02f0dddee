"""The worker's server inside a Ray actor."""

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import ray
from msgspec import msgpack, structs
from ray.exceptions import RayError

from headway.config import WorkerConfig
from headway.interpreter import SWITCH_INTERVAL_S
from headway.models.device import usable_cores
from headway.protocol.messages import (
    Ack,
    Command,
    ImportBlocks,
    KVBlocks,
    Report,
    Setup,
    decode_command,
)
from headway.worker.server import WorkerServer

log = logging.getLogger(__name__)

FETCH_S = 10  # after this time, the KV blocks are recomputed instead


class RayWorkerServer(WorkerServer):
    def __init__(self) -> None:
        super().__init__()
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._reports: SimpleQueue[Sequence[Report]] = SimpleQueue()

    def start(self, cpus: int, gpus: int) -> None:
        def serve() -> None:
            try:
                self.serve()
            except BaseException:
                log.exception("the worker hit a bug")
            self.on_crash()

        self._cpus, self._gpus = cpus, gpus
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        threading.Thread(target=serve, name="headway-worker", daemon=True).start()

    def take(self, commands: list[bytes]) -> None:
        for command in commands:
            self._commands.put(decode_command(command))

    def fetch(self, body: bytes, reference: Any) -> None:
        """Fetches KV blocks from Ray's object store, on a thread that blocks no other command."""
        command = decode_command(body)
        assert isinstance(command, ImportBlocks)
        try:
            pages = structs.replace(command.pages, data=ray.get(reference, timeout=FETCH_S))
        except RayError:
            self.publish([Ack(command.id, None)])
        else:
            self._commands.put(structs.replace(command, pages=pages))

    def next_reports(self) -> tuple[bytes, list[Any]]:
        """Waits for reports, and returns all that are queued. KV blocks go to the object store."""
        reports, references = [*self._reports.get()], list[Any]()
        while not self._reports.empty():
            reports += self._reports.get()
        for at, report in enumerate(reports):
            if isinstance(report, KVBlocks):
                reports[at] = structs.replace(report, data=len(references))
                references.append(ray.put(report.data))
        return msgpack.encode(reports), references

    def commands(self) -> Iterator[Command]:
        while True:
            yield self._commands.get()

    def publish(self, reports: Sequence[Report]) -> None:
        self._reports.put(reports)

    def on_setup(self, setup: Setup) -> Setup:
        """Uses what Ray assigned: one GPU, which appears as the first, or some of a node's CPUs."""
        super().on_setup(setup)
        assigned = {"threads": self._cpus, "device": "cuda" if self._gpus else "cpu"}
        config = WorkerConfig.model_validate_json(setup.config).model_copy(update=assigned)
        others = 0 if self._gpus else max(usable_cores() // self._cpus - 1, 0)
        return structs.replace(
            setup, config=config.model_dump_json(), other_decoders=others * setup.decoders
        )
