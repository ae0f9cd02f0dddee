"""`/rerank` and `/predict`."""

from typing import Annotated, Literal

from fastapi import Response
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from headway.api import cohere, encoders
from headway.api.choosing import offered
from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.tei.wire import Options, is_given
from headway.errors import Cause, RequestError
from headway.tasks.encode.inputs import Item
from headway.tasks.encode.outputs import best_first, logits, probabilities


class RerankRequest(Options):
    query: str
    texts: list[str]
    raw_scores: bool | None = False
    return_text: bool | None = False


class RerankShape(Struct):
    texts: Raw = Raw()
    documents: Raw = Raw()


class PipelineParameters(Struct):
    """What huggingface_hub's `InferenceClient` sends."""

    top_k: Annotated[int, Meta(ge=1)] | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(Options):
    inputs: str | list[str | list[str]]
    raw_scores: bool | None = False
    parameters: PipelineParameters | UnsetType | None = UNSET


async def rerank(exchange: HttpContext) -> Response:
    """Scores `texts` against a query, best first. With `documents`, it answers as Cohere does."""
    shape = await exchange.read(RerankShape)
    if is_given(shape.documents) and not is_given(shape.texts):
        exchange.errors = cohere.cohere_error
        return await cohere.rerank(exchange)
    return await _rerank_texts(exchange)


@offered("rerank")
async def _rerank_texts(exchange: HttpContext) -> Response:
    body = await exchange.read(RerankRequest)
    found = await encoders.rerank(exchange, body, body.texts, body.reading())
    ranks = await json_array(
        {
            "index": at,
            **({"text": body.texts[at]} if body.return_text else {}),
            "score": found.scores[at],
        }
        for at in found.order
    )
    return json_response(ranks)


@offered("classify", "rerank")
async def predict(exchange: HttpContext) -> Response:
    """Labels, best first. `["a", "b"]` is one pair; a batch is `[["a"], ["b"]]`."""
    body = await exchange.read(PredictRequest)
    model = exchange.model(body.model, "classify", "rerank")
    items, is_batch = _sequences(body.inputs)
    outcome = await encoders.run(exchange, model, items, body.reading())
    asked = body.parameters or PipelineParameters()
    scores = raw = logits(outcome.outputs)
    if not body.raw_scores and asked.function_to_apply != "none":
        function = asked.function_to_apply
        exclusive = function == "softmax" if function else model.spec.exclusive_labels
        scores = probabilities(raw, exclusive=exclusive)
    predictions = (
        [
            {"score": row[at], "label": model.spec.labels[at]}
            for at in best_first(raw_row)[: asked.top_k]
        ]
        for row, raw_row in zip(scores, raw, strict=True)
    )
    # A client that sends `parameters` follows Hugging Face's task schema, which always nests.
    if is_batch or body.parameters:
        return json_response(await json_array(predictions))
    return json_response(next(predictions))


def _sequences(inputs: str | list[str | list[str]]) -> tuple[list[Item], bool]:
    """The items, and whether they came as a batch."""
    if isinstance(inputs, str):
        return [inputs], False
    if inputs and all(isinstance(part, str) for part in inputs):
        return [_sequence(inputs)], False
    return [_sequence(part) for part in inputs], True


def _sequence(given: object) -> Item:
    match given:
        case [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    message = 'inputs must be a string, a pair ["a", "b"], or a batch [["a"], ["b", "c"]].'
    raise RequestError(Cause.INVALID, message, param="inputs")
