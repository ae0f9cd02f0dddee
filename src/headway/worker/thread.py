"""The worker on threads of someone else's process, which it leaves as it found it."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import torch

from headway.models.device import Device
from headway.protocol.messages import Setup
from headway.worker.serving import OverSocket

_claiming = threading.Lock()


class ThreadWorker(OverSocket):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._ended: Future[int] = Future()

    @classmethod
    async def launch(cls, end: socket.socket) -> Self:
        guest = cls(end)
        threading.Thread(target=guest._stay, name="headway-worker", daemon=True).start()
        return guest

    @property
    def has_exited(self) -> bool:
        return self._ended.done()

    async def end(self, wait_s: float) -> int:
        """A thread cannot be killed, so this takes as long as its last batch."""
        return await asyncio.wrap_future(self._ended)

    def on_setup(self, setup: Setup) -> Setup:
        return setup

    def on_load(self) -> None:
        """Leaves the host's garbage collector alone."""

    def on_bug(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def claim_threads(self, device: Device) -> None:
        """torch also takes a thread's count as that of threads to come, so another puts it back."""
        with _claiming:
            restoring = threading.Thread(
                target=torch.set_num_threads, args=[torch.get_num_threads()]
            )
            device.claim_threads()
            restoring.start()
            restoring.join()

    def _stay(self) -> None:
        try:
            self.serve()
        finally:
            self.on_bug()  # harmless after a plain end
            for thread in self.threads:
                thread.join()
            self.socket.close()
            gc.collect()  # the models are in cycles
            torch.cuda.empty_cache()
            self._ended.set_result(0)
