"""Reranking as Cohere and Jina offer it. One answer has the fields that clients of either read."""

import time
from typing import Annotated, Any

import msgspec
import orjson
from fastapi import Response
from msgspec import Meta, Struct

from headway.api import encoders
from headway.api.choosing import offered
from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.openai.errors import KINDS
from headway.api.routes import Route
from headway.errors import Cause, RequestError, quoted
from headway.tasks.encode.inputs import EncodeOptions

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
    truncate: bool | None = None  # as on TEI's routes


def cohere_error(error: RequestError) -> tuple[int, dict[str, object]]:
    return KINDS[error.cause][0], {"message": error.message, "detail": error.message}


@offered("rerank")
async def rerank(exchange: HttpContext) -> Response:
    """Scores documents against a query, best first."""
    body = await exchange.read(DocumentsRequest)
    if not body.query:
        raise RequestError(Cause.EMPTY, "The query is empty.")
    exchange.gateway.check_count(len(body.documents))
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_text_of(document, fields) for document in body.documents]
    reading = EncodeOptions(body.truncate, second_text_tokens=body.max_tokens_per_doc)
    found = await encoders.rerank(exchange, body, texts, reading)

    def result(index: int) -> dict[str, object]:
        document = body.documents[index]
        whole = {"text": texts[index]} | (document if isinstance(document, dict) else {})
        returned = {"document": _verbatim(whole)} if body.return_documents else {}
        return {"index": index, "relevance_score": found.scores[index], **returned}

    version = "2" if exchange.request.scope["path"].startswith("/v2") else "1"
    return json_response(
        {
            "id": exchange.headers["x-request-id"],
            "object": "rerank",
            "created": int(time.time()),
            "model": found.model,
            "results": await json_array(map(result, found.order[: body.top_n])),
            "usage": {"prompt_tokens": found.tokens, "total_tokens": found.tokens},
            "meta": {
                "api_version": {"version": version},
                "tokens": {"input_tokens": found.tokens},
            },
        }
    )


def _verbatim(document: object) -> orjson.Fragment:
    """Written by the library that read it, since orjson refuses integers past 64 bits."""
    return orjson.Fragment(msgspec.json.encode(document))


def _text_of(document: Document, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            raise RequestError(Cause.INVALID, f"A document has no text in {quoted(name)}.")
    return "\n".join(document[name] for name in fields)


ROUTES = [
    Route("POST", path, rerank, cohere_error, DocumentsRequest)
    for path in ("/v1/rerank", "/v2/rerank")
]
