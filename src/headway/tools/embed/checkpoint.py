"""The vectors computed so far, in a file beside the result.

Each row has a fixed slot, with its vector and a digest of the vector and the text. So rows can be
written in any order, a torn write is detected, and an edited row is computed again.
"""

import fcntl
import os
import struct
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from headway.errors import SetupError
from headway.protocol.inputs import Floats

MAGIC, VERSION = b"headway embed\n", 1
HEAD = struct.Struct(f"<{len(MAGIC)}sHI")  # then the probe's vector, then the rows
DIGEST_BYTES = 8
# The vector of this text identifies a model, since a name can later point to other weights.
PROBE = "On the 14th of March, a quick brown fox was asked: who embeds the embedders?"
MAX_PROBE_DISTANCE = 0.01  # relative to the vector's norm; half precision changes less


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.dimensions = self._start = self._size = 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another headway embed is writing {path}") from None

    def begin(self, probe: Floats) -> None:
        head = os.pread(self._file, HEAD.size + probe.nbytes, 0)
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise SetupError(f"{self.path} exists and is not a checkpoint; move it")
        _, version, dimensions = HEAD.unpack_from(head.ljust(HEAD.size, b"\0"))
        if version > VERSION:
            raise SetupError(f"{self.path} has format {version}, from a newer Headway")
        if os.fstat(self._file).st_size <= HEAD.size + 4 * dimensions:  # it holds no row
            os.ftruncate(self._file, 0)
            self._put(HEAD.pack(MAGIC, VERSION, len(probe)) + _packed(probe), 0)
        elif dimensions != len(probe) or not _is_near(head[HEAD.size :], probe):
            fix = "use the same model and options, or delete it to start over"
            raise SetupError(f"{self.path} holds another model's vectors; {fix}")
        self.dimensions, self._size = len(probe), probe.nbytes + DIGEST_BYTES
        self._start = HEAD.size + probe.nbytes

    def write(self, rows: Sequence[int], texts: Sequence[str], vectors: Floats) -> None:
        for row, text, vector in zip(rows, texts, map(_packed, vectors), strict=True):
            self._put(vector + _digest(text, vector), self._start + row * self._size)

    def read(self, first_row: int, texts: Sequence[str]) -> tuple[Floats, list[int]]:
        """Returns the vectors (NaN for empty texts) and the indices of the missing ones."""
        size = len(texts) * self._size
        data = os.pread(self._file, size, self._start + first_row * self._size).ljust(size, b"\0")
        slots = np.frombuffer(data, np.uint8).reshape(len(texts), -1)
        vectors, missing = slots[:, :-DIGEST_BYTES].copy().view("<f4"), []
        for index, (text, place) in enumerate(zip(texts, slots, strict=True)):
            if is_empty(text):
                vectors[index] = np.nan
            elif _digest(text, vectors[index].tobytes()) != place[-DIGEST_BYTES:].tobytes():
                missing.append(index)
        return vectors, missing

    def close(self) -> None:
        """Unlocks the file, and deletes it if it has no rows. Requests in flight keep it open."""
        status = os.fstat(self._file)
        if status.st_size <= self._start and status.st_nlink:
            self.path.unlink()
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def _put(self, data: bytes, offset: int) -> None:
        while data:
            written = os.pwrite(self._file, data, offset)
            data, offset = data[written:], offset + written


def is_empty(text: str) -> bool:
    return not text or text.isspace()


def _packed(vector: Floats) -> bytes:
    return vector.astype("<f4", copy=False).tobytes()


def _digest(text: str, vector: bytes) -> bytes:
    return blake2b(vector + text.encode(), digest_size=DIGEST_BYTES).digest()


def _is_near(stored: bytes, probe: Floats) -> bool:
    distance = np.linalg.norm(np.frombuffer(stored, "<f4") - probe)
    return bool(distance <= MAX_PROBE_DISTANCE * np.linalg.norm(probe))
