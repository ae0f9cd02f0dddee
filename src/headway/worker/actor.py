"""The Ray actor. The front imports this module too, so torch is imported only in `__init__`."""

from collections.abc import Iterator
from typing import Any

STREAM_ITEMS = 1000


class Actor:
    """Each call names its session, since Ray may deliver an old call to a restarted actor."""

    def __init__(self) -> None:
        from headway.worker.ray_server import RayWorkerServer

        self._worker = RayWorkerServer()
        self._session: str | None = None

    def open(self, session: str, cpus: int, gpus: int) -> bool:
        if self._session is None:
            self._session = session
            self._worker.start(cpus, gpus)
        return self._session == session

    def take(self, session: str, commands: list[bytes]) -> None:
        if session == self._session:
            self._worker.take(commands)

    def adopt(self, session: str, command: bytes, references: list[Any]) -> None:
        if session == self._session:
            self._worker.fetch(command, *references)

    def reports(self, session: str) -> Iterator[tuple[bytes, list[Any]]]:
        """Yields nothing to an old session. The stream is bounded: Ray keeps data for each item."""
        for _ in range(STREAM_ITEMS if session == self._session else 0):
            yield self._worker.next_reports()
