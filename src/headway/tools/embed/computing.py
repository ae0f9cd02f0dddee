"""Computing the vectors that a checkpoint lacks."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from headway.errors import SetupError, quoted
from headway.protocol.inputs import Floats
from headway.tools.embed.checkpoint import Checkpoint
from headway.tools.tables.rows import Table

REQUEST_CHARS = 64_000


class TextRefused(SetupError):
    """It may be the fault of one text, or of their number."""


@dataclass(frozen=True)
class Embedder:
    embed: Callable[[list[str]], Floats]
    request_size: int
    concurrency: int


class Request(NamedTuple):
    rows: list[int]
    texts: list[str]


def requests(table: Table, checkpoint: Checkpoint, size: int) -> Iterator[Request]:
    """Each window's missing rows, longest first, so that a server which pads has little to add."""
    first_row = 0
    for texts, _ in table.windows():
        missing = checkpoint.read(first_row, texts)[1]
        request, chars = Request([], []), 0
        for index in sorted(missing, key=lambda index: -len(texts[index])):
            request.rows.append(first_row + index)
            request.texts.append(texts[index])
            chars += len(texts[index])
            if len(request.rows) == size or chars >= REQUEST_CHARS:
                yield request
                request, chars = Request([], []), 0
        if request.rows:
            yield request
        first_row += len(texts)


def compute(table: Table, checkpoint: Checkpoint, embedder: Embedder) -> Iterator[Request]:
    """Yields each request once it is in the checkpoint."""

    def finished() -> Iterator[Request]:
        for future in wait(underway, return_when=FIRST_COMPLETED).done:
            future.result()
            yield underway.pop(future)

    underway: dict[Future[None], Request] = {}
    threads = ThreadPoolExecutor(embedder.concurrency)  # never waited for, or Ctrl-C would be slow
    for request in requests(table, checkpoint, embedder.request_size):
        if len(underway) == embedder.concurrency:
            yield from finished()
        underway[threads.submit(_fulfil, request, checkpoint, embedder)] = request
    while underway:
        yield from finished()


def _fulfil(request: Request, checkpoint: Checkpoint, embedder: Embedder) -> None:
    """A refused request is tried in halves, which finds the row or suits a smaller limit."""
    rows, texts = request
    try:
        vectors = embedder.embed(texts)
    except TextRefused as error:
        if len(rows) == 1:
            raise SetupError(f"row {rows[0] + 1}, {quoted(texts[0])}: {error}") from None
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            _fulfil(Request(rows[half], texts[half]), checkpoint, embedder)
    else:
        if vectors.shape[1] != checkpoint.dimensions:
            raise SetupError("the model's vectors have changed their size")
        checkpoint.write(rows, texts, vectors)
