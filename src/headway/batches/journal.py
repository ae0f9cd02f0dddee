"""A batch's output and error files, which are also the journal of its finished lines.

No other record of progress is kept, so a crash can neither lose nor repeat a line.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Raw, Struct

from headway.batches.disk import check_free
from headway.batches.lines import RequestLine
from headway.store.batches import sync
from headway.store.records import BatchCounts, new_id


class LineResponse(Struct):
    status_code: int
    request_id: str
    body: Raw


class LineError(Struct):
    """Why a request was not run."""

    code: str
    message: str


class LineResult(Struct):
    id: str
    custom_id: str
    line: int
    response: LineResponse | None = None
    error: LineError | None = None

    @classmethod
    def of(
        cls, line: RequestLine, response: LineResponse | None = None, error: LineError | None = None
    ) -> Self:
        return cls(new_id("batch_req_"), line.custom_id, line.number, response, error)

    @property
    def has_failed(self) -> bool:
        return self.response is None or self.response.status_code != 200


class _LineTokenDetails(Struct):
    cached_tokens: int | None = None


class _LineUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _LineTokenDetails | None = None


class _LineBody(Struct):
    usage: _LineUsage | None = None


class Journal:
    """Every method blocks."""

    def __init__(self, output: Path, errors: Path) -> None:
        self.sizes = {output: 0, errors: 0}
        self.done: set[int] = set()  # line numbers
        self.counts = BatchCounts()

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def recover(self) -> None:
        """Reads each file back, up to its first incomplete line."""
        for path in filter(Path.exists, self.sizes):
            with path.open("rb") as file, suppress(ValueError):
                for text in file:
                    if not text.endswith(b"\n"):
                        break
                    self._count(msgspec.json.decode(text, type=LineResult))
                    self.sizes[path] += len(text)

    def append(self, results: Sequence[LineResult], reserve_bytes: int = 0) -> None:
        """Skips lines that are already written, so a failed call can be repeated."""
        for path, has_failed in zip(self.sizes, (False, True), strict=True):
            new = [r for r in results if r.has_failed == has_failed and r.line not in self.done]
            if new:
                self._write(path, new, reserve_bytes)

    def seal(self) -> None:
        for path, size in self.sizes.items():
            if size:
                os.truncate(path, size)
                sync(path)
            else:
                path.unlink(missing_ok=True)

    def _write(self, path: Path, results: Sequence[LineResult], reserve_bytes: int) -> None:
        data = msgspec.json.Encoder().encode_lines(results)
        check_free(path.parent, len(data) + reserve_bytes)
        with path.open("ab") as file:
            file.truncate(self.sizes[path])  # drops a partial line from a crash or a full disk
            file.write(data)
        self.sizes[path] += len(data)
        for result in results:
            self._count(result)

    def _count(self, result: LineResult) -> None:
        counts = self.counts
        if result.response is None or result.has_failed:
            counts.failed += 1
        else:
            usage = msgspec.json.decode(result.response.body, type=_LineBody).usage or _LineUsage()
            details = usage.prompt_tokens_details or _LineTokenDetails()
            counts.completed += 1
            counts.input_tokens += usage.prompt_tokens or 0
            counts.output_tokens += usage.completion_tokens or 0
            counts.cached_tokens += details.cached_tokens or 0
        self.done.add(result.line)
