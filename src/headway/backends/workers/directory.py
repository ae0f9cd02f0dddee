"""How servers on several Ray nodes share a pool: a named actor holds its roster.

The server that creates the actor owns the pool. Ray ends the actor, and the workers, with that
server. The others then race to create it again.
"""

import asyncio
import hashlib
import logging
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from headway.backends.workers.cluster import NAMESPACE, RETRY_S, RayError, join, ray
from headway.backends.workers.shared_pool import Roster
from headway.config import Config
from headway.errors import SetupError

log = logging.getLogger(__name__)


class RosterActor:
    """A roster stays pickled here, so that this process need not build its models' specs."""

    def __init__(self, settings: str) -> None:
        self._settings, self._version, self._roster = settings, 0, b""
        self._changed = asyncio.Condition()

    async def settings(self) -> str:
        return self._settings

    async def publish(self, roster: bytes) -> None:
        async with self._changed:
            self._version, self._roster = self._version + 1, roster
            self._changed.notify_all()

    async def newer_than(self, version: int) -> tuple[int, bytes]:
        async with self._changed:
            await self._changed.wait_for(lambda: self._version > version)
            return self._version, self._roster


class PoolDirectory:
    def __init__(self, config: Config) -> None:
        assert config.cluster
        self._cluster, self._name = config.cluster, f"pool-{config.cluster.name}"
        shared = config.model_dump_json(include={"models", "workers"})
        self._settings = hashlib.sha256(shared.encode()).hexdigest()
        self._actor: Any = None

    async def follow(self) -> AsyncIterator[Roster]:
        """Yields another server's rosters. It ends when this server has become the owner."""
        await join(self._cluster)
        while not await asyncio.to_thread(self._claim):
            with suppress(RayError, ValueError):  # ValueError: the name is free again
                owners = await asyncio.to_thread(ray.get_actor, self._name, NAMESPACE)
                await self._check(owners)
                log.info("using the workers of the server that owns %s", self._cluster.name)
                version = 0
                while True:
                    version, roster = await owners.newer_than.remote(version)
                    yield pickle.loads(roster)
            yield Roster({}, {})
            await asyncio.sleep(RETRY_S)
        log.info("this server owns %s, and starts its workers", self._cluster.name)

    async def publish(self, roster: Roster) -> None:
        try:
            await self._actor.publish.remote(pickle.dumps(roster))
        except RayError:
            raise SetupError(f"Ray has lost this server's claim to {self._cluster.name}") from None

    def _claim(self) -> bool:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # On this node, or the loss of another node would give the pool two owners.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        remote: Any = ray.remote
        named = remote(name=self._name, namespace=NAMESPACE, num_cpus=0, scheduling_strategy=here)
        with suppress(ValueError):  # the name is taken
            self._actor = named(RosterActor).remote(self._settings)
        return self._actor is not None

    async def _check(self, owners: Any) -> None:
        if await owners.settings.remote() != self._settings:
            raise SetupError(
                f"the server that owns {self._cluster.name} has other [models] or [workers];"
                " make them the same, or give this server another cluster.name"
            )
