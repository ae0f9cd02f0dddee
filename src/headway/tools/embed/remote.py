"""Embedding through a server that speaks OpenAI's API."""

import logging
import time
from base64 import b64decode
from contextlib import suppress

import httpx
import msgspec
import numpy as np
from msgspec import Struct

from headway.backends.upstream.errors import retry_after_s
from headway.errors import SetupError, one_line
from headway.protocol.inputs import Floats
from headway.tools.embed.computing import TextRefused

log = logging.getLogger(__name__)

TIMEOUT_S, CONNECT_TIMEOUT_S = 900, 10
OUTAGE_S, REFUSALS_S = 600, 3600  # for how long one request is tried again
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.5, 30
OUTAGES, OF_THE_TEXT = (408, 502, 503, 504), (400, 413, 422, 424, 500)


class _Item(Struct):
    embedding: str | list[float]
    index: int = 0


class _Reply(Struct):
    data: list[_Item]


class Remote:
    """It may be called from several threads. When one is told to wait, all do."""

    def __init__(self, url: str, key: str | None, asked: dict[str, object]) -> None:
        self._url = _endpoint(url)
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._asked = {k: v for k, v in asked.items() if v is not None}
        self._asked["encoding_format"] = "base64"
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise SetupError("the API key must be printable ASCII, with no space around it")
        headers = {"x-headway-tier": "bulk"} | ({"authorization": f"Bearer {key}"} if key else {})
        timeout = httpx.Timeout(TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
        self._client = httpx.Client(headers=headers, timeout=timeout)
        self._resume_at, self._was_reached, self._told = 0.0, False, set[str]()

    def __call__(self, texts: list[str]) -> Floats:
        began, backoff_s = time.monotonic(), FIRST_BACKOFF_S
        while True:
            while (wait_s := self._resume_at - time.monotonic()) > 0:
                time.sleep(wait_s)
            try:
                reply = self._client.post(self._url, json=self._asked | {"input": texts})
            except httpx.HTTPError as error:
                problem = f"cannot reach {self._shown}: {one_line(error)}"
                wait_s, patience_s = backoff_s, OUTAGE_S * self._was_reached
            else:
                self._was_reached = True
                if reply.is_success:
                    return self._vectors(reply.content, len(texts))
                problem = f"{self._shown} answered {reply.status_code}: {_message(reply)}"
                if reply.status_code not in (429, *OUTAGES):
                    raise (TextRefused if reply.status_code in OF_THE_TEXT else SetupError)(problem)
                wait_s = retry_after_s(reply.headers) or backoff_s
                patience_s = REFUSALS_S if reply.status_code == 429 else OUTAGE_S
            if time.monotonic() + wait_s > began + patience_s:
                raise SetupError(problem)
            self._hold(wait_s, problem)
            backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)

    def _hold(self, wait_s: float, problem: str) -> None:
        self._resume_at = max(self._resume_at, time.monotonic() + wait_s)
        if (kind := problem.partition(": ")[0]) not in self._told:
            self._told.add(kind)
            log.warning("%s (waiting, and trying again)", problem)

    def _vectors(self, content: bytes, count: int) -> Floats:
        with suppress(ValueError, RecursionError):
            items = sorted(msgspec.json.decode(content, type=_Reply).data, key=lambda i: i.index)
            rows = [item.embedding for item in items]
            vectors = np.array(
                [np.frombuffer(b64decode(r), "<f4") if isinstance(r, str) else r for r in rows],
                np.float32,
            )
            if len(vectors) == count and vectors.size and np.isfinite(vectors).all():
                return vectors
        raise SetupError(f"{self._shown} did not answer with a vector for each text")


def _endpoint(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        path = parsed.path.rstrip("/").removesuffix("/embeddings")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed.copy_with(path=f"{path or '/v1'}/embeddings")
    raise SetupError("--url must be like http://127.0.0.1:8000")


def _message(reply: httpx.Response) -> str:
    text = reply.text
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(reply.json()["error"]["message"])
    return "".join(c if c.isprintable() else " " for c in text[:300])
