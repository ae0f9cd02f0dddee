"""`POST /`, for clients that are given one URL and nothing else."""

from fastapi import Response
from msgspec import Raw, Struct

from headway.api.exchange import HttpContext
from headway.api.tei import embed, scores
from headway.api.tei.wire import is_given
from headway.checkpoints.encoder import ModelKind


class Shape(Struct):
    model: str | None = None
    query: Raw = Raw()
    inputs: Raw = Raw()
    parameters: Raw = Raw()
    raw_scores: Raw = Raw()


async def by_shape(exchange: HttpContext) -> Response:
    """Reranks, compares, embeds or classifies: by the body's shape, and then by the model."""
    shape = await exchange.read(Shape)
    if is_given(shape.query):
        return await scores.rerank(exchange)
    if bytes(memoryview(shape.inputs)[:1]) == b"{":
        return await embed.similarity(exchange)
    scoring: tuple[ModelKind, ...] = ("classify", "rerank")
    embedding: tuple[ModelKind, ...] = ("embed", "sparse")
    wants_scores = is_given(shape.parameters) or is_given(shape.raw_scores)
    tasks = scoring + embedding if wants_scores else embedding + scoring
    handlers = {"embed": embed.embed, "sparse": embed.embed_sparse}
    name = exchange.catalog.choose(exchange.asked(shape.model), tasks)
    task = exchange.catalog.task_of(name) or tasks[0]
    return await handlers.get(task, scores.predict)(exchange)
