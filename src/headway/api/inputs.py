"""The input format that OpenAI's and TEI's endpoints share: texts, or lists of token ids."""

from collections.abc import Sequence
from typing import cast

from headway.errors import Cause, RequestError

Inputs = str | list[str | int | list[int]]


def items_of(
    given: str | Sequence[str | int | list[int]], param: str = "input"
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
