"""Loads the configured models into the catalog."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from headway.backends.upstream.backend import Upstream
from headway.backends.workers.attached import AttachedPool
from headway.backends.workers.backend import WorkerBackend
from headway.backends.workers.pool import WorkerPool
from headway.checkpoints.decoder import check_supported, generates
from headway.checkpoints.encoder import Json, ModelKind
from headway.checkpoints.hub import preview
from headway.checkpoints.spec import read
from headway.checkpoints.voice import is_voice
from headway.config import Config, ModelConfig
from headway.errors import SetupError, one_line
from headway.protocol.messages import Loaded
from headway.service.catalog import Catalog
from headway.service.model import KindTraits, LocalModel, UpstreamModel

log = logging.getLogger(__name__)


class Task(NamedTuple):
    """How to serve some kinds of model. Local or upstream is decided once, when a model loads."""

    kinds: Mapping[ModelKind, KindTraits]
    local: Callable[[ModelConfig, WorkerBackend, str | None], LocalModel]  # given its tokenizer
    upstream: Callable[[ModelKind, Upstream], UpstreamModel]
    check: Callable[[Catalog], None] = lambda _: None  # raises SetupError once all are loaded


class CatalogLoader:
    def __init__(self, config: Config, tasks: Sequence[Task], pool: WorkerPool) -> None:
        self._config, self._tasks, self._pool = config, tasks, pool
        traits = {kind: each for task in tasks for kind, each in task.kinds.items()}
        self.catalog = Catalog(config, traits)
        relayed = {kind: t for t in tasks for kind in t.kinds if traits[kind].is_relayed}
        for name, upstream in self.catalog.upstreams.items():
            for kind, task in relayed.items():
                self.catalog.models[name][kind] = task.upstream(kind, upstream)

    async def load(self) -> None:
        await asyncio.gather(*map(self._start, self.catalog.upstreams.values()))
        await self.load_local()
        if "ready" not in self.catalog.states.values():
            raise SetupError("no model could be loaded")
        for task in self._tasks:
            task.check(self.catalog)

    async def load_local(self) -> None:
        """Local models load in turn, so that none disturbs another's calibration."""
        decoders: dict[str, Json] = {}
        if not isinstance(self._pool, AttachedPool):
            decoders = await self._preview_decoders()
            self._pool.set_up(decoders)
        local = {name: each for name, each in self._config.models.items() if not each.upstream}
        for name, config in sorted(local.items(), key=lambda item: not item[1].required):
            log.info("loading %s", name)
            try:
                if name in decoders:  # before gigabytes are downloaded for nothing
                    check_supported(decoders[name], config)
                await self._add(name, config, await self._load(name, config))
            except Exception as error:
                self._give_up(name, config, one_line(error))
                await self._pool.restart_stopped()

    def _give_up(self, name: str, config: ModelConfig, reason: str) -> None:
        self.catalog.states |= dict.fromkeys([name, *config.adapters], "failed")
        if config.required:
            raise SetupError(f"cannot serve {name}: {reason}") from None
        log.warning("cannot serve %s: %s", name, reason)

    async def _start(self, upstream: Upstream) -> None:
        await upstream.start()
        self.catalog.states[upstream.name] = "ready"

    async def _preview_decoders(self) -> dict[str, Json]:
        """A worker must know its number of decoders before it divides its cores and memory."""
        configs = self._config.models
        sources = {
            name: config.source
            for name, config in configs.items()
            if config.source and not config.has_own_runner and not is_voice(config.source)
        }
        found = await asyncio.gather(*(asyncio.to_thread(preview, s) for s in sources.values()))
        previews = zip(sources, found, strict=True)
        return {name: each for name, each in previews if generates(each, configs[name])}

    async def _load(self, name: str, config: ModelConfig) -> Loaded:
        if isinstance(self._pool, AttachedPool):
            return await self._pool.loaded(name)
        catalog, spec = self.catalog, await asyncio.to_thread(read, config)
        if spec:
            if config.adapters and spec.task != "generate":
                actual = catalog.traits[spec.task].description
                raise SetupError(f"adapters are only for text generators, and it is {actual}")
            catalog.kinds |= dict.fromkeys([name, *config.adapters], spec.task)
        return await self._pool.load(name, spec, config.model_dump_json(exclude_unset=True))

    async def _add(self, name: str, config: ModelConfig, loaded: Loaded) -> None:
        catalog, kind = self.catalog, loaded.spec.task
        catalog.kinds |= dict.fromkeys([name, *config.adapters], kind)
        [task] = [task for task in self._tasks if kind in task.kinds]
        backend = WorkerBackend(self._pool, name, loaded)
        model = await asyncio.to_thread(task.local, config, backend, loaded.tokenizer)
        adapters = [
            await asyncio.to_thread(model.with_adapter, each, catalog.configs[each])
            for each in config.adapters
        ]
        for each in (model, *adapters):
            catalog.models[each.name][kind], catalog.states[each.name] = each, "ready"
        log.info("%s is ready: %s %s", name, task.kinds[kind].description, model.describe())
        for each in adapters:
            log.info("%s is ready: an adapter of %s", each.name, name)
        if config.quantization and config.quantization != loaded.dtype:
            supported = "int8 is for decoders, and for encoders with no padding on a CPU with VNNI"
            log.warning("%s is not quantized: %s", name, supported)
        warnings = [*model.warnings(self._config.all_tiers)]
        warnings += [warning for each in adapters for warning in each.warnings(tiers={})]
        for warning in dict.fromkeys(warnings):
            log.warning("%s", warning)
