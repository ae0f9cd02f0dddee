"""The worker inside a Ray actor."""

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
from headway.protocol.messages import Ack, Adopt, Command, Pages, Report, Setup, decode_order
from headway.worker.serving import Serving

log = logging.getLogger(__name__)

FETCH_S = 10  # after which the pages are computed again


class Resident(Serving):
    def __init__(self) -> None:
        super().__init__()
        self._orders: SimpleQueue[Command] = SimpleQueue()
        self._reports: SimpleQueue[Sequence[Report]] = SimpleQueue()

    def start(self, cpus: int, gpus: int) -> None:
        def serve() -> None:
            try:
                self.serve()
            except BaseException:
                log.exception("the worker hit a bug")
            self.on_bug()

        self._cpus, self._gpus = cpus, gpus
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        threading.Thread(target=serve, name="headway-worker", daemon=True).start()

    def take(self, orders: list[bytes]) -> None:
        for order in orders:
            self._orders.put(decode_order(order))

    def fetch(self, body: bytes, reference: Any) -> None:
        """From the object store, on a thread that holds up no other order."""
        order = decode_order(body)
        assert isinstance(order, Adopt)
        try:
            pages = structs.replace(order.pages, data=ray.get(reference, timeout=FETCH_S))
        except RayError:
            self.publish([Ack(order.id, None)])
        else:
            self._orders.put(structs.replace(order, pages=pages))

    def next_reports(self) -> tuple[bytes, list[Any]]:
        """All that there are. Pages stay behind in the object store."""
        reports, references = [*self._reports.get()], list[Any]()
        while not self._reports.empty():
            reports += self._reports.get()
        for at, report in enumerate(reports):
            if isinstance(report, Pages):
                reports[at] = structs.replace(report, data=len(references))
                references.append(ray.put(report.data))
        return msgpack.encode(reports), references

    def orders(self) -> Iterator[Command]:
        while True:
            yield self._orders.get()

    def publish(self, reports: Sequence[Report]) -> None:
        self._reports.put(reports)

    def on_setup(self, setup: Setup) -> Setup:
        """It has what Ray gave it: one GPU that it sees as the first, or its part of a node."""
        super().on_setup(setup)
        given = {"threads": self._cpus, "device": "cuda" if self._gpus else "cpu"}
        config = WorkerConfig.model_validate_json(setup.config).model_copy(update=given)
        others = 0 if self._gpus else max(usable_cores() // self._cpus - 1, 0)
        return structs.replace(
            setup, config=config.model_dump_json(), sharers=others * setup.decoders
        )
