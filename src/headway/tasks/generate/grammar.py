"""Builds the grammar that constrains an output, in llguidance's Lark syntax."""

import json
from typing import Any

from headway.errors import Cause, RequestError
from headway.tasks.generate.template import END_THINK, THINK, Thinking
from headway.tasks.generate.tools import ToolSet
from headway.tasks.generate.vocabulary import Vocabulary

Schema = dict[str, Any]

MAX_CHARS = 1_000_000
MAX_OPTIONAL = 5000  # properties of one object. The time to compile them grows with their square
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# Given free white space, a small model may write nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def needs_grammar(schema: Schema | None, tools: ToolSet | None) -> bool:
    strict = tools and (tools.required or any(f.get("strict") for f in tools.functions))
    return schema is not None or bool(strict)


def grammar_for(
    vocabulary: Vocabulary, schema: Schema | None, tools: ToolSet | None, thinking: Thinking
) -> str:
    """`schema` applies to an output that calls no tool. The worker compiles the text."""
    rules = _LarkRules(vocabulary)
    thought = f"{rules.text_until(END_THINK)} /\\n{{0,2}}/" if thinking != Thinking.NO else ""
    if thinking == Thinking.MAYBE:
        thought = f"({rules.marker(THINK)} {thought})?"
    param = grammar_param(schema, tools)
    try:
        grammar = rules.source(f"{thought} ({_answer(rules, schema, tools)})")
    except RecursionError:
        raise RequestError(Cause.INVALID, "A schema is nested too deeply.", param=param) from None
    if len(grammar) > MAX_CHARS:
        message = f"Schemas may have {MAX_CHARS:,} characters in all."
        raise RequestError(Cause.INVALID, message, param=param)
    if _most_optional(rules.schemas) > MAX_OPTIONAL:
        raise unusable(f"an object may have {MAX_OPTIONAL:,} optional properties", param)
    return grammar


def grammar_param(schema: Schema | None, tools: ToolSet | None) -> str:
    """The parameter that is blamed for a grammar's errors."""
    return "tools" if tools and (tools.required or schema is None) else "response_format"


def unusable(problem: str, param: str) -> RequestError:
    problem = problem.partition("\n")[0][:300]
    return RequestError(Cause.INVALID, f"A schema cannot be used: {problem}", param=param)


def _most_optional(schemas: list[Schema]) -> int:
    most, nodes = 0, list[Any](schemas)
    while nodes:
        if isinstance(node := nodes.pop(), dict):
            names, required = node.get("properties"), node.get("required")
            if isinstance(names, dict):
                most = max(most, len(names) - (len(required) if isinstance(required, list) else 0))
            nodes += node.values()
        elif isinstance(node, list):
            nodes += node
    return most


def _answer(rules: "_LarkRules", schema: Schema | None, tools: ToolSet | None) -> str:
    if tools is None:
        return rules.json(schema or {})
    opening, closing = tools.format.opening, tools.format.closing
    call = rules.add(" | ".join(_call(rules, each, tools) for each in tools.functions))
    if not opening:
        calls, free = call, f"{call} | /\\s*[^{{\\s](.|\\n)*/"
    else:
        rest = rules.add(f'"\\n" {call} "\\n" {rules.marker(closing)}')
        one = f"{rules.marker(opening)} {rest}"
        calls = f'{one} ("\\n" {one})*' if tools.parallel else one
        free = f"({rules.text_until(opening)} {rest})* TEXT"
    if tools.required:
        return calls
    return free if schema is None else f"{calls} | {rules.json(schema)}"


def _call(rules: "_LarkRules", function: Schema, tools: ToolSet) -> str:
    head = f'{{"name": {json.dumps(function["name"])}, "{tools.format.arguments_key}": '
    parameters = {"type": "object"} | (function.get("parameters") or NO_PARAMETERS)
    if parameters["type"] != "object":
        raise unusable("a function's parameters must be an object", "tools")
    return f'{json.dumps(head)} {rules.json(parameters)} "}}"'


class _LarkRules:
    """Each method returns an expression, and adds the rules that the expression needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.schemas: list[Schema] = []
        self._lines = ["TEXT: /(.|\\n)*/"]

    def add(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def json(self, schema: Schema) -> str:
        self.schemas.append(schema)
        # A rule of its own keeps each schema the root of its `$ref`s.
        own = schema.get("x-guidance")
        options = {"x-guidance": LAYOUT | (own if isinstance(own, dict) else {})}
        return self.add(f"%json {json.dumps(schema | options)}")

    def marker(self, text: str) -> str:
        id_ = self._vocabulary.reserved_id(text)
        return json.dumps(text) if id_ is None else f"<[{id_}]>"

    def text_until(self, marker: str) -> str:
        is_plain_text = self._vocabulary.reserved_id(marker) is None
        return self.add(f"TEXT {self.marker(marker)}", "[lazy]" if is_plain_text else "")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
