"""`/v1/embeddings`."""

from base64 import b64encode
from typing import Literal

from fastapi import Response
from msgspec import Struct

from headway.api import encoders
from headway.api.choosing import offered
from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.inputs import Inputs, items_of
from headway.protocol.inputs import Floats
from headway.tasks.encode.inputs import EncodeOptions


class EmbeddingRequest(Struct):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    service_tier: str | None = None
    user: str | None = None
    truncate: bool | None = None  # as on TEI's routes


@offered("embed")
async def create_embeddings(exchange: HttpContext) -> Response:
    """Embeds texts. One that is longer than the model reads is cut at the end."""
    body = await exchange.read(EmbeddingRequest)
    found = await encoders.embed(
        exchange, body, items_of(body.input), EncodeOptions(body.truncate), None, body.service_tier
    )
    as_base64 = body.encoding_format == "base64"
    data = await json_array(
        {"object": "embedding", "index": index, "embedding": _base64(row) if as_base64 else row}
        for index, row in enumerate(found.rows)
    )
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    return json_response({"object": "list", "data": data, "model": found.model, "usage": usage})


def _base64(vector: Floats) -> str:
    return b64encode(vector.astype("<f4", copy=False).tobytes()).decode()
