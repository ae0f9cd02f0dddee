"""A request's JSON body."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, json

from headway.errors import Cause, RequestError

T = TypeVar("T")
StructT = TypeVar("StructT", bound=Struct)
Inputs = str | list[str | int | list[int]]  # texts, or lists of token ids

_split = json.Decoder(dict[str, Raw]).decode


class Body:
    """A JSON object. Each field is decoded at most once, and only if something reads it."""

    def __init__(self, data: bytes) -> None:
        self.size, self.fields = len(data), _decode(_split, data)
        self._values: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        return name in self.fields and bytes(memoryview(self.fields[name])[:4]) != b"null"

    def get(self, name: str) -> Any:
        if name in self.fields and name not in self._values:
            self._values[name] = _decode(json.decode, self.fields[name], name)
        return self._values.get(name)

    def parse(self, shape: type[StructT]) -> StructT:
        given = {name: self.get(name) for name in shape.__struct_fields__ if name in self.fields}
        try:
            return msgspec.convert(given, shape, str_keys=True)
        except msgspec.ValidationError as error:
            field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
            raise _invalid(error, field[1] if field else None) from None


def items_of(
    given: Inputs | list[int | list[int]], param: str = "input"
) -> Sequence[str | list[int]]:
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds == {int}:
        return [cast(list[int], given)]
    if int in kinds:
        message = "A list of inputs must hold only strings and lists of ids, or only ids."
        raise RequestError(Cause.INVALID, message, param=param)
    return cast(list[str | list[int]], given)


def _decode(decode: Callable[[Any], T], data: bytes | Raw, field: str | None = None) -> T:
    try:
        return decode(data)
    except msgspec.ValidationError as error:
        raise _invalid(error, field) from None
    except msgspec.DecodeError as error:
        problem, end = str(error).removeprefix("JSON is malformed: "), memoryview(data)[-16:]
        # The parser reports a lone surrogate as a bad escape, or near the end as truncation.
        if "hex escape" in problem or re.search(rb"\\u[dD][89abAB]..[^\\]", end):
            problem = "it holds a lone surrogate"
    except UnicodeDecodeError:
        problem = "it is not UTF-8, or holds a lone surrogate"
    except RecursionError:
        problem = "it is nested too deeply"
    raise RequestError(Cause.MALFORMED, f"The body is not valid JSON: {problem}.")


def _invalid(error: Exception, field: str | None) -> RequestError:
    message = f"The request is not valid: {str(error)[:300]}."
    return RequestError(Cause.INVALID, message, param=field)
