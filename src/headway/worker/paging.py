"""KV pages, from a prefill worker's cache into a decode worker's."""

from collections import abc
from collections.abc import Iterator
from typing import Any

from headway.models.decoder.runner import DecoderRunner
from headway.models.decoder.sequence import Sequence
from headway.models.runner import Piece, Runner
from headway.protocol.messages import Adopt, Pages
from headway.scheduling import Batch, Result, Scheduler
from headway.scheduling.blocks import BLOCK

MESSAGE_BYTES = 8 * 2**20  # the scheduler waits while one is copied in


def exports(
    runner: Runner[Any],
    batch: Batch,
    pieces: abc.Sequence[Piece[Any]],
    results: abc.Sequence[Result],
) -> Iterator[Pages]:
    """The blocks that a batch has filled, while it still holds them."""
    if not isinstance(runner, DecoderRunner):
        return
    most = max(MESSAGE_BYTES // (runner.token_bytes * BLOCK), 1)
    for (job, _, _), piece, result in zip(batch.slices, pieces, results, strict=True):
        answer: Sequence = piece.payload
        if answer.exported is None or result.error is not None:
            continue
        filled = (piece.start + piece.tokens) // BLOCK
        for first in range(answer.exported, filled, most):
            answer.exported = end = min(first + most, filled)
            yield Pages(job.id, answer.digests[:end], first, *runner.export(piece.table[first:end]))


def adopt(scheduler: Scheduler, runner: Runner[Any], order: Adopt) -> None:
    """What does not fit, or is evicted before its request comes, is computed again."""
    assert isinstance(runner, DecoderRunner)
    pages = order.pages
    if taken := scheduler.adopt(order.model, pages.digests, pages.first):
        places = {at - pages.first: block for at, block in taken.items()}
        runner.take_in(pages.dtype, pages.data, len(pages.digests) - pages.first, places)
