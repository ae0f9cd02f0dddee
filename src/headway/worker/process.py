"""The worker as a child process: `python -m headway.worker.process SOCKET_FD`.

It lives exactly as long as its socket to the front, so it cannot be orphaned.
"""

import gc
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from headway.config import WorkerConfig
from headway.errors import SetupError, one_line
from headway.logs import log_as
from headway.runners.device import Device
from headway.worker.loading import Loader
from headway.worker.loop import Worker
from headway.worker.messages import HEADER, Load, Order, Refused, Report, Setup, decode_order, frame

LANE_NICENESS = 10


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        self.orders = self._read()

    def _read(self) -> Iterator[Order]:
        with self._socket.makefile("rb") as stream, suppress(ConnectionError):
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                (size,) = HEADER.unpack(header)
                if len(body := stream.read(size)) == size:
                    yield decode_order(body)

    def publish(self, reports: Sequence[Report]) -> None:
        data = frame(reports)
        with self._sending, suppress(ConnectionError):  # the reader notices, and exits
            self._socket.sendall(data)


def serve(channel: Channel, device: Device, setup: Setup) -> None:
    worker = Worker(device.lanes, channel.publish)

    def load(order: Load) -> None:
        try:
            stages, loaded = Loader(order, device, setup).load()
        except Exception as error:
            channel.publish([Refused(order.id, one_line(error))])
        else:
            gc.collect()
            gc.freeze()  # or every full collection walks torch's objects, for tens of ms
            for plan, runner in stages:
                worker.add_model(plan, runner)
            channel.publish([loaded])

    for lane in range(device.lanes):
        _start_computing(device, worker.run_lane, lane)
    for order in channel.orders:
        if isinstance(order, Load):
            _start_computing(device, load, order)
        elif not isinstance(order, Setup):
            worker.handle(order)


def _start_computing(device: Device, work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        # Lanes fill every core. Lowering them lets a newcomer be read and queued without delay.
        if sys.platform == "linux":  # where niceness belongs to a thread
            os.nice(LANE_NICENESS)
        device.claim_threads()
        try:
            work(*arguments)
        except BaseException:  # a lost lane would hang its requests; a lost worker fails them
            logging.getLogger("headway.worker").exception("the worker hit a bug")
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _end_with_the_front() -> None:
    """A hung worker would not see its socket close, nor would what a runner has started.

    So a shell waits on the input, which only the front can write to, and then kills them all.
    """
    with suppress(OSError), Path(os.devnull).open() as nothing:
        subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"])
        os.dup2(nothing.fileno(), 0)


def main(descriptor: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front drains first, then hangs up
    sys.setswitchinterval(0.0005)  # lanes take the GIL back after every kernel
    _end_with_the_front()
    channel = Channel(int(descriptor))
    setup = next(channel.orders, None)
    if isinstance(setup, Setup):
        log_as(setup.log_format)
        try:
            config = WorkerConfig.model_validate_json(setup.config)
            device = Device.choose(config, decodes=setup.decoders > 0)
        except SetupError as error:
            for order in channel.orders:
                if isinstance(order, Load):
                    channel.publish([Refused(order.id, str(error))])
        else:
            serve(channel, device, setup)
    os._exit(0)  # lanes may be inside a kernel, where tearing the interpreter down crashes


if __name__ == "__main__":
    main(*sys.argv[1:])
