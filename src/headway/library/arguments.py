"""Checking what a program passes, since no wire format has done so."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from headway.errors import Cause, RequestError
from headway.tasks.encode.inputs import Item
from headway.tasks.speak.voices import MAX_INPUT_CHARS

T = TypeVar("T")


class Spoken(Struct):
    text: Annotated[str, Meta(max_length=MAX_INPUT_CHARS)]
    format: Literal["wav", "pcm", "mp3", "opus", "aac", "flac"]
    speed: Annotated[float, Meta(ge=0.25, le=4)]


def checked(shape: type[T], **given: object) -> T:
    """By way of JSON, so that what cannot be sent to a server is refused here too."""
    try:
        return msgspec.json.decode(msgspec.json.encode(given, enc_hook=_plain), type=shape)
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error).replace("$.", "")
        raise RequestError(Cause.INVALID, f"An argument is not valid: {problem}.") from None


def count(name: str, given: object) -> int | None:
    if given is None:
        return None
    if not isinstance(given, int | np.integer) or given < 1:
        raise RequestError(Cause.INVALID, f"{name} must be a whole number from 1.")
    return int(given)


def text(name: str, given: object, *, may_be_empty: bool = True) -> str:
    if not isinstance(given, str):
        raise RequestError(Cause.INVALID, f"{name} is of type {type(given).__name__}, not str.")
    if not given and not may_be_empty:
        raise RequestError(Cause.EMPTY, f"{name} is empty.")
    try:
        given.encode()
    except UnicodeEncodeError:
        raise RequestError(Cause.INVALID, f"{name} holds a lone surrogate.") from None
    return str(given)


def texts(given: str | Iterable[object]) -> list[str]:
    return [text(f"Input {index}", each) for index, each in enumerate(_many(given))]


def items(given: str | Iterable[object]) -> list[Item]:
    def item(name: str, each: object) -> Item:
        if isinstance(each, tuple | list) and len(each) == 2:
            return text(name, each[0]), text(name, each[1])
        return text(name, each)

    return [item(f"Input {index}", each) for index, each in enumerate(_many(given))]


def settled(given: object) -> object:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return list(given)
    return given


def _many(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


def _plain(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
