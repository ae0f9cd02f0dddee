"""A text file's lines, however it was saved."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from headway.errors import SetupError

log = logging.getLogger(__name__)

MAX_LINE_CHARS = 16 * 2**20
CHUNK_BYTES = 2**20
MARKS = {  # UTF-32's first, since it begins as UTF-16's does
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or an archive; save it as CSV",
    (b"%PDF-",): "a PDF; extract its text first",
    (b"PAR1\x15",): "Parquet; pass --format parquet",
}
# A decoder reads ahead, so raising would blame the wrong line. No text decodes to a surrogate.
UNREADABLE = "\udcff"
codecs.register_error("headway.mark", lambda error: (UNREADABLE, getattr(error, "end", 0)))


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._encoding = encoding or self._find_encoding()

    def lines(self) -> Iterator[str]:
        """With their line breaks as they are."""
        with self._open() as binary:
            file = io.TextIOWrapper(binary, self._encoding, "headway.mark", newline="")
            last, number = "", 0
            for line in iter(partial(file.readline, MAX_LINE_CHARS + 1), ""):
                is_stray = line == "\r\n" and last.endswith("\r")  # Python's csv does so on Windows
                last, number = line, number + (not is_stray)
                if not is_stray:
                    self._check(line, number)
                    yield line.removeprefix("\ufeff")

    def problem(self, number: int, text: str) -> SetupError:
        return SetupError(f"{self.path}, line {number}: {text}")

    def _check(self, line: str, number: int) -> None:
        if len(line) > MAX_LINE_CHARS:
            raise self.problem(number, f"a line may have {MAX_LINE_CHARS:,} characters")
        if "\0" in line or UNREADABLE in line:
            mend = "mend the line, or pass the file's --encoding"
            raise self.problem(number, f"this is not text in {self._encoding}; {mend}")

    def _find_encoding(self) -> str:
        with self._open() as file:
            head = file.read(4096)
        for marks, what in NOT_TEXT.items():
            if head.startswith(marks):
                raise SetupError(f"{self.path} is {what}")
        if marked := [name for marks, name in MARKS.items() if head.startswith(marks)]:
            return marked[0]
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) // 20:
            return "utf-16-be" if even > odd else "utf-16-le"
        if self._has_only_stray_bytes():
            log.warning("%s is not UTF-8: reading it as Windows-1252 (see --encoding)", self.path)
            return "cp1252"
        return "utf-8"

    def _has_only_stray_bytes(self) -> bool:
        """A file that is mostly UTF-8 is a damaged one, which another encoding would garble."""
        decoder, whole, stray = codecs.getincrementaldecoder("utf-8")("headway.mark"), 0, 0
        with self._open() as file:
            for chunk in _chunks(file):
                text = decoder.decode(chunk, final=not chunk)
                stray += (bad := text.count(UNREADABLE))
                whole += len(text) - len(text.encode("ascii", "ignore")) - bad
        return stray > 10 * whole

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with gzip.open(self.path) if is_gzip(self.path) else self.path.open("rb") as file:
                yield cast(BinaryIO, file)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise SetupError(f"cannot read {self.path}: {reason}") from None


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    yield from iter(partial(file.read, CHUNK_BYTES), b"")
    yield b""
