"""The example's traffic with hang-ups, bad input and killed workers. Its argument is minutes.

Workers are killed only in the first half, so that the second shows a lasting worker's memory.
"""

import asyncio
import json
import sys
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from time import monotonic

import aiohttp
import uvloop

from benchmarks import servers
from benchmarks.everything import CONFIG
from examples.everything.traffic import BULK, Traffic, client

PHASES, KILLS, HANG_UPS, SILENCE_S = 8, 4, 0.1, 200
GROWTH = 1.05
BAD = [
    ("/v1/embeddings", {"model": "embed", "input": ""}),
    ("/v1/embeddings", {"model": "chat", "input": "Hi"}),
    ("/v1/rerank", {"model": "rerank", "query": 7, "documents": [None]}),
    (
        "/v1/chat/completions",
        {"model": "chat", "messages": [{"role": "user", "content": "a " * 9000}]},
    ),
    ("/v1/audio/speech", {"model": "voice", "input": "..."}),
    ("/v1/completions", []),
]


class FaultyTraffic(Traffic):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ends, self._ids = {}, count()  # by id: each request's tenant, and how it ended

    @asynccontextmanager
    async def post(self, tenant, path, body):
        id_, tier = str(next(self._ids)), "bulk" if tenant in BULK else "interactive"
        headers = {"x-headway-tenant": tenant, "x-headway-tier": tier, "x-request-id": id_}
        end, timeout = "unanswered", aiohttp.ClientTimeout(sock_read=SILENCE_S)
        try:
            url = self.url + path
            async with self.session.post(url, json=body, headers=headers, timeout=timeout) as reply:
                end = reply.status
                reply.raise_for_status()
                yield reply
        except aiohttp.ClientPayloadError:
            end = "broken off"
            raise
        except aiohttp.ClientConnectionError:
            end = "unanswered"
            raise
        except asyncio.CancelledError:  # by `attempt`, and by nothing else
            end = "hung up"
            raise
        finally:
            self.ends[id_] = tenant, end

    async def attempt(self, tenant, ask):
        patience_s = self.random.uniform(0, 0.6) if self.random.random() < HANG_UPS else None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await super().attempt(tenant, ask)

    async def send_nonsense(self, seconds):
        for _ in range(int(seconds)):
            await asyncio.sleep(1)
            with suppress(aiohttp.ClientResponseError):
                async with self.post("careless", *self.random.choice(BAD)):
                    pass

    async def phase(self, rates, seconds):
        """Waits for every request. Returns the count of each outcome, by tenant."""
        known, until = len(self.ends), monotonic() + seconds
        flood = self.flood(lambda: monotonic() < until)
        await asyncio.gather(self.send_live(rates, seconds), self.send_nonsense(seconds), *flood)
        return Counter([*self.ends.values()][known:])


def check(ends, *, was_killed):
    """A kill may break off streams, and outlast a request's wait."""
    allowed = {200, 429, "hung up", *(("broken off", 503) if was_killed else ())}
    for tenant, end in ends:
        assert end in (allowed if tenant != "careless" else allowed - {200} | {400}), ends
    assert len([tenant for tenant, end in ends if end == 200]) == 6, ends


async def at_rest(session, url):
    """Waits until no request is open and no KV block is held. Returns the restarts so far."""
    for _ in range(SILENCE_S):
        await asyncio.sleep(1.5)
        async with session.get(f"{url}/admin/workers", raise_for_status=True) as response:
            [worker] = (await response.json())["workers"]
        if (worker["state"], worker["requests"], worker["kv_cache_use"]) == (
            "ready",
            0,
            {"chat": 0},
        ):
            return worker["restarts"]
    raise AssertionError(f"it did not come to rest: {worker}")


def worker_of(server):
    [worker] = [each for each in server.processes if "headway.worker.process" in each.cmdline()]
    return worker


async def soak(server, phase_s):
    async def kill(after_s):
        await asyncio.sleep(after_s)
        worker_of(server).kill()

    async with client() as session:
        rates, traffic = (
            await Traffic(session, server.url).rates(),
            FaultyTraffic(session, server.url),
        )
        sizes_mb = []
        for phase in range(PHASES):
            kills = [kill(traffic.random.uniform(0.1, 0.5) * phase_s)] if phase < KILLS else []
            ends, *_ = await asyncio.gather(traffic.phase(rates, phase_s), *kills)
            restarts = await at_rest(session, server.url)
            both = (server.processes[0], worker_of(server))
            sizes_mb.append([round(each.memory_full_info().pss / 1e6) for each in both])
            print(
                f"{len(traffic.ends):,} requests; front and worker: {sizes_mb[-1]} MB", flush=True
            )
            check(ends, was_killed=bool(kills))
            assert restarts == min(phase + 1, KILLS)
    assert all(b < GROWTH * a for a, b in zip(sizes_mb[KILLS], sizes_mb[-1], strict=True))
    return traffic.ends


def main(minutes=20):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "requests.jsonl")
        with servers.headway(
            config=f'server.request_log = "{log}"\n{CONFIG}', sleeps=False
        ) as server:
            ends = uvloop.run(soak(server, 60 * minutes / PHASES))
        records = list(map(json.loads, log.read_text().splitlines()))
    logged = Counter(record["id"] for record in records)
    print("Ends:", dict(Counter(end for _, end in ends.values())))
    assert not [record for record in records if record["cause"] == "internal"]
    for id_, (_, end) in ends.items():  # one that hung up at once may never have arrived
        assert logged[id_] == 1 or (end, logged[id_]) == ("hung up", 0)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
