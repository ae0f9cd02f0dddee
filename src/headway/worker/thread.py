"""The worker as threads of a library user's process, whose global state it leaves unchanged."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import torch

from headway.models.device import Device
from headway.worker.server import SocketWorkerServer

_thread_count_lock = threading.Lock()


class ThreadWorker(SocketWorkerServer):
    owns_process = False

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._ended: Future[int] = Future()
        self._is_abandoned = False

    @classmethod
    async def launch(cls, end: socket.socket) -> Self:
        worker = cls(end)
        threading.Thread(target=worker._run, name="headway-worker", daemon=True).start()
        return worker

    @property
    def has_exited(self) -> bool:
        return self._ended.done()

    async def end(self, wait_s: float) -> int:
        """A thread cannot be killed. So it waits for the last batch, unless told not to wait."""
        self._is_abandoned |= wait_s == 0
        return 1 if self._is_abandoned else await asyncio.wrap_future(self._ended)

    def crash(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def claim_threads(self, device: Device) -> None:
        """torch makes this count the default for new threads, so another thread restores that."""
        with _thread_count_lock:
            default = torch.get_num_threads()
            restoring = threading.Thread(target=torch.set_num_threads, args=[default])
            device.claim_threads()
            restoring.start()
            restoring.join()

    def _run(self) -> None:
        try:
            self.serve()
        finally:
            self.crash()  # closes the link; harmless after a normal end
            for thread in self.threads:
                thread.join()
            self.socket.close()
            gc.collect()  # the models are in reference cycles
            torch.cuda.empty_cache()
            self._ended.set_result(0)
