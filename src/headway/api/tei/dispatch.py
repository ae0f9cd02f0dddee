"""`POST /`, for clients that are given one URL and nothing else."""

from msgspec import Struct

from headway.api.call import ApiCall
from headway.api.tei import embed, scores
from headway.checkpoints.encoder import ModelKind


class AnyRequest(Struct):
    model: str | None = None


async def by_shape(call: ApiCall) -> bytes:
    """Reranks, compares, embeds or classifies: by the body's shape, and then by the model."""
    body, catalog = call.body, call.context.catalog
    if body.has("query"):
        return await scores.rerank(call)
    if isinstance(body.get("inputs"), dict):
        return await embed.similarity(call)
    scoring: tuple[ModelKind, ...] = ("classify", "rerank")
    embedding: tuple[ModelKind, ...] = ("embed", "sparse")
    wants_scores = body.has("parameters") or body.has("raw_scores")
    kinds = scoring + embedding if wants_scores else embedding + scoring
    name = catalog.choose(call.path_model or body.parse(AnyRequest).model, kinds)
    handlers = {"embed": embed.embed, "sparse": embed.embed_sparse}
    return await handlers.get(catalog.kind_of(name) or kinds[0], scores.predict)(call)
