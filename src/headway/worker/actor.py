"""The worker as a Ray actor. The front imports this module too, so torch is imported late."""

import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import ray
from msgspec import msgpack, structs
from ray.exceptions import RayError

from headway.config import WorkerConfig
from headway.cores import usable_cores
from headway.protocol import messages
from headway.protocol.messages import Command, ImportBlocks, KVBlocks, Report, Setup
from headway.worker.switchboard import Arrival, FrontLink, Switchboard

STREAM_ITEMS = 1000
FETCH_S = 10  # after this time, the KV blocks are recomputed instead
MAX_LINKS = 128  # each has a thread, which waits for its reports


class ActorLink(FrontLink):
    """Its queue is bounded in time: a front that stops asking for reports goes silent."""

    def __init__(self, on_close: Callable[[], object]) -> None:
        super().__init__()
        self._on_close = on_close
        self._reports: SimpleQueue[Sequence[Report] | None] = SimpleQueue()

    def send(self, reports: Sequence[Report]) -> None:
        self._reports.put(reports)

    def close(self) -> None:
        self._on_close()
        self._reports.put(None)

    def take(self) -> list[Report] | None:
        """Waits for reports, and returns all that are queued. None once the link is closed."""
        taken: list[Report] = []
        while (reports := self._reports.get()) is not None:
            taken += reports
            if self._reports.empty():
                return taken
        return None


class Actor:
    """Each call names its session, since Ray may deliver an old call to a restarted actor."""

    def __init__(self, cpus: int, gpus: int) -> None:
        from headway.worker.server import WorkerServer

        def serve() -> None:
            server.run_or_crash(server.serve)
            server.crash()

        self._cpus, self._gpus = cpus, gpus
        self._owner = ActorLink(on_close=lambda: None)
        self._links: dict[str, ActorLink] = {}  # by session
        self._arrivals: SimpleQueue[Arrival] = SimpleQueue()
        switchboard = Switchboard(self._owner)
        commands = switchboard.commands(iter(self._arrivals.get, None))
        server = WorkerServer(commands, switchboard.publish)
        threading.Thread(target=serve, name="headway-worker", daemon=True).start()

    def open(self, session: str) -> bool:
        """Only the first session becomes the owner's."""
        if not self._links:
            self._links[session] = self._owner
        return session in self._links

    def attach(self, owner_session: str, session: str, front: int) -> bool:
        if owner_session not in self._links or len(self._links) >= MAX_LINKS:
            return False
        link = self._links[session] = ActorLink(on_close=lambda: self._links.pop(session, None))
        self._arrivals.put((link, [messages.Attach(front)]))
        return True

    def detach(self, session: str) -> None:
        if link := self._links.get(session):
            self._arrivals.put((link, None))

    def take(self, session: str, bodies: list[bytes]) -> None:
        if link := self._links.get(session):
            self._arrivals.put((link, [self._fitted(messages.decode_command(b)) for b in bodies]))

    def import_blocks(self, session: str, body: bytes, references: list[Any]) -> None:
        """Fetches KV blocks from Ray's object store, on a thread that blocks no other command."""
        if (link := self._links.get(session)) is None:
            return
        command = messages.decode_command(body)
        assert isinstance(command, ImportBlocks)
        try:
            blocks = structs.replace(command.blocks, data=ray.get(references[0], timeout=FETCH_S))
        except RayError:
            link.send([messages.Ack(command.id, None)])
        else:
            self._arrivals.put((link, [structs.replace(command, blocks=blocks)]))

    def reports(self, session: str) -> Iterator[tuple[bytes, list[Any]]]:
        """Yields nothing to an old session. The stream is bounded: Ray keeps data for each item."""
        link = self._links.get(session)
        for _ in range(STREAM_ITEMS):
            if link is None or (reports := link.take()) is None:
                return
            yield _encoded(reports)

    def _fitted(self, command: Command) -> Command:
        """Uses what Ray assigned: one GPU, which appears as the first, or some of a node's CPUs."""
        if not isinstance(command, Setup):
            return command
        assigned = {"threads": self._cpus, "device": "cuda" if self._gpus else "cpu"}
        config = WorkerConfig.model_validate_json(command.config).model_copy(update=assigned)
        others = 0 if self._gpus else max(usable_cores() // self._cpus - 1, 0)
        return structs.replace(
            command, config=config.model_dump_json(), other_decoders=others * command.decoders
        )


def _encoded(reports: list[Report]) -> tuple[bytes, list[Any]]:
    """KV blocks go to the object store."""
    references = list[Any]()
    for at, report in enumerate(reports):
        if isinstance(report, KVBlocks):
            reports[at] = structs.replace(report, data=len(references))
            references.append(ray.put(report.data))
    return msgpack.encode(reports), references
