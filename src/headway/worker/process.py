"""The worker as a child process: `python -m headway.worker.process SOCKET_FD [ADDRESS]`.

The process ends when its socket to its parent closes, so it cannot be orphaned. With an address,
its parent is a supervisor, and the fronts connect there.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from headway.interpreter import frozen_gc

with frozen_gc():
    from headway.worker.server import SharedWorkerServer, SocketWorkerServer


def _exit_with_the_front() -> None:
    """Kills the process group when the front exits: a hung worker would not see its socket close.

    A shell waits on stdin, which only the front holds open. It also kills a runner's subprocesses.
    """
    with suppress(OSError), Path(os.devnull).open() as nothing:
        subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"])
        os.dup2(nothing.fileno(), 0)


def main(descriptor: str, address: str | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front drains first, then hangs up
    _exit_with_the_front()
    parent = socket.socket(fileno=int(descriptor))
    (SharedWorkerServer(parent, address) if address else SocketWorkerServer(parent)).serve()
    os._exit(0)  # lanes may be inside a kernel, where tearing the interpreter down crashes


if __name__ == "__main__":
    main(*sys.argv[1:])
