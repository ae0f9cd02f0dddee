"""`/embed`, `/embed_all`, `/embed_sparse` and `/similarity`."""

from fastapi import Response
from msgspec import Struct

from headway.api import encoders
from headway.api.choosing import offered
from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.inputs import Inputs, items_of
from headway.api.tei.wire import PromptOptions
from headway.errors import Cause, RequestError
from headway.tasks.encode.outputs import checked_dimensions, matrix, vectors


class InputsRequest(PromptOptions):
    inputs: Inputs


class EmbedRequest(InputsRequest):
    normalize: bool | None = True
    dimensions: int | None = None


class Sentences(Struct):
    source_sentence: str
    sentences: list[str]


class SimilarityRequest(Struct):
    inputs: Sentences
    parameters: PromptOptions | None = None
    model: str | None = None


@offered("embed")
async def embed(exchange: HttpContext) -> Response:
    """A list of vectors, even for one input."""
    body = await exchange.read(EmbedRequest)
    reading, normalize = body.reading(body.prompt_name), body.normalize is not False
    found = await encoders.embed(exchange, body, items_of(body.inputs), reading, normalize)
    return json_response(await json_array(found.rows))


@offered("embed")
async def embed_all(exchange: HttpContext) -> Response:
    """The state of every token, with no pooling."""
    body = await exchange.read(InputsRequest)
    model = exchange.model(body.model, "embed")
    if model.text.tokenizer is None:
        raise RequestError(Cause.WRONG_MODEL, f"The model {model.name} gives no token states.")
    reading = body.reading(body.prompt_name, per_token=True)
    outcome = await encoders.run(exchange, model, items_of(body.inputs), reading)
    states = map(matrix, outcome.outputs, outcome.lengths)
    return json_response(await json_array(states))


@offered("sparse")
async def embed_sparse(exchange: HttpContext) -> Response:
    """The weights that a SPLADE model gives to the terms of its vocabulary."""
    body = await exchange.read(InputsRequest)
    model = exchange.model(body.model, "sparse")
    reading = body.reading(body.prompt_name)
    outcome = await encoders.run(exchange, model, items_of(body.inputs), reading)
    return json_response(await json_array(map(_terms, outcome.outputs)))


@offered("embed")
async def similarity(exchange: HttpContext) -> Response:
    """The cosine of each sentence with the source."""
    body = await exchange.read(SimilarityRequest)
    model = exchange.model(body.model, "embed")
    if not body.inputs.sentences:
        raise RequestError(Cause.EMPTY, "`inputs.sentences` cannot be empty.")
    options = body.parameters or PromptOptions()
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    outcome = await encoders.run(exchange, model, texts, options.reading(options.prompt_name))
    rows = vectors(outcome.outputs, checked_dimensions(model, None), normalize=True)
    return json_response((rows[1:] * rows[0]).sum(axis=1))


def _terms(output: bytes) -> list[dict[str, object]]:
    indices, values = matrix(output, 2) if output else ((), ())
    return [{"index": int(i), "value": value} for i, value in zip(indices, values, strict=True)]
