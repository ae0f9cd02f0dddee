"""Cohere's and Jina's reranking. One response has the fields that the clients of both read."""

import time
from typing import Annotated, Any

import msgspec
import orjson
from msgspec import Meta, Struct

from headway.api.call import ApiCall
from headway.api.encoders import run_encoder
from headway.api.endpoint import Endpoint
from headway.api.openai.errors import KINDS
from headway.errors import Cause, RequestError, quoted
from headway.tasks.encode.inputs import EncodeOptions
from headway.tasks.encode.outputs import best_first
from headway.tasks.encode.requests import Rerank, check_count

Count = Annotated[int, Meta(ge=1)]
Document = str | dict[str, Any]


class DocumentsRequest(Struct):
    query: str
    documents: list[Document]
    model: str | None = None
    top_n: Count | None = None
    return_documents: bool | None = False
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None
    max_tokens_per_doc: Count | None = None
    raw_scores: bool | None = False  # Infinity's
    truncate: bool | None = None  # as on TEI's endpoints


def cohere_error(error: RequestError) -> tuple[int, dict[str, object]]:
    return KINDS[error.cause][0], {"message": error.message, "detail": error.message}


async def rerank(call: ApiCall) -> bytes:
    """Scores documents against a query, best first."""
    body = await call.parse(DocumentsRequest)
    if not body.query:
        raise RequestError(Cause.EMPTY, "The query is empty.")
    check_count(call.context, len(body.documents))
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = await call.read(lambda: [_text_of(document, fields) for document in body.documents])
    options = EncodeOptions(body.truncate, second_text_tokens=body.max_tokens_per_doc)
    request = Rerank(body.query, texts, options, bool(body.raw_scores), model=body.model)
    found, record = await run_encoder(call, request), call.context.record

    def result(index: int) -> dict[str, object]:
        document = body.documents[index]
        whole = {"text": texts[index]} | (document if isinstance(document, dict) else {})
        returned = {"document": _verbatim(whole)} if body.return_documents else {}
        return {"index": index, "relevance_score": found.scores[index], **returned}

    version = "2" if record.route.startswith("/v2") else "1"
    tokens = found.usage.tokens
    response = {
        "id": record.id,
        "object": "rerank",
        "created": int(time.time()),
        "model": record.model,
        "results": map(result, best_first(found.ranking_key)[: body.top_n]),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"api_version": {"version": version}, "tokens": {"input_tokens": tokens}},
    }
    return await call.write(response, call.body.size)


def _verbatim(document: object) -> orjson.Fragment:
    """Serialized by msgspec, which parsed it, since orjson refuses integers past 64 bits."""
    return orjson.Fragment(msgspec.json.encode(document))


def _text_of(document: Document, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            raise RequestError(Cause.INVALID, f"A document has no text in {quoted(name)}.")
    return "\n".join(document[name] for name in fields)


ENDPOINTS = [
    Endpoint("POST", path, rerank, cohere_error, DocumentsRequest)
    for path in ("/v1/rerank", "/v2/rerank")
]
