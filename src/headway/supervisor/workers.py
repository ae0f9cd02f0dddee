"""The supervisor's workers: its own, or on Ray those of the server that owns the pool."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from headway.backends.workers.shared_pool import OwningPool, Roster
from headway.config import Config, ModelConfig
from headway.protocol.messages import Loaded
from headway.service import loader
from headway.tasks.registry import TASKS


class WorkerLoader(loader.CatalogLoader):
    """Loads models on the workers, and leaves the rest to each front."""

    def __init__(self, config: Config, pool: OwningPool) -> None:
        super().__init__(config, TASKS, pool)
        self._announce = pool.announce
        loader.log.setLevel(logging.ERROR)  # the first front says what loads

    async def _add(self, name: str, config: ModelConfig, loaded: Loaded) -> None:
        self._announce(name, loaded)

    def _give_up(self, name: str, config: ModelConfig, reason: str) -> None:
        super()._give_up(name, config, reason)
        self._announce(name, reason)


async def run_workers(config: Config, pool: OwningPool, tell: Callable[[Roster], None]) -> NoReturn:
    """Calls `tell` whenever the workers change. The caller must stop the pool."""
    publish: Callable[[Roster], Awaitable[None]] | None = None
    if config.cluster and config.cluster.name:
        from headway.backends.workers.directory import PoolDirectory  # it needs the cluster extra

        directory = PoolDirectory(config)
        async for roster in directory.follow():
            tell(roster)
        publish = directory.publish

    async def relay() -> None:
        async for roster in pool.rosters():
            tell(roster)
            if publish:
                await publish(roster)

    async def own() -> None:
        await pool.start()
        await WorkerLoader(config, pool).load_local()
        await pool.supervise()

    tasks = [asyncio.create_task(each) for each in (relay(), own())]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    raise AssertionError("neither ends")
