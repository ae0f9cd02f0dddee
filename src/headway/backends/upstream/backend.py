"""A model that other servers run: its queue, and keeping track of which of them are up."""

import asyncio
import logging
from collections.abc import Mapping
from time import monotonic
from typing import NoReturn

from headway.backends.upstream.errors import UpstreamError
from headway.backends.upstream.probe import probe
from headway.backends.upstream.queue import Queue
from headway.backends.upstream.server import Server
from headway.checkpoints.encoder import ModelKind
from headway.config import ModelConfig
from headway.errors import Cause
from headway.scheduling import Tier

log = logging.getLogger(__name__)

PROBE_S, QUIET_S = 1, 5  # a server that is up is asked only once it has been quiet for so long


class Upstream:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name, self.config = name, config
        self.task: ModelKind | None = config.task  # TEI tells its own
        self.servers = [Server(name, url, config) for url in dict.fromkeys(config.upstream)]
        self.queue = Queue(name, config, self.servers)
        self._watches: list[asyncio.Task[NoReturn]] = []

    @property
    def is_up(self) -> bool:
        return any(server.is_up for server in self.servers)

    @property
    def is_tei(self) -> bool:
        return any(server.dialect.is_tei for server in self.servers)

    def set_tiers(self, tiers: Mapping[str, Tier]) -> None:
        self.queue.interactive_weight = tiers["interactive"].weight

    async def start(self) -> None:
        for server in self.servers:
            server.open()
        await asyncio.gather(*map(self._probe, self.servers))
        for server in self.servers:
            if not server.is_up:
                log.warning("%s, the upstream of %s, cannot be reached yet", server.url, self.name)
            self._watches.append(asyncio.create_task(self._watch(server)))

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        for server in self.servers if self._watches else ():
            await server.close()

    async def _watch(self, server: Server) -> NoReturn:
        probed = monotonic()
        while True:
            await asyncio.sleep(PROBE_S)
            now = monotonic()
            is_quiet = now > max(probed, server.answered_at) + QUIET_S
            is_unresponsive = now < server.rests_until and server.rests_for is Cause.UNAVAILABLE
            if is_quiet or is_unresponsive or not server.is_up:
                await self._probe(server)
                probed = monotonic()

    async def _probe(self, server: Server) -> None:
        try:
            found = await probe(server, self.name, self.config.upstream_model)
        except UpstreamError:
            server.mark_up(False)
        except TimeoutError:
            server.mark_up(server.is_up and server.in_flight > 0)  # it may only be busy
        else:
            if not server.is_up:  # a probe may be turned away too, so what was found stands
                server.dialect, self.task = found.dialect, self.task or found.task
                self.queue.limit_inputs(found.max_inputs or self.config.max_batch_size)
            server.mark_up(True)
        self.queue.review()
