"""The formats in which families of models write their reasoning and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


class CallSyntax(Enum):
    """What stands between a call's opening and closing markers."""

    OBJECT = auto()  # {"name": "f", "arguments": {"a": "b"}}
    LIST = auto()  # a JSON list of such objects
    NAMED = auto()  # f[ARGS]{"a": "b"}
    XML = auto()  # <function=f><parameter=a>b</parameter></function>
    GEMMA = auto()  # call:f{a:<|"|>b<|"|>}
    HARMONY = auto()  # a message of its own, addressed to functions.f
    DECLARED = auto()  # whatever the checkpoint's response template says


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    syntax: CallSyntax
    opening: str  # if empty, a call is a bare object at the start of the answer
    closing: str = ""
    signature: str = ""  # a pattern that follows the opening wherever a template writes a call
    inner: tuple[str, ...] = ()  # other markers in a call
    stops: tuple[str, ...] = ()  # tokens after which the model expects the results
    arguments_key: str = "arguments"
    quote: str = '"'
    parallel: bool = True  # whether its templates take a turn with several calls
    response_template: dict[str, Any] | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.quote, *self.inner


START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, CALL = "<|message|>", "<|end|>", "<|call|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL)
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

QWEN = ToolCallFormat("Qwen's", CallSyntax.OBJECT, "<tool_call>", "</tool_call>", r"""\{\s*["']""")
QWEN_XML = ToolCallFormat("Qwen's XML", CallSyntax.XML, QWEN.opening, QWEN.closing, FUNCTION)
LLAMA = ToolCallFormat("Llama's", CallSyntax.OBJECT, "", arguments_key="parameters", parallel=False)
MISTRAL_LIST = ToolCallFormat("Mistral's", CallSyntax.LIST, "[TOOL_CALLS]", signature=r"\[\s*\{")
MISTRAL = ToolCallFormat(
    "Mistral's", CallSyntax.NAMED, "[TOOL_CALLS]", signature=r"\w+\[", inner=(ARGS, CALL_ID)
)
GEMMA = ToolCallFormat(
    "Gemma's",
    CallSyntax.GEMMA,
    "<|tool_call>",
    "<tool_call|>",
    "call:",
    stops=("<|tool_response>",),
    quote='<|"|>',
)
FUNCTION_GEMMA = ToolCallFormat(
    "FunctionGemma's",
    CallSyntax.GEMMA,
    "<start_function_call>",
    "<end_function_call>",
    "call:",
    stops=("<start_function_response>",),
    quote="<escape>",
)
HARMONY = ToolCallFormat(
    "gpt-oss's",
    CallSyntax.HARMONY,
    CHANNEL,
    signature="commentary",
    stops=(CALL, "<|return|>"),
    parallel=False,
)


def format_in(text: str) -> ToolCallFormat | None:
    """The format of the calls that a rendered prompt contains or describes."""
    for each in (QWEN_XML, QWEN, MISTRAL_LIST, MISTRAL, GEMMA, FUNCTION_GEMMA, HARMONY):
        if re.search(rf"{re.escape(each.opening)}\s*{each.signature}", text):
            return each
    return None


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str


THINK_TAGS = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    THINK_TAGS,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
)


class Thinking(Enum):
    """Whether an answer begins with reasoning."""

    NO = auto()
    MAYBE = auto()
    ALREADY = auto()  # the prompt has opened it
    IN_CHANNELS = auto()  # the answer is a series of harmony messages


@dataclass(frozen=True)
class OutputFormat:
    """How to read the answer to one prompt."""

    thinking: Thinking = Thinking.NO
    reasoning: ReasoningFormat = THINK_TAGS
    control: Mapping[int, str] = field(default_factory=dict)  # tokens that the parser must see
    stop_ids: frozenset[int] = frozenset()  # besides the checkpoint's own
    foreign: frozenset[int] = frozenset()  # tokens that mark a call in an unknown format
