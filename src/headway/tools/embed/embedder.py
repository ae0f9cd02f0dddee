"""Computing the vectors that a checkpoint lacks."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from typing import NamedTuple

from headway.errors import SetupError, quoted
from headway.protocol.inputs import Floats
from headway.tools.embed.checkpoint import Checkpoint
from headway.tools.tables.rows import Table

REQUEST_CHARS = 64_000


class TextRefused(SetupError):
    """The model rejected a request, because of one text or because it had too many."""


@dataclass(frozen=True)
class Embedder:
    embed: Callable[[list[str]], Floats]
    request_size: int
    concurrency: int


class TextChunk(NamedTuple):
    rows: list[int]
    texts: list[str]


def missing_chunks(table: Table, checkpoint: Checkpoint, size: int) -> Iterator[TextChunk]:
    """Yields each window's missing rows, longest first, which keeps padding small."""
    first_row = 0
    for texts, _ in table.windows():
        missing = checkpoint.read(first_row, texts)[1]
        chunk, chars = TextChunk([], []), 0
        for index in sorted(missing, key=lambda index: -len(texts[index])):
            chunk.rows.append(first_row + index)
            chunk.texts.append(texts[index])
            chars += len(texts[index])
            if len(chunk.rows) == size or chars >= REQUEST_CHARS:
                yield chunk
                chunk, chars = TextChunk([], []), 0
        if chunk.rows:
            yield chunk
        first_row += len(texts)


def compute(table: Table, checkpoint: Checkpoint, embedder: Embedder) -> Iterator[TextChunk]:
    """Yields each chunk once its vectors are in the checkpoint."""
    in_flight: set[Future[TextChunk]] = set()
    threads = ThreadPoolExecutor(embedder.concurrency)  # never joined, or Ctrl-C would be slow
    for chunk in missing_chunks(table, checkpoint, embedder.request_size):
        if len(in_flight) == embedder.concurrency:
            done, in_flight = wait(in_flight, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
        in_flight.add(threads.submit(_embed_chunk, chunk, checkpoint, embedder))
    yield from (future.result() for future in as_completed(in_flight))


def _embed_chunk(chunk: TextChunk, checkpoint: Checkpoint, embedder: Embedder) -> TextChunk:
    """Retries a rejected chunk in halves, to find the bad row or fit the server's limit."""
    rows, texts = chunk
    try:
        vectors = embedder.embed(texts)
    except TextRefused as error:
        if len(rows) == 1:
            raise SetupError(f"row {rows[0] + 1}, {quoted(texts[0])}: {error}") from None
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            _embed_chunk(TextChunk(rows[half], texts[half]), checkpoint, embedder)
    else:
        if vectors.shape[1] != checkpoint.dimensions:
            raise SetupError("the model's vectors have changed their size")
        checkpoint.write(rows, texts, vectors)
    return chunk
