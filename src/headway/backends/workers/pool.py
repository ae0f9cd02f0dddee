"""All the workers: starting them, loading their models, and keeping the right number alive."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from itertools import accumulate, count
from time import monotonic
from typing import NoReturn

from msgspec import structs

from headway.backends.workers.client import WorkerClient
from headway.backends.workers.link import Launch, Launcher, LocalLauncher
from headway.backends.workers.supervisor import keep_starting, supervise
from headway.checkpoints.spec import Spec
from headway.config import Config, WorkerConfig
from headway.errors import SetupError
from headway.protocol.messages import BatchStats, Heartbeat, Load, Loaded, Setup
from headway.scheduling.placement import Placement
from headway.scheduling.scaling import Scaler
from headway.scheduling.worker_load import WorkerLoad

log = logging.getLogger(__name__)

LOOK_S = 0.5


class WorkerPool:
    def __init__(
        self, config: Config, on_batch: Callable[[BatchStats], None], launch: Launch
    ) -> None:
        self.workers: dict[WorkerLoad, WorkerClient] = {}
        self.placement = Placement()
        self._config, self._on_batch = config, on_batch
        self._seat_for: Callable[[WorkerConfig], Launcher] = lambda _: LocalLauncher(launch)
        self._pools = {n: each for n, each in config.all_workers.items() if config.models_of(each)}
        self._serials = {name: count() for name in self._pools}
        self._keepers: dict[WorkerClient, asyncio.Task[None]] = {}
        self._first_lanes: dict[WorkerClient, int] = {}
        self._worked_ms = defaultdict[WorkerClient, float](float)  # since it was last looked at
        self._gone_restarts, self._next_id = 0, 0
        self._changed = asyncio.Event()

    @property
    def restarts(self) -> int:
        return self._gone_restarts + sum(worker.restarts for worker in self.workers.values())

    @property
    def lanes(self) -> int:
        return sum(site.lanes for site in self.workers) or 1

    @property
    def pulse(self) -> Heartbeat:
        """Jobs that wait anywhere, and the fullest cache of each model."""
        waiting, kv_use = Counter[str](), dict[str, float]()
        for pulse in (worker.pulse for worker in self.workers.values()):
            waiting.update(pulse.waiting)
            kv_use |= {model: max(use, kv_use.get(model, 0)) for model, use in pulse.kv_use.items()}
        return Heartbeat(0, waiting, kv_use)

    def lanes_for(self, model: str, tier: str) -> int:
        return sum(site.lanes for site in self.placement.fitting(model, tier)) or 1

    def trouble(self, model: str) -> str | None:
        """Why a model that was loaded cannot serve some tier."""
        tiers = self._config.all_tiers
        if not all(self.placement.fitting(model, tier) for tier in tiers):
            return "restarting"
        return None if all(self._has_sound(model, tier) for tier in tiers) else "unresponsive"

    def take_ids(self, count: int) -> range:
        self._next_id += count
        return range(self._next_id - count, self._next_id)

    async def ready_for(self, model: str, tier: str) -> None:
        while not self.placement.fitting(model, tier):
            await self._changed.wait()

    async def start(self) -> None:
        if self._config.cluster and self._pools:
            from headway.backends.workers.cluster import join  # it needs the cluster extra

            self._seat_for = await join(self._config.cluster)
        for name, config in self._pools.items():
            for _ in range(config.replicas):
                self._add(name)
        await asyncio.gather(*(worker.start() for worker in self.workers.values()))

    def set_up(self, decoders: Collection[str]) -> None:
        def count_on(worker: WorkerClient) -> int:
            return len({*decoders} & {*self._config.models_of(worker.config)})

        server, gap_ms = self._config.server, min(t.gap_ms for t in self._config.all_tiers.values())
        state_dir = str(server.state_dir.absolute())  # an actor starts in another folder
        for worker in self.workers.values():
            others = [each for each in self._beside(worker) if each is not worker]
            own = (worker.config.model_dump_json(), state_dir, gap_ms, count_on(worker))
            worker.set_up(Setup(*own, server.log_format, sum(map(count_on, others)), len(others)))

    async def load(self, model: str, spec: Spec | None, settings: str) -> Loaded:
        """On one machine, a worker at a time, so that none disturbs the measuring of another."""

        async def load_on(worker: WorkerClient) -> Loaded:
            later = holders[holders.index(worker) :]
            copies = sum(each in later for each in self._beside(worker))
            try:
                return await worker.load(
                    Load(self.take_ids(1).start, model, spec, settings, copies)
                )
            except SetupError as error:
                raise SetupError(
                    f"on {worker.name}, {error}" if len(holders) > 1 else error
                ) from None

        holders = [w for w in self.workers.values() if model in self._config.models_of(w.config)]
        if self._config.cluster:
            answers = await asyncio.gather(*map(load_on, holders))
        else:
            answers = [await load_on(worker) for worker in holders]
        shortest = min(answers, key=lambda loaded: getattr(loaded.spec, "max_length", 0))
        widest = max((each.plan for each in answers), key=lambda p: (p.max_rows, p.max_tokens))
        return structs.replace(shortest, plan=widest)

    async def keep(self) -> NoReturn:
        """Replaces those that die or hang; and in a cluster, follows the load."""
        self._keepers = {w: asyncio.create_task(supervise(w)) for w in self.workers.values()}
        scalers = {name: scaler for name in self._pools if (scaler := self._scaler(name))}
        looked = monotonic()
        try:
            while True:
                await asyncio.sleep(LOOK_S)
                for keeper in filter(asyncio.Task.done, self._keepers.values()):
                    keeper.result()
                now = monotonic()
                for name, scaler in scalers.items():
                    await self._scale(name, scaler, now, now - looked)
                self._worked_ms, looked = defaultdict(float), now
        finally:
            for keeper in self._keepers.values():
                keeper.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(self._remove, [*self.workers.values()]))

    def on_change(self) -> None:
        workers = self.workers.values()
        open_ = [each.site for each in workers if each.state != "starting" and not each.is_draining]
        self.placement.set_workers([*self.workers], open_)
        for worker in workers:
            if worker.site.is_unresponsive:
                worker.hand_back(self._has_sound)
        firsts = accumulate((site.lanes for site in self.workers), initial=0)
        self._first_lanes = dict(zip(self.workers.values(), firsts, strict=False))
        self._changed.set()
        self._changed = asyncio.Event()

    def on_batch(self, worker: WorkerClient, batch: BatchStats) -> None:
        plan = worker.site.plans[batch.model]
        if not plan.play_cost:  # a voice's stages report under one name
            plan.cost.learn(batch.tokens, batch.attention, batch.ran_ms)
        # A decoder's steps take all the time there is, and more streams would share that part.
        self._worked_ms[worker] += max(batch.ran_ms - plan.divisible * plan.cost.fixed_ms, 0)
        if standings := self.placement.virtual_time_of.get(worker.site):
            for share in batch.shares:
                standings.charge((share.tenant, share.tier), share.ms)
        batch = structs.replace(batch, lane=batch.lane + self._first_lanes.get(worker, 0))
        self._on_batch(batch)

    def _has_sound(self, model: str, tier: str) -> bool:
        return any(not site.is_unresponsive for site in self.placement.fitting(model, tier))

    def _add(self, pool: str) -> WorkerClient:
        config, serial = self._pools[pool], next(self._serials[pool])
        name = f"{pool}.{serial}" if (config.max_replicas or config.replicas) > 1 else pool
        worker = WorkerClient(name, config, self._seat_for(config), self)
        self.workers[worker.site] = worker
        return worker

    async def _remove(self, worker: WorkerClient) -> None:
        if keeper := self._keepers.pop(worker, None):
            keeper.cancel()
        self.workers.pop(worker.site, None)
        self._gone_restarts += worker.restarts
        self.on_change()
        worker.seat.vacate()
        await worker.stop()

    def _beside(self, worker: WorkerClient) -> list[WorkerClient]:
        """Those that may be on its device, itself among them. Ray keeps its own apart."""

        def devices(each: WorkerClient) -> set[str]:
            names = {"auto": {"cpu", "cuda:0"}, "cuda": {"cuda:0"}}
            return names.get(each.config.device, {each.config.device})

        if self._config.cluster:
            return [worker]
        return [each for each in self.workers.values() if devices(each) & devices(worker)]

    def _scaler(self, pool: str) -> Scaler | None:
        config, cluster = self._pools[pool], self._config.cluster
        if cluster is None or (config.max_replicas or 0) <= config.replicas:
            return None
        limits = (cluster.scale_up_wait_ms, 1000 * cluster.scale_down_after_s)
        return Scaler(config.replicas, config.max_replicas or 0, *limits)

    async def _scale(self, pool: str, scaler: Scaler, now: float, span_s: float) -> None:
        own = [worker for worker in self.workers.values() if worker.config is self._pools[pool]]
        for worker in own:
            if worker.is_draining and not worker.site.flows:
                await self._remove(worker)
                log.info("the worker %s has drained, and is gone", worker.name)
        staying = [worker for worker in own if not worker.is_draining]
        ready = [worker for worker in staying if worker.state != "starting"]
        wait_ms = min((worker.site.wait_ms for worker in ready), default=0)
        demand = sum(self._worked_ms[w] / w.site.lanes for w in own) / (1000 * span_s)
        change = scaler.change(1000 * now, len(ready), len(staying) - len(ready), wait_ms, demand)
        if change > 0:
            self._grow(pool, ready[0], wait_ms)
        elif change < 0:
            leaving = min(staying, key=lambda w: (w.state != "starting", len(w.site.flows)))
            leaving.is_draining = True
            self.on_change()

    def _grow(self, pool: str, like: WorkerClient, wait_ms: float) -> None:
        async def keep() -> None:
            await keep_starting(worker)
            log.info("the worker %s is ready", worker.name)
            await supervise(worker)

        worker = self._add(pool)
        worker.setup, worker.loads = like.setup, [*like.loads]
        log.info("adding the worker %s, for waits of %.1f s", worker.name, wait_ms / 1000)
        self._keepers[worker] = asyncio.create_task(keep())
