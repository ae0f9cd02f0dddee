"""Headway on the stand-in device, and the processor time of each of its processes."""

import os
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.host.meter import Meter

ROOT = Path(__file__).parents[2]
WORKER = "benchmarks.host.worker"
FALLBACKS = ("runs on the CPU", "will be slower")  # as the log puts them
PROGRAM = f"""
from headway.backends.workers import link
from headway.cli import main
link.PROGRAM = ("-m", {WORKER!r})
main()
"""


@dataclass(frozen=True)
class Usage:
    """What a server has used: until one moment, or between two."""

    seconds: float
    processor_s: dict  # by role and process id
    device_s: float = 0
    passes: float = 0
    rows: float = 0

    def __sub__(self, earlier):
        spent = {key: s - earlier.processor_s.get(key, 0) for key, s in self.processor_s.items()}
        counts = (self.passes - earlier.passes, self.rows - earlier.rows)
        return Usage(
            self.seconds - earlier.seconds, spent, self.device_s - earlier.device_s, *counts
        )

    def of(self, role=None):
        """The processor seconds of the fronts, the worker or the others; by default, of all."""
        return sum(s for (own, _), s in self.processor_s.items() if role in (None, own))


class Measured:
    def __init__(self, server, folder, meter=None):
        self.url, self.port = server.url, int(server.url.rpartition(":")[2])
        self.folder, self._server, self._meter, self._roles = Path(folder), server, meter, {}

    def processes(self, role):
        self._roles.clear()  # a process that was starting may listen by now
        return [each for each in self._server.processes if self._role(each) == role]

    def usage(self):
        spent = {}
        for process in self._server.processes:
            with suppress(OSError):  # Linux's clock for the process; psutil's steps by 10 ms
                spent[self._role(process), process.pid] = time.clock_gettime(~process.pid << 3 | 2)
        return Usage(time.monotonic(), spent, *(self._meter.read() if self._meter else ()))

    def _role(self, process):
        """A front is a process that listens on the port. A supervisor is among the others."""
        if process.pid not in self._roles:
            with suppress(psutil.Error):
                if WORKER in process.cmdline():
                    self._roles[process.pid] = "worker"
                elif self._listens(process):
                    self._roles[process.pid] = "front"
                else:
                    self._roles[process.pid] = "other"
        return self._roles.get(process.pid, "other")

    def _listens(self, process):
        sockets = process.net_connections("tcp")
        return any(each.laddr.port == self.port and each.status == "LISTEN" for each in sockets)


@contextmanager
def headway(config, fronts=1):
    """`config` has no `[server]` table."""
    with tempfile.TemporaryDirectory() as folder:
        _export(STAND_IN_METER=f"{folder}/meter")
        meter = Meter(f"{folder}/meter")
        own = f"[server]\nstate_dir = 'state'\nfronts = {fronts}\n"
        Path(folder, "headway.toml").write_text(own + config)
        command = [sys.executable, "-c", PROGRAM, "serve", "--config", "headway.toml"]
        with servers.serve(command, folder, sleeps=False) as server:
            log, ours = Path(folder, "log"), Measured(server, folder, meter)
            _wait_until_ready(log)
            try:
                yield ours
            finally:
                if "Traceback" in log.read_text():
                    print(log.read_text()[-5000:], file=sys.stderr)


def _wait_until_ready(log):
    """One front may be healthy before the others are."""
    deadline = time.monotonic() + servers.START_TIMEOUT_S
    while "is ready at" not in (text := log.read_text()):
        assert time.monotonic() < deadline, text
        time.sleep(0.1)
    assert not any(each in text for each in FALLBACKS), f"this is not the CUDA path:\n{text}"


@contextmanager
def bare_route():
    _export()
    command = [sys.executable, "-m", "benchmarks.host.bare"]
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.serve(command, folder, sleeps=False) as server,
    ):
        yield Measured(server, folder)


def _export(**variables):
    """A server starts in a folder of its own, from which it must still find this package."""
    paths = dict.fromkeys([*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(ROOT)])
    os.environ.update(variables, PYTHONPATH=os.pathsep.join(filter(None, paths)))
