"""The worker as a Ray actor. The front imports this module too, so torch is imported late."""

import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import ray
from msgspec import msgpack, structs
from ray.exceptions import RayError

from headway.config import WorkerConfig
from headway.cores import usable_cores
from headway.protocol import messages
from headway.protocol.messages import Command, ImportBlocks, KVBlocks, Report, Setup

STREAM_ITEMS = 1000
FETCH_S = 10  # after this time, the KV blocks are recomputed instead


class Actor:
    """Each call names its session, since Ray may deliver an old call to a restarted actor."""

    def __init__(self, cpus: int, gpus: int) -> None:
        from headway.worker.server import WorkerServer

        def serve() -> None:
            server.run_or_crash(server.serve)
            server.crash()

        self._cpus, self._gpus = cpus, gpus
        self._session: str | None = None
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._reports: SimpleQueue[Sequence[Report]] = SimpleQueue()
        server = WorkerServer(iter(self._commands.get, None), self._reports.put)
        threading.Thread(target=serve, name="headway-worker", daemon=True).start()

    def open(self, session: str) -> bool:
        self._session = self._session or session
        return self._session == session

    def take(self, session: str, commands: list[bytes]) -> None:
        if session == self._session:
            for command in map(messages.decode_command, commands):
                self._commands.put(self._fitted(command) if isinstance(command, Setup) else command)

    def import_blocks(self, session: str, body: bytes, references: list[Any]) -> None:
        """Fetches KV blocks from Ray's object store, on a thread that blocks no other command."""
        if session != self._session:
            return
        command = messages.decode_command(body)
        assert isinstance(command, ImportBlocks)
        try:
            blocks = structs.replace(command.blocks, data=ray.get(references[0], timeout=FETCH_S))
        except RayError:
            self._reports.put([messages.Ack(command.id, None)])
        else:
            self._commands.put(structs.replace(command, blocks=blocks))

    def reports(self, session: str) -> Iterator[tuple[bytes, list[Any]]]:
        """Yields nothing to an old session. The stream is bounded: Ray keeps data for each item."""
        for _ in range(STREAM_ITEMS if session == self._session else 0):
            yield self._next_reports()

    def _next_reports(self) -> tuple[bytes, list[Any]]:
        """Waits for reports, and returns all that are queued. KV blocks go to the object store."""
        reports, references = [*self._reports.get()], list[Any]()
        while not self._reports.empty():
            reports += self._reports.get()
        for at, report in enumerate(reports):
            if isinstance(report, KVBlocks):
                reports[at] = structs.replace(report, data=len(references))
                references.append(ray.put(report.data))
        return msgpack.encode(reports), references

    def _fitted(self, setup: Setup) -> Setup:
        """Uses what Ray assigned: one GPU, which appears as the first, or some of a node's CPUs."""
        assigned = {"threads": self._cpus, "device": "cuda" if self._gpus else "cpu"}
        config = WorkerConfig.model_validate_json(setup.config).model_copy(update=assigned)
        others = 0 if self._gpus else max(usable_cores() // self._cpus - 1, 0)
        return structs.replace(
            setup, config=config.model_dump_json(), other_decoders=others * setup.decoders
        )
