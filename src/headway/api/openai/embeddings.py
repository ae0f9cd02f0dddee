"""`/v1/embeddings`."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from headway.api.body import Inputs, items_of
from headway.api.call import ApiCall
from headway.api.encoders import run_encoder
from headway.api.serialize import NUMBER_BYTES
from headway.protocol.inputs import Floats
from headway.service.executor import INLINE_BYTES
from headway.tasks.encode.inputs import EncodeOptions
from headway.tasks.encode.requests import Embed


class EmbeddingRequest(Struct):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    service_tier: str | None = None
    user: str | None = None
    truncate: bool | None = None  # as on TEI's endpoints


async def create_embeddings(call: ApiCall) -> bytes:
    """Embeds texts. A text that is too long for the model is truncated."""
    body = await call.parse(EmbeddingRequest)
    items, options = items_of(body.input), EncodeOptions(body.truncate)
    request = Embed(items, options, body.dimensions, model=body.model)
    vectors, (tokens, _) = await run_encoder(call, request)
    as_base64 = body.encoding_format == "base64"
    data: Iterable[object] = (
        {"object": "embedding", "index": index, "embedding": _base64(row) if as_base64 else row}
        for index, row in enumerate(vectors)
    )
    model, usage = call.context.record.model, {"prompt_tokens": tokens, "total_tokens": tokens}
    size = vectors.nbytes if as_base64 else NUMBER_BYTES * vectors.size
    data = data if size > INLINE_BYTES else list(data)  # a list is quicker to write
    return await call.write({"object": "list", "data": data, "model": model, "usage": usage}, size)


def _base64(vector: Floats) -> str:
    return b64encode(vector.astype("<f4", copy=False).tobytes()).decode()
