"""The JSON that goes to an upstream and comes back."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from headway.backends.upstream.errors import malformed

T = TypeVar("T")
TokenCount = Annotated[int, Meta(ge=0, le=2**31)]


class PromptDetails(Struct):
    cached_tokens: TokenCount | None = None


class UpstreamUsage(Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None
    prompt_tokens_details: PromptDetails | None = None


def encode_request(passed_on: Mapping[str, object], own: Mapping[str, object]) -> bytes:
    """Drops a client's `Model` too: servers in Go ignore case, so it would override `model`."""
    kept = {name: value for name, value in passed_on.items() if name.casefold() not in own}
    return msgspec.json.encode({**kept, **own})


def decode_response(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise malformed(str(error)[:200]) from None
    except (ValueError, RecursionError):
        raise malformed("it is not JSON") from None
