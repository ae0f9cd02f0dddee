"""`/tokenize` and `/decode`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from tokenizers import Encoding

from headway.api.body import items_of
from headway.api.call import ApiCall
from headway.api.serialize import dumps, json_array
from headway.tasks.encode.local_requests import Detokenize, Tokenize


class TokenizeRequest(Struct):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None
    model: str | None = None


class DecodeRequest(Struct):
    ids: list[int | list[int]]
    skip_special_tokens: bool = True
    model: str | None = None


async def tokenize(call: ApiCall) -> bytes:
    """Every token of each input, with its offsets in UTF-8 bytes. Nothing is truncated."""
    body = call.body.parse(TokenizeRequest)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    request = Tokenize(texts, body.prompt_name, body.add_special_tokens, model=body.model)
    return dumps([await json_array(_tokens(*encoded)) for encoded in await call.run(request)])


async def decode(call: ApiCall) -> bytes:
    """A list of texts, even for one list of ids."""
    body = call.body.parse(DecodeRequest)
    lists = [ids for ids in items_of(body.ids) if isinstance(ids, list)]
    request = Detokenize(lists, special_tokens=not body.skip_special_tokens, model=body.model)
    return dumps(await call.run(request))


def _tokens(text: str, encoding: Encoding) -> Iterator[dict[str, object]]:
    in_bytes: Sequence[int] = range(len(text) + 1)
    if not text.isascii():
        in_bytes = [0, *accumulate(len(character.encode()) for character in text)]
    places = zip(encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True)
    for name, (number, special, (start, stop)) in zip(encoding.tokens, places, strict=True):
        yield {
            "id": number,
            "text": name if special else text[start:stop],
            "special": bool(special),
            "start": None if special else in_bytes[start],
            "stop": None if special else in_bytes[stop],
        }
