"""Six tenants' traffic: search, reranking, chat, a voice agent, ingestion and an audiobook."""

import asyncio
import random
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pydoc_data.topics import topics
from time import perf_counter

import aiohttp

FIRST_OUTPUT_S, GAP_S = 0.5, 0.15  # the interactive tier's targets
LIVE_LOAD = 0.5  # of the device, divided evenly among the live tenants
BULK = ("ingest", "audiobook")
WORDS = re.findall(r"\b[a-z]{2,}\b", " ".join(topics.values()))
SAMPLES, WAV_HEADER = 12, 44


@dataclass
class Tally:
    firsts_s: list = field(default_factory=list)
    gaps_s: list = field(default_factory=list)
    failures: int = 0
    underruns: int = 0
    done: float = 0  # texts, or seconds of audio

    @property
    def targets(self):
        """Whether each target was met. A failed request counts as a miss."""
        firsts = [each <= FIRST_OUTPUT_S for each in self.firsts_s]
        return firsts + [each <= GAP_S for each in self.gaps_s] + [False] * self.failures


class Traffic:
    sample_rate = 24_000

    def __init__(self, session, url, seed=0):
        self.session, self.url, self.random = session, url, random.Random(seed)
        self.tallies = defaultdict(Tally)
        self.live = {
            "search": self.search,
            "ranking": self.ranking,
            "assistant": self.assistant,
            "voice-agent": self.voice_agent,
        }

    async def rates(self):
        """Each live tenant's requests per second, from its device time on an idle server."""
        rates = {}
        for name, ask in self.live.items():
            await ask(Tally())  # warm-up: the first request is slower
            before, _ = await self._device_s()
            for _ in range(SAMPLES):
                await ask(Tally())
            after, _ = await self._device_s()
            rates[name] = LIVE_LOAD / len(self.live) * SAMPLES / (after - before)
        return rates

    async def run(self, rates, seconds):
        """Sends traffic for `seconds`, then waits for live requests and cancels bulk ones."""
        began, flood = perf_counter(), self.flood(lambda: True)
        try:
            await self.send_live(rates, seconds)
            self.elapsed_s = perf_counter() - began
        finally:
            for task in flood:
                task.cancel()
            await asyncio.wait(flood)

    async def run_watched(self, rates, seconds):
        """Like `run`, and returns a summary of device utilization."""
        before = await self._device_s()
        await self.run(rates, seconds)
        used = zip(before, await self._device_s(), strict=True)
        live, bulk = ((b - a) / self.elapsed_s for a, b in used)
        return f"The device was {live + bulk:.1%} busy: {live:.1%} live, {bulk:.1%} bulk"

    def flood(self, goes_on):
        async def repeat(tenant, ask):
            while goes_on():
                await self.attempt(tenant, ask)

        bulk = [("ingest", self.ingest)] * 4 + [("audiobook", self.audiobook)]
        return [asyncio.create_task(repeat(*each)) for each in bulk]

    async def send_live(self, rates, seconds):
        await asyncio.gather(*(self._arrivals(*each, seconds) for each in rates.items()))

    async def search(self, tally):
        await self._whole(
            tally, "search", "/v1/embeddings", model="embed", input=self._words(4, 16)
        )

    async def ranking(self, tally):
        body = {"query": self._words(4, 8), "documents": [self._words(10, 30) for _ in range(5)]}
        await self._whole(tally, "ranking", "/v1/rerank", model="rerank", **body)

    async def assistant(self, tally):
        body = {"model": "chat", "stream": True, "max_tokens": 16}
        body["messages"] = [{"role": "user", "content": f"Explain: {self._words(5, 20)}"}]
        sent, times, last = perf_counter(), [], b""
        async with self.post("assistant", "/v1/chat/completions", body) as response:
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    raise aiohttp.ClientPayloadError(line.decode())
                if re.search(rb'"content": ?"[^"]', line):
                    times.append(perf_counter())
                last = line.strip() or last
        if last != b"data: [DONE]":
            raise aiohttp.ClientPayloadError("the stream was cut short")
        tally.firsts_s.append((times or [perf_counter()])[0] - sent)
        tally.gaps_s += [later - earlier for earlier, later in pairwise(times)]

    async def voice_agent(self, tally):
        """Counts underruns for a player that starts at the first sample, with no buffer."""
        sent, dry_at = perf_counter(), None
        async for seconds in self._speech("voice-agent", f"{self._words(5, 12)}."):
            now = perf_counter()
            if dry_at is None:
                tally.firsts_s.append(now - sent)
            tally.underruns += dry_at is not None and now > dry_at
            dry_at = max(dry_at or now, now) + seconds

    async def ingest(self, tally):
        texts = [self._words(150, 200) for _ in range(8)]
        await self._whole(Tally(), "ingest", "/v1/embeddings", model="embed", input=texts)
        tally.done += len(texts)

    async def audiobook(self, tally):
        paragraph = " ".join(f"{self._words(10, 25).capitalize()}." for _ in range(4))
        async for seconds in self._speech("audiobook", paragraph):
            tally.done += seconds

    def post(self, tenant, path, body):
        tier = "interactive" if tenant in self.live else "bulk"
        headers = {"x-headway-tenant": tenant, "x-headway-tier": tier}
        return self.session.post(self.url + path, json=body, headers=headers, raise_for_status=True)

    async def attempt(self, tenant, ask):
        try:
            await ask(self.tallies[tenant])
        except (aiohttp.ClientError, TimeoutError):
            self.tallies[tenant].failures += 1
            await asyncio.sleep(0.5)

    def report(self):
        lines = [f"{'':<13}{'requests':>9}{'first, p95':>12}{'targets met':>13}{'failed':>8}"]
        for name in self.live:
            own = self.tallies[name]
            firsts = sorted(own.firsts_s) or [float("nan")]
            p95_ms, met = 1000 * firsts[int(0.95 * len(firsts))], _share(own.targets)
            lines.append(
                f"{name:<13}{len(own.firsts_s):>9}{p95_ms:>9,.0f} ms{met:>13.1%}{own.failures:>8}"
            )
        met = _share([each for name in self.live for each in self.tallies[name].targets])
        texts, audio = (self.tallies[name].done / self.elapsed_s for name in BULK)
        lines.append(
            f"All live targets met: {met:.1%}; underruns: {self.tallies['voice-agent'].underruns}"
        )
        lines.append(
            f"Meanwhile, each second: {texts:.1f} long texts, and {audio:.1f} s of the book"
        )
        lines.append(f"Bulk requests failed: {sum(self.tallies[n].failures for n in BULK)}")
        return "\n".join(lines)

    async def _whole(self, tally, tenant, path, **body):
        sent = perf_counter()
        async with self.post(tenant, path, body) as response:
            await response.read()
        tally.firsts_s.append(perf_counter() - sent)

    async def _speech(self, tenant, text):
        """Yields the seconds of audio in each chunk."""
        body, header = {"model": "voice", "input": text, "response_format": "wav"}, WAV_HEADER
        async with self.post(tenant, "/v1/audio/speech", body) as response:
            async for chunk in response.content.iter_any():
                size, header = len(chunk) - header, max(header - len(chunk), 0)
                if size > 0:
                    yield size / 2 / self.sample_rate

    async def _arrivals(self, tenant, per_second, seconds):
        began, at, gaps = perf_counter(), 0, random.Random(self.random.random())
        async with asyncio.TaskGroup() as requests:
            while (at := at + gaps.expovariate(per_second)) < seconds:
                await asyncio.sleep(began + at - perf_counter())
                requests.create_task(self.attempt(tenant, self.live[tenant]))
            await asyncio.sleep(began + seconds - perf_counter())

    async def _device_s(self):
        """The device seconds used so far by the interactive tier and by the bulk tier."""
        async with self.session.get(f"{self.url}/metrics", raise_for_status=True) as response:
            metrics = await response.text()
        sample = r'^headway_device_seconds_total{.*tier="%s".*} (.*)'
        found = (re.findall(sample % tier, metrics, re.M) for tier in ("interactive", "bulk"))
        return [sum(map(float, each)) for each in found]

    def _words(self, fewest, most):
        start = self.random.randrange(len(WORDS) - most)
        return " ".join(WORDS[start : start + self.random.randint(fewest, most)])


def _share(met):
    return sum(met) / max(len(met), 1)


def client():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
