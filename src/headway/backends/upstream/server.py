"""One of an upstream's servers: calling it, and leaving it in peace when it asks or fails."""

import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple

import aiohttp

from headway import __version__
from headway.backends.upstream import errors
from headway.backends.upstream.errors import ErrorKind, UpstreamError
from headway.config import ModelConfig
from headway.errors import Cause

log = logging.getLogger(__name__)

CONNECT_S = 5
KEEP_ALIVE_S = 2  # uvicorn and llama.cpp close theirs after five
FIRST_REST_S, LONGEST_REST_S, LONGEST_ASKED_S = 0.25, 8, 60
TRIAL_S = 1  # in which a server that is still busy would have said so
FAILURES_TO_REST, FAILING_REST_S, NEIGHBOR_S = 5, 1, 60
MAX_ANSWER_BYTES, MAX_ERROR_BYTES = 64 * 2**20, 2**16


class Dialect(NamedTuple):
    base: str  # of its routes
    model: str
    is_tei: bool = False


class Server:
    session: aiohttp.ClientSession  # once it is opened
    _unpooled: aiohttp.ClientSession

    def __init__(self, name: str, url: str, config: ModelConfig) -> None:
        self.url, self._name, self._config = url, name, config
        self.dialect = Dialect(url, config.upstream_model or name)
        self.is_up, self.in_flight = False, 0
        self.rests_until = self.sent_at = self.answered_at = 0.0
        self.rests_for = Cause.OVERLOADED
        self.outcomes: Counter[str] = Counter()
        self._rests = 0  # in a row
        self._failed: deque[str] = deque(maxlen=FAILURES_TO_REST)  # the tenants, likewise
        self._answered: dict[str, float] = {}  # the last two tenants, and when

    def open(self) -> None:
        self.session = self._session(aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S))
        self._unpooled = self._session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def close(self) -> None:
        await self.session.close()
        await self._unpooled.close()

    def _session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        """Its own key, and nothing of the environment's or of an earlier answer's, goes with it."""
        headers = {"user-agent": f"headway/{__version__}", "accept-encoding": "identity"}
        if key := self._config.upstream_key:
            headers["authorization"] = f"Bearer {key}"
        return aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(
                connect=CONNECT_S, sock_read=self._config.upstream_timeout_s
            ),
        )

    def room(self, now: float) -> int:
        """After a rest, one call finds out for the others."""
        if not self.is_up or now < self.rests_until:
            return 0
        is_on_trial = self._rests and self.rests_until <= self.sent_at
        if is_on_trial and now < self.rests_until + TRIAL_S:
            return 0
        return self._config.max_in_flight - self.in_flight

    @asynccontextmanager
    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving it early closes the connection, which is how the server is told to stop."""
        url, headers = self.dialect.base + path, {**headers, "content-type": "application/json"}
        try:
            async with await self._send(url, body, headers) as reply:
                if reply.status != 200:
                    said = await read(reply, MAX_ERROR_BYTES, may_cut=True)
                    raise errors.of_reply(reply.status, reply.headers, said)
                self._rests = 0
                yield reply
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise errors.unreachable() from None
        except TimeoutError:
            what = f"sent nothing for {self._config.upstream_timeout_s} s."
            raise UpstreamError(ErrorKind.STALLED, Cause.TIMEOUT, what) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise errors.failed("broke off its answer") from None

    async def _send(
        self, url: str, body: bytes, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """A kept connection may be closed just as it is used: llama.cpp does so after a stream."""
        try:
            return await self.session.post(url, data=body, headers=headers, allow_redirects=False)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            return await self._unpooled.post(url, data=body, headers=headers, allow_redirects=False)

    def note(self, fault: UpstreamError | None, tenant: str) -> None:
        now = monotonic()
        self.outcomes[fault.trouble.name.lower() if fault else "ok"] += 1
        if fault is None or fault.trouble in (ErrorKind.REFUSED, ErrorKind.TOO_LARGE):
            self._rests, self.answered_at = 0, now
            self._failed.clear()
            others = [each for each in self._answered.items() if each[0] != tenant]
            self._answered = dict([*others[-1:], (tenant, now)])
        elif fault.trouble is ErrorKind.DOWN:
            self.mark_up(False)
        elif fault.trouble is ErrorKind.BUSY:
            backoff_s = min(FIRST_REST_S * 2 ** min(self._rests, 10), LONGEST_REST_S)
            asked_s = min(fault.rest_s, LONGEST_ASKED_S)
            self._rest(fault, max(asked_s, backoff_s * (now >= self.rests_until)))
        else:
            if not self._failed:
                log.warning("%s, the upstream of %s, %s", self.url, self._name, fault)
            self._failed.append(tenant)
            if len(self._failed) == FAILURES_TO_REST and not self._may_be_inputs(tenant, now):
                self._failed.clear()
                self._rest(fault, FAILING_REST_S)

    def mark_up(self, is_up: bool) -> None:
        if self.is_up and not is_up:
            log.warning("%s, the upstream of %s, is down", self.url, self._name)
        elif is_up and not self.is_up:
            log.info("%s, the upstream of %s, is up", self.url, self._name)
            self._rests = 0
        self.is_up = is_up

    def _may_be_inputs(self, tenant: str, now: float) -> bool:
        """Inputs can make a server fail, so one tenant must not rest it for its neighbors."""
        lately = {name for name, at in self._answered.items() if at > now - NEIGHBOR_S}
        return set(self._failed) == {tenant} and bool(lately - {tenant})

    def _rest(self, fault: UpstreamError, seconds: float) -> None:
        now = monotonic()
        self._rests += now >= self.rests_until  # calls that were out together count once
        self.rests_until = max(self.rests_until, now + seconds)
        self.rests_for = Cause.OVERLOADED if fault.cause is Cause.OVERLOADED else Cause.UNAVAILABLE


async def read(
    reply: aiohttp.ClientResponse, most: int = MAX_ANSWER_BYTES, *, may_cut: bool = False
) -> bytes:
    body = bytearray()
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > most:
            if may_cut:
                break
            raise errors.malformed(f"it is larger than {most:,} bytes")
    return bytes(body)
