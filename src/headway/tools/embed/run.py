"""From a table to a result file: count, compute what is missing, write."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich import progress
from rich.console import Console

from headway.errors import SetupError, quoted
from headway.protocol.inputs import Floats
from headway.tools.embed.checkpoint import PROBE, Checkpoint, is_empty
from headway.tools.embed.writers import VectorWriter, writer_for
from headway.tools.tables.table import WINDOW_ROWS, RowWindow, Table

log = logging.getLogger(__name__)

REQUEST_CHARS = 64_000
LOG_EVERY_S = 30  # where there is no terminal for a bar
ROW_CHARS, READ_CHARS = 16, 2000  # for progress: a row's overhead, and the usual truncation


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


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


def embed_table(table: Table, out: Path, name: str, start: Callable[[], Embedder]) -> None:
    """Reads the whole file first, so that input errors are found before the model loads."""
    log.info("reading texts from %s", table.source)
    rows, empty = _count(table)
    writer = writer_for(out.suffix.lower(), table, name)
    for note, count in (+table.notes).items():
        log.warning("%s: %s", note, f"{count:,}")
    if empty:
        log.warning("rows with no text, whose vectors are %s: %s", writer.empty, f"{empty:,}")
    try:
        with closing(Checkpoint(checkpoint_path(out))) as checkpoint:
            embedder = start()
            checkpoint.begin(embedder.embed([PROBE])[0])
            began = time.monotonic()
            _compute(table, checkpoint, embedder, rows - empty)
            _write(table, checkpoint, writer, out, rows)
            checkpoint.path.unlink()
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror or error}") from None
    took_s, shape = time.monotonic() - began, f"{rows:,} × {checkpoint.dimensions}"
    log.info("wrote %s vectors to %s in %.1f s", shape, out, took_s)


def _count(table: Table) -> tuple[int, int]:
    rows = empty = 0
    for texts, _ in table.windows():
        rows, empty = rows + len(texts), empty + sum(map(is_empty, texts))
    if rows == empty:
        raise SetupError("the input's text column is empty" if rows else "the input has no rows")
    return rows, empty


def _compute(table: Table, checkpoint: Checkpoint, embedder: Embedder, rows: int) -> None:
    left = work = 0
    for _, texts in _missing_chunks(table, checkpoint, WINDOW_ROWS):
        left, work = left + len(texts), work + _work(texts)
    resumed = f"; {rows - left:,} are done already" if left < rows else ""
    log.info("embedding %s rows%s", f"{left:,}", resumed)
    console, logged_at = Console(stderr=True), time.monotonic()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        f"{{task.fields[done]:,}} of {rows:,} rows,",
        progress.TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )
    with bar:
        task = bar.add_task("", total=work, done=rows - left)
        for _, texts in _embed_missing(table, checkpoint, embedder):
            left -= len(texts)
            bar.update(task, advance=_work(texts), done=rows - left)
            if bar.disable and time.monotonic() > logged_at + LOG_EVERY_S:
                logged_at, left_s = time.monotonic(), bar.tasks[0].time_remaining
                estimate = "" if left_s is None else f", about {left_s:,.0f} s left"
                log.info("%s of %s rows%s", f"{rows - left:,}", f"{rows:,}", estimate)


def _missing_chunks(table: Table, checkpoint: Checkpoint, size: int) -> Iterator[TextChunk]:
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


def _embed_missing(table: Table, checkpoint: Checkpoint, embedder: Embedder) -> Iterator[TextChunk]:
    """Yields each chunk once its vectors are in the checkpoint."""
    in_flight: set[Future[TextChunk]] = set()
    threads = ThreadPoolExecutor(embedder.concurrency)  # never joined, or Ctrl-C would be slow
    for chunk in _missing_chunks(table, checkpoint, embedder.request_size):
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


def _work(texts: Sequence[str]) -> int:
    return sum([ROW_CHARS + min(len(text), READ_CHARS) for text in texts])


def _write(
    table: Table, checkpoint: Checkpoint, writer: VectorWriter, out: Path, rows: int
) -> None:
    def parts() -> Iterator[tuple[RowWindow, Floats]]:
        done = 0
        for window in table.windows():
            vectors, missing = checkpoint.read(done, window.texts)
            if missing:
                raise changed
            yield window, vectors
            done += len(vectors)
        if done != rows:
            raise changed

    changed = SetupError("the input changed while it was read")
    temporary = out.with_name(f".{out.name}.draft")  # the checkpoint's lock covers it too
    try:
        with temporary.open("wb") as file:
            writer.write(file, parts(), (rows, checkpoint.dimensions))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(out)
    finally:
        temporary.unlink(missing_ok=True)
