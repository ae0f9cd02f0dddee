"""An embedder that calls an OpenAI-compatible server, with retries."""

import asyncio
import logging
import threading
import time
from base64 import b64decode
from contextlib import suppress
from functools import cached_property
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import numpy as np
from msgspec import Struct
from yarl import URL

from headway.backends.upstream.errors import retry_after_s
from headway.errors import SetupError, one_line
from headway.protocol.inputs import Floats
from headway.tools.embed.run import TextRefused

log = logging.getLogger(__name__)

TIMEOUT_S, CONNECT_TIMEOUT_S = 900, 10
OUTAGE_RETRY_S, RATE_LIMIT_RETRY_S = 600, 3600  # how long one request is retried
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 30
OUTAGE_STATUSES, INPUT_STATUSES = (408, 502, 503, 504), (400, 413, 422, 424, 500)


class _EmbeddingItem(Struct):
    embedding: str | list[float]
    index: int = 0


class _EmbeddingsResponse(Struct):
    data: list[_EmbeddingItem]


class RemoteEmbedder:
    """Thread-safe. When the server tells one request to wait, all requests wait."""

    def __init__(self, url: str, key: str | None, fields: dict[str, object]) -> None:
        self._url = _endpoint(url)
        self._safe_url = str(self._url.with_user(None).with_query(None))
        self._fields = {k: v for k, v in fields.items() if v is not None}
        self._fields["encoding_format"] = "base64"
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise SetupError("the API key must be printable ASCII, with no space around it")
        self._headers = {"x-headway-tier": "bulk"}
        if key and not (self._url.user or self._url.password):  # the URL's credentials come first
            self._headers["authorization"] = f"Bearer {key}"
        self._resume_at, self._was_reached, self._logged = 0.0, False, set[str]()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __call__(self, texts: list[str]) -> Floats:
        return asyncio.run_coroutine_threadsafe(self._embed(texts), self._loop).result()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
        proxy = _proxy(self._url)
        return aiohttp.ClientSession(headers=self._headers, timeout=timeout, proxy=proxy)

    async def _embed(self, texts: list[str]) -> Floats:
        began, backoff_s, body = time.monotonic(), FIRST_BACKOFF_S, self._fields | {"input": texts}
        while True:
            while (wait_s := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            try:
                async with self._session.post(self._url, json=body, allow_redirects=False) as reply:
                    status, content = reply.status, await reply.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                # Other errors quote a URL, which may hold a secret.
                is_safe = isinstance(error, aiohttp.ClientOSError)
                reason = one_line(error) if is_safe else type(error).__name__
                problem = f"cannot reach {self._safe_url}: {reason}"
                wait_s, limit_s = backoff_s, OUTAGE_RETRY_S * self._was_reached
            else:
                self._was_reached = True
                if 200 <= status < 300:
                    return self._vectors(content, len(texts))
                problem = f"{self._safe_url} answered {status}: {_message(content)}"
                if status not in (429, *OUTAGE_STATUSES):
                    raise (TextRefused if status in INPUT_STATUSES else SetupError)(problem)
                wait_s = retry_after_s(reply.headers) or backoff_s
                limit_s = RATE_LIMIT_RETRY_S if status == 429 else OUTAGE_RETRY_S
            if time.monotonic() + wait_s > began + limit_s:
                raise SetupError(problem)
            self._pause(wait_s, problem)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)

    def _pause(self, wait_s: float, problem: str) -> None:
        self._resume_at = max(self._resume_at, time.monotonic() + wait_s)
        if (kind := problem.partition(": ")[0]) not in self._logged:
            self._logged.add(kind)
            log.warning("%s (waiting, then retrying)", problem)

    def _vectors(self, content: bytes, count: int) -> Floats:
        with suppress(ValueError, RecursionError):
            items = msgspec.json.decode(content, type=_EmbeddingsResponse).data
            rows = [item.embedding for item in sorted(items, key=lambda item: item.index)]
            vectors = np.array(
                [np.frombuffer(b64decode(r), "<f4") if isinstance(r, str) else r for r in rows],
                np.float32,
            )
            if len(vectors) == count and vectors.size and np.isfinite(vectors).all():
                return vectors
        raise SetupError(f"{self._safe_url} did not answer with a vector for each text")


def _endpoint(url: str) -> URL:
    with suppress(ValueError):
        parsed = URL(url)
        path = parsed.path.rstrip("/").removesuffix("/embeddings")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed.with_path(f"{path or '/v1'}/embeddings", keep_query=True)
    raise SetupError("--url must be like http://127.0.0.1:8000")


def _proxy(url: URL) -> str | None:
    """aiohttp's `trust_env` ignores ALL_PROXY, and fails if ~/.netrc and a key both apply."""
    proxies = {} if proxy_bypass(f"{url.host}:{url.port}") else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _message(content: bytes) -> str:
    text = content.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(msgspec.json.decode(text)["error"]["message"])
    return "".join(c if c.isprintable() else " " for c in text[:300])
