"""Puts past calls, their results and system messages in the shape that a template expects."""

import hashlib
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from headway.tasks.generate.formats import CallSyntax, ToolCallFormat
from headway.tasks.generate.tools import Message


class Exchange(NamedTuple):
    """A message, and the results that follow it if it has calls."""

    message: Message
    results: list[Message]


def with_calls_as(
    call_format: ToolCallFormat, messages: list[Message], *, nests_results: bool
) -> list[Message]:
    match call_format.syntax:
        case CallSyntax.LIST | CallSyntax.NAMED:
            return [each for exchange in _exchanges(messages) for each in _mistral(exchange)]
        case CallSyntax.HARMONY:
            return [each for exchange in _exchanges(messages) for each in _harmony(exchange)]
        case CallSyntax.GEMMA:
            return _gemma(_exchanges(messages), nests_results)
    return messages


def with_system_in_user(messages: list[Message]) -> list[Message]:
    """For a template that has no system role. Its roles must still alternate."""
    merged: list[Message] = []
    held: list[str] = []
    for message in messages:
        if message["role"] == "system":
            held.append(message["content"])
        elif held and message["role"] == "user":
            merged.append(message | {"content": "\n\n".join([*held, message["content"]])})
            held = []
        else:
            merged += [{"role": "user", "content": "\n\n".join(held)}] if held else []
            merged.append(message)
            held = []
    return merged + ([{"role": "user", "content": "\n\n".join(held)}] if held else [])


def with_one_system(messages: list[Message]) -> list[Message]:
    """For a template that reads only a first system message, and skips the others."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *others]


def with_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m.get("content", "")}]} for m in messages]


def _exchanges(messages: list[Message]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1].message:
            exchanges[-1].results.append(message)
        else:
            exchanges.append(Exchange(message, []))
    return exchanges


def _pairs(exchange: Exchange) -> list[tuple[Message | None, Message | None]]:
    """Each call with its named result, matched by id or else in order. Either may be missing."""
    calls = exchange.message.get("tool_calls", [])
    unanswered = {call["id"]: at for at, call in reversed([*enumerate(calls)]) if call["id"]}
    matched, others = dict[int, Message](), []
    for result in exchange.results:
        if (at := unanswered.pop(result.get("tool_call_id"), None)) is None:
            others.append(result)
        else:
            matched[at] = result
    rest = iter(others)
    results = [matched.get(at) or next(rest, None) for at in range(len(calls))]
    return [
        (call, result and {"name": call["function"]["name"] if call else "unknown"} | result)
        for call, result in zip_longest(calls, [*results, *rest])
    ]


def _mistral(exchange: Exchange) -> Iterator[Message]:
    """Its ids have nine letters or digits. Equal ids map alike, which keeps the prefix cache."""

    def short(given: object) -> str:
        if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if "tool_calls" not in (message := exchange.message):
        is_result = message["role"] == "tool"
        yield message | ({"tool_call_id": short(message.get("tool_call_id"))} if is_result else {})
        return
    pairs = _pairs(exchange)
    ids = [short((call and call["id"]) or at) for at, (call, _) in enumerate(pairs)]
    named = list(zip(pairs, ids, strict=True))
    yield message | {"tool_calls": [call | {"id": id_} for (call, _), id_ in named if call]}
    yield from (result | {"tool_call_id": id_} for (_, result), id_ in named if result)


def _harmony(exchange: Exchange) -> Iterator[Message]:
    """It reads one call in a message, and takes a result to be the last call's."""
    if "tool_calls" not in exchange.message:
        yield exchange.message
        return
    thinking = _before_calls(exchange.message)
    for call, result in _pairs(exchange):
        if call:
            yield {"role": "assistant", "tool_calls": [call]} | (
                {"thinking": thinking} if thinking else {}
            )
        yield from [result] if result else []
        thinking = ""


def _gemma(exchanges: list[Exchange], nests_results: bool) -> list[Message]:
    """The model's turn goes on after the results, which newer templates take in its message."""
    messages: list[Message] = []
    for exchange in exchanges:
        message = exchange.message
        results = [result for _, result in _pairs(exchange) if result]
        if results and nests_results and exchange is exchanges[-1]:
            # Content would be written after the results, and would end the turn.
            message = message | {"content": "", "reasoning_content": _before_calls(message)}
        if results and nests_results:
            nested = [{"name": each["name"], "response": each["content"]} for each in results]
            message, results = message | {"tool_responses": nested}, []
        messages += [message, *results]
    return messages


def _before_calls(message: Message) -> str:
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
