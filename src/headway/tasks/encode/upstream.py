"""An embedding model or a reranker that an upstream runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import json

from headway.backends.upstream.backend import Upstream
from headway.backends.upstream.request import Operation
from headway.checkpoints.encoder import ModelKind
from headway.errors import Cause, RequestError
from headway.protocol.inputs import CHARS_PER_TOKEN
from headway.scheduling import CostModel, ModelPlan
from headway.service.context import RequestContext
from headway.service.item_cache import Vector
from headway.service.model import UpstreamModel
from headway.service.relay import relay
from headway.service.request import ServiceRequest
from headway.tasks.encode.chunks import map_chunks
from headway.tasks.encode.inputs import EncodeOptions, IdReader, Item
from headway.tasks.encode.operations import EmbedOperation, ExtraFields, RerankOperation
from headway.tasks.encode.outputs import logits
from headway.tasks.encode.requests import (
    Embed,
    Embeddings,
    Relevance,
    Rerank,
    check_dimensions,
    encode_items,
)

BATCH_TOKENS = 2048
# Any other field is sent to the upstream, and only requests with equal fields share a call.
OWN_FIELDS = (
    *("model", "user", "service_tier", "input", "inputs", "encoding_format"),
    *("query", "texts", "documents", "top_n", "return_documents", "return_text", "rank_fields"),
)
MAX_EXTRA_BYTES = 65_536  # they are sent with every call that a request is divided into


class UpstreamEncoder(UpstreamModel):
    def __init__(self, kind: ModelKind, upstream: Upstream) -> None:
        config, cost = upstream.config, CostModel(10, 0.1, 1e-6)
        limits = (config.max_batch_tokens or BATCH_TOKENS, config.max_batch_size)
        # Few length buckets: lengths are estimates, and a call costs more than a local batch.
        buckets: dict[str, Any] = {"padded": True, "bands": 1} if kind == "embed" else {}
        super().__init__(kind, upstream, ModelPlan(kind, cost, *limits, **buckets))
        self._ids = IdReader(config)

    def dimensions(self, asked: int | None) -> int:
        if asked is not None and asked < 1:
            raise RequestError(Cause.INVALID, "dimensions must be at least 1.", param="dimensions")
        return asked or 0

    async def embed(self, request: Embed, context: RequestContext) -> Embeddings:
        asked, extra = self.dimensions(request.dimensions), _extra_fields(request)
        compute = partial(self._embed, context, request.options, extra)
        encoded = await encode_items(context, request.items, (extra, request.options), compute)
        width, *others = {len(output) // 4 for output in encoded.outputs}
        if others:
            message = f"The upstream of {self.name} gave vectors of different lengths."
            raise RequestError(Cause.UPSTREAM_FAILED, message)
        check_dimensions(request.dimensions, width)
        normalize = self.config.normalize if request.normalize is None else request.normalize
        if normalize is None:  # some servers ignore `dimensions`
            normalize = 0 < asked < width
        return await encoded.embeddings(context, asked or width, normalize=normalize)

    async def rerank(self, request: Rerank, context: RequestContext) -> Relevance:
        async def compute(_: object) -> list[Vector]:
            query_tokens = _estimate(request.query)
            lengths = [query_tokens + _estimate(text) for text in request.texts]
            return await self._run(context, [(operation, text) for text in request.texts], lengths)

        operation = RerankOperation(_extra_fields(request), request.query)
        encoded = await encode_items(context, request.pairs, None, compute)
        scores = logits(encoded.outputs)[:, 0]
        return Relevance(scores, scores, encoded.usage)

    async def _embed(
        self,
        context: RequestContext,
        options: EncodeOptions,
        extra: ExtraFields,
        items: Sequence[Item],
    ) -> list[Vector]:
        if (options.prompt_name or options.keep_end) and not self.backend.is_tei:
            param = "prompt_name" if options.prompt_name else "truncation_direction"
            message = f"The upstream of {self.name} is not TEI, and has no {param}."
            raise RequestError(Cause.UNSUPPORTED, message, param=param)
        if any(isinstance(item, list) for item in items):
            items = await map_chunks(context, partial(self._ids.read, options=options), items)
        if (prompt := self.config.default_prompt) and not options.prompt_name:
            items = [prompt + item if isinstance(item, str) else item for item in items]
        operations = {has_ids: EmbedOperation(extra, has_ids) for has_ids in (False, True)}
        jobs = [(operations[isinstance(item, list)], item) for item in items]
        return await self._run(context, jobs, list(map(_estimate, items)))

    async def _run(
        self, context: RequestContext, jobs: Sequence[tuple[Operation, object]], lengths: list[int]
    ) -> list[Vector]:
        handle = relay(context, self, jobs, lengths)
        outputs = await context.collect(handle)
        context.correct_lengths(handle.lengths)
        return list(zip(outputs, handle.lengths, strict=True))


def _estimate(item: Item) -> int:
    """Counts bytes, since a character of several bytes takes more tokens too."""
    if isinstance(item, list):
        return len(item)
    texts = [item] if isinstance(item, str) else item
    return sum(len(text.encode()) for text in texts) // CHARS_PER_TOKEN + 2


def _extra_fields(request: ServiceRequest[Any, Any]) -> ExtraFields:
    given = [(name, json.encode(v)) for name, v in request.fields_except(*OWN_FIELDS).items()]
    if sum(len(name) + len(value) for name, value in given) > MAX_EXTRA_BYTES:
        message = f"The fields beside the inputs may hold {MAX_EXTRA_BYTES:,} bytes."
        raise RequestError(Cause.INVALID, message)
    return tuple(sorted(field for field in given if field[1] != b"null"))
