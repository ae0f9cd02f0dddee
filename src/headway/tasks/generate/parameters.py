"""The types of a function's parameters, for the formats that do not write arguments as JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}  # as Python has them too
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
}


class ParameterType(NamedTuple):
    types: frozenset[str] = frozenset()
    is_text: bool = True  # any text, or one of `choices`, and null if `types` has it
    choices: tuple[str, ...] | None = None

    @property
    def is_string(self) -> bool:
        return self.types <= {"string"}

    def to_json(self, text: str) -> str:
        """`text` as a value of one of the types, or else as a string."""
        word = text.strip()
        with suppress(ValueError, RecursionError):
            value = json.loads(WORDS.get(word.lower(), word))
            if isinstance(value, float) and value.is_integer() and "number" not in self.types:
                value = int(value)
            kind = TYPES[type(value)]
            if kind == "integer" and kind not in self.types:
                kind = "number"
            if kind != "string" and kind in self.types:
                return json.dumps(value, allow_nan=False)
            if word in ("0", "1") and "boolean" in self.types:
                return json.dumps(bool(value))
        return json.dumps(text, ensure_ascii=False)


def parameter_types(function: Schema) -> dict[str, ParameterType]:
    root = function.get("parameters") or {}
    return {
        name: _type_of(schema, root)
        for node in _alternatives(root, root)
        if isinstance(properties := node.get("properties"), dict)
        for name, schema in properties.items()
    }


def _type_of(schema: object, root: Schema) -> ParameterType:
    types, choices, is_plain, is_free = set[str](), list[str](), True, False
    for node in _alternatives(schema, root):
        keywords = node.keys() - ANNOTATIONS
        if keywords in ({"anyOf"}, {"$ref"}):
            is_plain &= "anyOf" in node or _target(node, root) is not None
            continue
        given = node.get("type")
        own = {each for each in _listed(given, [given]) if isinstance(each, str)}
        values = [node["const"]] if "const" in node else _listed(node.get("enum"), [])
        of_values = {TYPES[type(value)] for value in values}
        types |= (own or of_values) | ({"null"} if node.get("nullable") else set())
        choices += [value for value in values if isinstance(value, str)]
        is_free |= "string" in own and not values
        is_plain &= keywords <= {"type", "enum"} or keywords <= {"type", "const"}
        is_plain &= own == of_values if own and values else bool(own or values)
    # A choice must not be mistaken for a marker or for null.
    is_plain &= not any("<" in each or each.strip().lower() in WORDS for each in choices)
    is_text = is_plain and types - {"null"} == {"string"}
    return ParameterType(frozenset(types), is_text, None if is_free else tuple(choices))


def _alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or combines."""
    nodes, seen = [schema], set[int]()
    while nodes:
        if isinstance(node := nodes.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            nodes.append(_target(node, root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                nodes += _listed(node.get(keyword), [])


def _target(node: Schema, root: Schema) -> object:
    found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(node.get("$ref")))
    return given.get(found[2]) if found and isinstance(given := root.get(found[1]), dict) else None


def _listed(value: object, otherwise: list[Any]) -> list[Any]:
    return value if isinstance(value, list) else otherwise
