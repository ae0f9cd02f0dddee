"""A worker's end of its link: taking orders, loading models and running lanes."""

import logging
import os
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from headway.config import WorkerConfig
from headway.errors import SetupError, one_line
from headway.models.device import Device
from headway.protocol.messages import (
    HEADER,
    Command,
    Load,
    LoadFailed,
    Report,
    Setup,
    decode_order,
    frame,
)
from headway.worker.loading import Loader
from headway.worker.loop import Worker

log = logging.getLogger("headway.worker")

LANE_NICENESS = 10


class Serving(ABC):
    """A subclass carries the messages, and does what depends on whose process it is."""

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []

    @abstractmethod
    def orders(self) -> Iterator[Command]: ...

    @abstractmethod
    def publish(self, reports: Sequence[Report]) -> None: ...

    @abstractmethod
    def on_bug(self) -> None:
        """A lost lane would hang its requests; a lost worker fails them."""

    def serve(self) -> None:
        """Until the orders end. Batches may still be running."""
        orders = self.orders()
        setup = next(orders, None)
        if not isinstance(setup, Setup):
            return
        setup = self.on_setup(setup)
        try:
            config = WorkerConfig.model_validate_json(setup.config)
            device = Device.choose(config, decodes=setup.decoders > 0, among=setup.neighbors + 1)
        except SetupError as error:
            for order in orders:
                if isinstance(order, Load):
                    self.publish([LoadFailed(order.id, str(error))])
        else:
            self._work(orders, device, setup)

    def on_setup(self, setup: Setup) -> Setup:
        return setup

    def on_load(self) -> None:  # noqa: B027
        pass

    def claim_threads(self, device: Device) -> None:
        device.claim_threads()

    def _work(self, orders: Iterator[Command], device: Device, setup: Setup) -> None:
        worker = Worker(device.lanes, self.publish)
        for lane in range(device.lanes):
            self._start_computing(device, worker.run_lane, lane)
        try:
            for order in orders:
                if isinstance(order, Load):
                    self._start_computing(
                        device, self._load, Loader(order, device, setup), order, worker
                    )
                elif not isinstance(order, Setup):
                    worker.handle(order)
        finally:
            worker.stop()

    def _load(self, loader: Loader, order: Load, worker: Worker) -> None:
        try:
            stages, loaded = loader.load()
        except Exception as error:
            self.publish([LoadFailed(order.id, one_line(error))])
        else:
            self.on_load()
            for plan, runner in stages:
                worker.add_model(plan, runner)
            self.publish([loaded])

    def _start_computing(self, device: Device, work: Callable[..., None], *given: object) -> None:
        def run() -> None:
            # Lanes fill every core. Lowering them lets a newcomer be read and queued without delay.
            if sys.platform == "linux":  # where niceness belongs to a thread
                os.nice(LANE_NICENESS)
            self.claim_threads(device)
            try:
                work(*given)
            except BaseException:
                log.exception("the worker hit a bug")
                self.on_bug()

        self.threads.append(threading.Thread(target=run, name="headway-lane", daemon=True))
        self.threads[-1].start()


class OverSocket(Serving):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket = connection
        self._sending = threading.Lock()

    def on_bug(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def orders(self) -> Iterator[Command]:
        with self.socket.makefile("rb") as stream, suppress(ConnectionError):
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                (size,) = HEADER.unpack(header)
                if len(body := stream.read(size)) == size:
                    yield decode_order(body)

    def publish(self, reports: Sequence[Report]) -> None:
        data = frame(reports)
        with self._sending, suppress(ConnectionError):  # the reader notices, and ends
            self.socket.sendall(data)
