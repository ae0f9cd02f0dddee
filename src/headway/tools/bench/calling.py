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
from headway.tools.bench.prompts import Prompts
from headway.tools.outcomes import OK, REFUSED, TIMED_OUT, Outcome
from headway.tools.traces.requests import Request

PATHS = {"generate": "/chat/completions", "embed": "/embeddings", "speak": "/audio/speech"}
PROBE_TOKENS = (8, 40)
EMPTY = "with no output"
CUT_SHORT, UNREACHABLE, UNREADABLE = "cut short", "connection failed", "unreadable answer"


def now_ms() -> float:
    return 1000 * time.perf_counter()


def base_url(url: str) -> str:
    """With `/v1`, unless it has a path of its own."""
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


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Reply(Struct):
    """Or a chunk of one."""

    data: list[msgspec.Raw] | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Reply).decode


@dataclass(frozen=True)
class Endpoint:
    session: aiohttp.ClientSession
    url: str
    model: str
    task: str
    voice: str = "alloy"
    prompts: Prompts = field(default_factory=Prompts)
    forces_length: bool = True  # with `ignore_eos`, which not every server takes

    def body(self, request: Request) -> bytes:
        texts = self.prompts.texts(request)
        asked: dict[str, object] = {"input": texts, "encoding_format": "base64"}
        if self.task == "speak":
            asked = {"input": f"{texts[0]}.", "voice": self.voice, "response_format": "pcm"}
        elif self.task == "generate":
            asked = {"messages": [{"role": "user", "content": texts[0]}], "stream": True}
            asked |= {"max_tokens": request.output, "stream_options": {"include_usage": True}}
            asked |= {"ignore_eos": True} if self.forces_length else {}
        return orjson.dumps({"model": self.model} | asked)

    async def call(
        self, request: Request, body: bytes, headers: Mapping[str, str], due_ms: float
    ) -> tuple[Outcome, str]:
        """Also gives what the server said, if it refused."""
        outcome, said = Outcome(request, tokens=request.tokens), ""
        url = self.url + PATHS[self.task]
        try:
            async with self.session.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status == 200:
                    await self._read(reply, outcome, due_ms)
                else:
                    outcome.status = REFUSED if reply.status == 429 else f"HTTP {reply.status}"
                    said = (await reply.content.read(300)).decode(errors="replace")
        except TimeoutError:
            outcome.status = TIMED_OUT
        except aiohttp.ClientPayloadError:
            outcome.status = CUT_SHORT
        except aiohttp.ClientError as error:
            outcome.status, said = UNREACHABLE, str(error)
        except (ValueError, RecursionError, aiohttp.http.HttpProcessingError):
            outcome.status = UNREADABLE
        outcome.total_ms = now_ms() - due_ms
        outcome.first_ms = min(outcome.first_ms, outcome.total_ms)
        return outcome, said

    async def _read(self, reply: aiohttp.ClientResponse, outcome: Outcome, due_ms: float) -> None:
        if self.task == "generate":
            await _read_chat_stream(reply, outcome, due_ms)
        elif self.task == "embed":
            answer = _decode(await reply.read())
            _note_usage(outcome, answer.usage)
            outcome.status = (
                OK if len(answer.data or ()) == len(outcome.request.lengths) else UNREADABLE
            )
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
    _note_usage(outcome, usage)
    if outcome.status == OK and not outcome.output:
        outcome.status = EMPTY


def _note_usage(outcome: Outcome, usage: _Usage | None) -> None:
    if usage:
        outcome.tokens = usage.prompt_tokens or outcome.tokens
        outcome.output = usage.completion_tokens or outcome.output
        outcome.cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


async def discover(endpoint: Endpoint, task: str | None, headers: Mapping[str, str]) -> Endpoint:
    """Finds what a model does, what it takes, and how it counts tokens. That warms it up, too."""

    async def probe(trial: Endpoint, tokens: int) -> tuple[Outcome, str]:
        request = Request(0, (tokens,), output=2)
        return await trial.call(request, trial.body(request), headers, now_ms())

    problems: dict[str, str] = {}
    for name, forces in (("generate", True), ("generate", False), ("embed", True), ("speak", True)):
        if task not in (None, name):
            continue
        trial = replace(endpoint, task=name, forces_length=forces)
        short, said = await probe(trial, PROBE_TOKENS[0])
        if short.status == OK:
            long, _ = await probe(trial, PROBE_TOKENS[1])
            slope = (long.tokens - short.tokens) / (PROBE_TOKENS[1] - PROBE_TOKENS[0])
            is_counted = long.status == OK and 0.5 <= slope <= 3  # some report characters
            counted = Prompts(short.tokens - slope * PROBE_TOKENS[0], slope)
            return replace(trial, prompts=counted) if is_counted else trial
        said = "".join(c if c.isprintable() else " " for c in said)
        problems.setdefault(f"{short.status} {said}".strip(), PATHS[name])
    tried = "\n".join(f"  {path}: {problem}" for problem, path in problems.items())
    raise SetupError(f"the server does not answer for the model {endpoint.model}:\n{tried}")
