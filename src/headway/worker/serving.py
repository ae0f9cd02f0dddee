"""A worker's end of its link: taking orders, loading models and running lanes."""

import gc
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
from headway.logs import log_as
from headway.models.device import Device
from headway.protocol.messages import (
    HEADER,
    Command,
    Load,
    Loaded,
    LoadFailed,
    Report,
    Setup,
    decode_order,
    frame,
)
from headway.worker.loading import load_model
from headway.worker.loop import Worker

log = logging.getLogger("headway.worker")

LANE_NICENESS = 10


class Serving(ABC):
    """A subclass carries the messages. The hooks assume that the worker owns its process."""

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []

    @abstractmethod
    def orders(self) -> Iterator[Command]: ...

    @abstractmethod
    def publish(self, reports: Sequence[Report]) -> None: ...

    def on_bug(self) -> None:
        """Ends the worker: a lost lane would hang its requests, but a lost worker fails them."""
        os._exit(1)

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
        log_as(setup.log_format)
        return setup

    def on_load(self) -> None:
        gc.collect()
        gc.freeze()  # or every full collection walks torch's objects, for tens of ms

    def claim_threads(self, device: Device) -> None:
        device.claim_threads()

    def _work(self, orders: Iterator[Command], device: Device, setup: Setup) -> None:
        worker = Worker(device.lanes, self.publish)
        for lane in range(device.lanes):
            self._start_computing(device, worker.run_lane, lane)
        try:
            for order in orders:
                if isinstance(order, Load):
                    self._start_computing(device, self._load, order, device, setup, worker)
                elif not isinstance(order, Setup):
                    worker.handle(order)
        finally:
            worker.stop()

    def _load(self, order: Load, device: Device, setup: Setup, worker: Worker) -> None:
        try:
            spec, stages, dtype, tokenizer, dimensions, kv_bytes = load_model(order, device, setup)
        except Exception as error:
            self.publish([LoadFailed(order.id, one_line(error))])
        else:
            self.on_load()
            for plan, runner in stages:
                worker.add_model(plan, runner)
            details = (dimensions, tokenizer, device.lanes, str(device), dtype, kv_bytes)
            self.publish([Loaded(order.id, spec, stages[0][0], *details)])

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
