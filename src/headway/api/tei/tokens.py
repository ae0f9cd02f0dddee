"""`/tokenize` and `/decode`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from fastapi import Response
from msgspec import Struct
from tokenizers import Encoding

from headway.api.encoding import json_array, json_response
from headway.api.exchange import HttpContext
from headway.api.inputs import items_of
from headway.errors import Cause, RequestError
from headway.service.models import Model
from headway.tasks.encode.inputs import Item
from headway.tasks.encode.tokenizer import MAX_CHARS_READ, ModelTokenizer


class TokenizeRequest(Struct):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None
    model: str | None = None


class DecodeRequest(Struct):
    ids: list[int | list[int]]
    skip_special_tokens: bool = True
    model: str | None = None


async def tokenize(exchange: HttpContext) -> Response:
    """Every token of each input, with its place in UTF-8 bytes. Nothing is truncated."""

    def split(texts: Sequence[str]) -> list[tuple[str, Encoding]]:
        return [(t, tokenizer.split(t, special_tokens=body.add_special_tokens)) for t in texts]

    body = await exchange.read(TokenizeRequest)
    model = exchange.model(body.model)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    tokenizer, prompt = _tokenizer_for(exchange, model, texts), model.text.prompt(body.prompt_name)
    encodings = await exchange.gateway.in_turns(
        exchange.caller.tenant, split, [prompt + text for text in texts]
    )
    return json_response([await json_array(_tokens(*encoded)) for encoded in encodings])


async def decode(exchange: HttpContext) -> Response:
    """A list of texts, even for one list of ids."""

    def join(lists: Sequence[list[int]]) -> list[str]:
        return [tokenizer.join(ids, special_tokens=not body.skip_special_tokens) for ids in lists]

    body = await exchange.read(DecodeRequest)
    lists = [ids for ids in items_of(body.ids) if isinstance(ids, list)]
    tokenizer = _tokenizer_for(exchange, exchange.model(body.model), lists)
    return json_response(await exchange.gateway.in_turns(exchange.caller.tenant, join, lists))


def _tokenizer_for(exchange: HttpContext, model: Model, items: Sequence[Item]) -> ModelTokenizer:
    exchange.gateway.check(items)
    if sum(map(len, items)) > MAX_CHARS_READ:
        message = f"One request may hold {MAX_CHARS_READ:,} characters or ids."
        raise RequestError(Cause.INVALID, message)
    if model.text.tokenizer is None:
        raise RequestError(Cause.WRONG_MODEL, f"The model {model.name} has no tokenizer.")
    return model.text.tokenizer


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
