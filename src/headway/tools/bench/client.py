"""One request to an OpenAI-compatible server, timed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import orjson
from msgspec import Struct

from headway.errors import SetupError
from headway.sse import read_events
from headway.tools.bench.prompts import PromptGenerator
from headway.tools.outcomes import OK, REFUSED, TIMED_OUT, Outcome
from headway.tools.traces.requests import Request

PATHS = {"generate": "/chat/completions", "embed": "/embeddings", "speak": "/audio/speech"}
PROBES = (("generate", True), ("generate", False), ("embed", True), ("speak", True))
PROBE_TOKENS = (8, 40)
EMPTY = "with no output"
CUT_SHORT, UNREACHABLE, UNREADABLE = "cut short", "connection failed", "unreadable answer"


def now_ms() -> float:
    return 1000 * time.perf_counter()


def base_url(url: str) -> str:
    """Adds `/v1` to a URL that has no path."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query:
        raise SetupError("--url must be like http://127.0.0.1:8000")
    path = parts.path.rstrip("/")
    for route in PATHS.values():
        path = path.removesuffix(route)
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _TokenUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _ChunkChoice(Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _ResponseBody(Struct):
    """A whole response, or one chunk of a stream."""

    data: list[msgspec.Raw] | None = None
    choices: list[_ChunkChoice] | None = None
    usage: _TokenUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_ResponseBody).decode


@dataclass(frozen=True)
class ModelClient:
    session: aiohttp.ClientSession
    url: str
    model: str
    task: str
    voice: str = "alloy"
    prompts: PromptGenerator = field(default_factory=PromptGenerator)
    supports_ignore_eos: bool = True

    def body(self, request: Request) -> bytes:
        texts = self.prompts.texts(request)
        fields: dict[str, object] = {"input": texts, "encoding_format": "base64"}
        if self.task == "speak":
            fields = {"input": f"{texts[0]}.", "voice": self.voice, "response_format": "pcm"}
        elif self.task == "generate":
            fields = {"messages": [{"role": "user", "content": texts[0]}], "stream": True}
            fields |= {"max_tokens": request.output, "stream_options": {"include_usage": True}}
            fields |= {"ignore_eos": True} if self.supports_ignore_eos else {}
        return orjson.dumps({"model": self.model} | fields)

    async def call(
        self, request: Request, body: bytes, headers: Mapping[str, str], due_ms: float
    ) -> tuple[Outcome, str]:
        """Returns the outcome, and the server's error message if there is one."""
        outcome, message = Outcome(request, tokens=request.tokens), ""
        url = self.url + PATHS[self.task]
        try:
            async with self.session.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status == 200:
                    await self._read(reply, outcome, due_ms)
                else:
                    outcome.status = REFUSED if reply.status == 429 else f"HTTP {reply.status}"
                    message = (await reply.content.read(300)).decode(errors="replace")
        except TimeoutError:
            outcome.status = TIMED_OUT
        except aiohttp.ClientPayloadError:
            outcome.status = CUT_SHORT
        except aiohttp.ClientError as error:
            outcome.status, message = UNREACHABLE, str(error)
        except (ValueError, RecursionError, aiohttp.http.HttpProcessingError):
            outcome.status = UNREADABLE
        outcome.total_ms = now_ms() - due_ms
        outcome.first_ms = min(outcome.first_ms, outcome.total_ms)
        return outcome, message

    async def _read(self, reply: aiohttp.ClientResponse, outcome: Outcome, due_ms: float) -> None:
        if self.task == "generate":
            await _read_chat_stream(reply, outcome, due_ms)
        elif self.task == "embed":
            answer = _decode(await reply.read())
            _record_usage(outcome, answer.usage)
            is_complete = len(answer.data or ()) == len(outcome.request.lengths)
            outcome.status = OK if is_complete else UNREADABLE
        else:
            async for _ in reply.content.iter_any():
                outcome.first_ms = min(outcome.first_ms, now_ms() - due_ms)
            outcome.status = OK if outcome.first_ms < inf else UNREADABLE


async def _read_chat_stream(reply: aiohttp.ClientResponse, outcome: Outcome, due_ms: float) -> None:
    """A role alone is not output. Without usage, each chunk counts as a token."""
    outcome.status, usage = CUT_SHORT, None
    async for data in read_events(reply):
        if data == b"[DONE]":
            outcome.status = OK
            continue
        chunk = _decode(data)
        if chunk.error:
            outcome.status = CUT_SHORT
            return
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            if any(value for key, value in (choice.delta or {}).items() if key != "role"):
                outcome.first_ms = min(outcome.first_ms, now_ms() - due_ms)
                outcome.output += 1
            outcome.status = OK if choice.finish_reason else outcome.status
    _record_usage(outcome, usage)
    if outcome.status == OK and not outcome.output:
        outcome.status = EMPTY


def _record_usage(outcome: Outcome, usage: _TokenUsage | None) -> None:
    if usage:
        outcome.tokens = usage.prompt_tokens or outcome.tokens
        outcome.output = usage.completion_tokens or outcome.output
        outcome.cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


async def discover(
    client: ModelClient, task: str | None, headers: Mapping[str, str]
) -> ModelClient:
    """Probes a model's task, `ignore_eos` support and token counts. This also warms it up."""

    async def probe(trial: ModelClient, tokens: int) -> tuple[Outcome, str]:
        request = Request(0, (tokens,), output=2)
        return await trial.call(request, trial.body(request), headers, now_ms())

    problems: dict[str, str] = {}
    for name, ignore_eos in PROBES:
        if task not in (None, name):
            continue
        trial = replace(client, task=name, supports_ignore_eos=ignore_eos)
        short, message = await probe(trial, PROBE_TOKENS[0])
        if short.status == OK:
            long, _ = await probe(trial, PROBE_TOKENS[1])
            slope = (long.tokens - short.tokens) / (PROBE_TOKENS[1] - PROBE_TOKENS[0])
            is_counted = long.status == OK and 0.5 <= slope <= 3  # some report characters
            counted = PromptGenerator(short.tokens - slope * PROBE_TOKENS[0], slope)
            return replace(trial, prompts=counted) if is_counted else trial
        message = "".join(c if c.isprintable() else " " for c in message)
        problems.setdefault(f"{short.status} {message}".strip(), PATHS[name])
    tried = "\n".join(f"  {path}: {problem}" for problem, path in problems.items())
    raise SetupError(f"the server does not answer for the model {client.model}:\n{tried}")
