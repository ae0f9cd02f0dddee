"""A worker's end of its link to the front: it reads commands, loads models and runs lanes."""

import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from headway.config import WorkerConfig
from headway.errors import SetupError, one_line
from headway.interpreter import SWITCH_INTERVAL_S
from headway.logs import log_as
from headway.models.device import Device
from headway.protocol import messages
from headway.protocol.messages import HEADER, Command, Load, LoadFailed, Report, Setup
from headway.worker.loader import load_model
from headway.worker.loop import Worker

log = logging.getLogger("headway.worker")


class WorkerServer:
    owns_process = True  # and so may set its logging, garbage collection and thread switching

    def __init__(
        self, commands: Iterator[Command], publish: Callable[[Sequence[Report]], None]
    ) -> None:
        self._commands, self._publish = commands, publish
        self.threads: list[threading.Thread] = []

    def serve(self) -> None:
        """Serves until the commands end. Batches may still be running when it returns."""
        setup = next(self._commands, None)
        if not isinstance(setup, Setup):
            return
        if self.owns_process:
            log_as(setup.log_format)
            sys.setswitchinterval(SWITCH_INTERVAL_S)
        try:
            config = WorkerConfig.model_validate_json(setup.config)
            device = Device.choose(config, decodes=setup.decoders > 0, among=setup.neighbors + 1)
        except SetupError as error:
            for command in self._commands:
                if isinstance(command, Load):
                    self._publish([LoadFailed(command.id, str(error))])
        else:
            self._work(device, setup)

    def run_or_crash(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except BaseException:
            log.exception("the worker hit a bug")
            self.crash()

    def crash(self) -> None:
        """Ends the worker: a lost lane would hang its requests, but a lost worker fails them."""
        os._exit(1)

    def claim_threads(self, device: Device) -> None:
        device.claim_threads()

    def _work(self, device: Device, setup: Setup) -> None:
        worker = Worker(device.lanes, self._publish)
        for lane in range(device.lanes):
            self._start_thread(device, worker.run_lane, lane)
        try:
            for command in self._commands:
                if isinstance(command, Load):
                    self._start_thread(device, self._load, command, device, setup, worker)
                elif not isinstance(command, Setup):
                    worker.handle(command)
        finally:
            worker.stop()

    def _load(self, command: Load, device: Device, setup: Setup, worker: Worker) -> None:
        try:
            model = load_model(command, device, setup)
        except Exception as error:
            self._publish([LoadFailed(command.id, one_line(error))])
        else:
            if self.owns_process:
                gc.collect()
                gc.freeze()  # or every full collection walks torch's objects, for tens of ms
            for plan, runner in model.stages:
                worker.add_model(plan, runner)
            details = (model.spec, model.stages[0][0], model.dimensions, model.tokenizer)
            compute = (device.lanes, str(device), model.dtype, model.kv_token_bytes)
            self._publish([messages.Loaded(command.id, *details, *compute)])

    def _start_thread(self, device: Device, work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            self.claim_threads(device)
            self.run_or_crash(work, *arguments)

        self.threads.append(threading.Thread(target=run, name="headway-lane", daemon=True))
        self.threads[-1].start()


class SocketWorkerServer(WorkerServer):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(self._receive(), self._send)
        self.socket = connection
        self._sending = threading.Lock()

    def _receive(self) -> Iterator[Command]:
        with self.socket.makefile("rb") as stream, suppress(ConnectionError):
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                (size,) = HEADER.unpack(header)
                if len(body := stream.read(size)) == size:
                    yield messages.decode_command(body)

    def _send(self, reports: Sequence[Report]) -> None:
        data = messages.frame(reports)
        with self._sending, suppress(ConnectionError):  # the reader notices, and ends
            self.socket.sendall(data)
