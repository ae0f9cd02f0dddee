"""The private folder that holds a server's Unix sockets, locks and shared counters."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headway.errors import SetupError

MAX_PARENT_BYTES = 64  # a Unix socket's whole path may have about 100
SHORT_PARENT = "/tmp"


@contextmanager
def new_run_dir() -> Iterator[Path]:
    with ExitStack() as opened:
        try:
            fits = len(os.fsencode(tempfile.gettempdir())) <= MAX_PARENT_BYTES
            made = tempfile.TemporaryDirectory(
                prefix="headway-", dir=None if fits else SHORT_PARENT, ignore_cleanup_errors=True
            )
        except OSError as error:
            advice = "set TMPDIR to a short path that can be written"
            raise SetupError(f"cannot make a folder for sockets: {error}; {advice}") from None
        folder = opened.enter_context(made)
        opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # or systemd deletes its files once they are old
        yield Path(folder)
