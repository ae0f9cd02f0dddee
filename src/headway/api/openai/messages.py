"""The parts of a chat request, and what a template is given for each."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json, to_builtins

from headway.errors import Cause, RequestError, quoted


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: None = None  # the older form is refused, and not dropped

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether a key is there, so one with no value is left out."""
        if self.content is None and self.role != "assistant":
            raise RequestError(
                Cause.INVALID, f"A {self.role} message has no content.", param="messages"
            )
        content = self.content or self.refusal or ""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [_call(call) for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(map(_text, content)),
        } | {key: value for key, value in optional.items() if value}


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}(?![\s\S])")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        described: dict[str, Any] = to_builtins(self)
        return described


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None or self.json_schema.schema is None:
            message = "response_format.json_schema.schema is missing."
            raise RequestError(Cause.INVALID, message, param="response_format")
        return self.json_schema.schema


def _text(part: ContentPart) -> str:
    if part.type not in ("text", "refusal"):
        message = f"A content part of type {quoted(part.type)} is not supported; only text is."
        raise RequestError(Cause.UNSUPPORTED, message, param="messages")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise RequestError(Cause.INVALID, f"A content part has no {part.type}.", param="messages")
    return text


def _call(call: ToolCall) -> dict[str, Any]:
    """OpenAI sends arguments as a string, and templates write them from an object."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.decode(arguments or "{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
