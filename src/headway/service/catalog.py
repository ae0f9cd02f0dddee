"""The served models: loading them, their state, and finding one by name."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Literal

from headway.backends.upstream.backend import Upstream
from headway.backends.workers.pool import WorkerPool
from headway.checkpoints.decoder import check_supported, generates
from headway.checkpoints.encoder import Json, ModelKind
from headway.checkpoints.hub import preview
from headway.checkpoints.spec import read
from headway.checkpoints.voice import is_voice
from headway.config import Config, ModelConfig, RuleConfig
from headway.errors import Cause, RequestError, SetupError, one_line, quoted
from headway.service.models import KINDS, Generator, Model, Ready, Speaker, report, with_text
from headway.store.tenants import Caller

log = logging.getLogger(__name__)
State = Literal["loading", "ready", "failed"]

ANY_NAME = "*"  # as an alias


class Catalog:
    def __init__(self, config: Config) -> None:
        self.configs = configs = config.models
        self.upstreams = {name: Upstream(name, c) for name, c in configs.items() if c.upstream}
        # Whether a request simply goes to the model that it names.
        self.is_plain = not config.routes and not any(
            each.upstream or each.fallback or each.cache for each in configs.values()
        )
        self.states: dict[str, State] = dict.fromkeys(configs, "loading")
        self.created = int(time.time())
        self.names = {alias: name for name, c in configs.items() for alias in (name, *c.aliases)}
        self.routes: Mapping[str, list[RuleConfig]] = config.routes
        self._ready: dict[str, Ready] = {}
        self.tasks: dict[str, ModelKind] = {}  # known once a checkpoint is read

    @property
    def is_loaded(self) -> bool:
        ready = {name for name, state in self.states.items() if state == "ready"}
        required = {name for name, config in self.configs.items() if config.required}
        return bool(ready) and required <= ready

    @property
    def speakers(self) -> list[Speaker]:
        return [model for model in map(self._ready.get, self.configs) if isinstance(model, Speaker)]

    @property
    def text_models(self) -> list[Model | Generator]:
        return [model for model in self._ready.values() if not isinstance(model, Speaker)]

    @property
    def lanes(self) -> int:
        return max((model.loaded.lanes for model in self._ready.values()), default=1)

    def seen_by(self, caller: Caller) -> "Catalog":
        """The other models do not exist, nor do the rules that lead to them."""
        allowed, tenant = caller.config.models, caller.tenant.name
        if allowed is None and not self.routes:
            return self
        seen = copy(self)
        names = {self.names.get(alias) for alias in (self.names if allowed is None else allowed)}
        seen.configs = {name: config for name, config in self.configs.items() if name in names}
        seen.names = {alias: name for alias, name in self.names.items() if name in names}
        routes = {
            name: [r for r in rules if r.model in seen.names and tenant in (r.tenants or [tenant])]
            for name, rules in self.routes.items()
        }
        seen.routes = {name: rules for name, rules in routes.items() if rules}
        return seen

    def resolve(self, asked: str) -> str:
        """The name of a model, or of a route."""
        name = asked if asked in self.routes else self.names.get(asked) or self.names.get(ANY_NAME)
        if name is None:
            served = ", ".join([*self.configs, *self.routes])
            message = f"There is no model {quoted(asked)}. Served here: {served}."
            raise RequestError(Cause.UNKNOWN_MODEL, message, param="model")
        return name

    def task_of(self, name: str) -> ModelKind | None:
        return self.upstreams[name].task if name in self.upstreams else self.tasks.get(name)

    def can_do(self, name: str, tasks: Sequence[ModelKind]) -> bool:
        """As far as is known."""
        task = self.task_of(name)
        return task is None or (task in tasks if tasks else task not in ("generate", "speak"))

    def choose(self, asked: str | None, tasks: Sequence[ModelKind]) -> str:
        """The model named, or else the one for the first of `tasks` that any can do."""
        name = self.resolve(asked) if asked else self._default(tasks)
        if (task := self.task_of(name)) and not self.can_do(name, tasks):
            wanted = KINDS[tasks[0]] if tasks else "an encoder"
            message = f"The model {name} is {KINDS[task]}, not {wanted}."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        return name

    def find(self, asked: str | None, *tasks: ModelKind) -> Model:
        """One that runs here. With no `tasks`, any encoder will do."""
        model = self._find(asked, tasks)
        assert isinstance(model, Model)
        return model

    def find_generator(self, asked: str | None) -> Generator:
        model = self._find(asked, ["generate"])
        assert isinstance(model, Generator)
        return model

    def find_speaker(self, asked: str | None) -> Speaker:
        model = self._find(asked, ["speak"])
        assert isinstance(model, Speaker)
        return model

    def _find(self, asked: str | None, tasks: Sequence[ModelKind]) -> Ready:
        name = self.choose(asked, tasks)
        if name in self.upstreams or name in self.routes:
            kind = "a route" if name in self.routes else "served by an upstream"
            message = f"{name} is {kind}, and this needs a model that runs here."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        if name not in self._ready:
            loading = self.states[name] == "loading"
            message = f"The model {name} {'is still loading' if loading else 'failed to load'}."
            raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=2000 if loading else None)
        return self._ready[name]

    async def load(self, pool: WorkerPool, whole: Config) -> None:
        await asyncio.gather(*map(self._reach, self.upstreams.values()))
        await self._load_own(pool, whole)
        if "ready" not in self.states.values():
            raise SetupError("no model could be loaded")

    async def _reach(self, upstream: Upstream) -> None:
        await upstream.start()
        self.states[upstream.name] = "ready"

    async def _load_own(self, pool: WorkerPool, whole: Config) -> None:
        """One at a time, so that none disturbs the measuring of another. Required ones first."""
        tiers, previews = whole.all_tiers, await self._preview_decoders()
        own = {name: config for name, config in self.configs.items() if not config.upstream}
        pool.set_up(previews)
        for name, config in sorted(own.items(), key=lambda item: not item[1].required):
            log.info("loading %s", name)
            try:
                if name in previews:  # before gigabytes are downloaded for nothing
                    check_supported(previews[name], config)
                self._ready[name] = await self._load(name, config, pool)
            except Exception as error:
                self.states[name] = "failed"
                problem = f"cannot serve {name}: {one_line(error)}"
                if config.required:
                    raise SetupError(problem) from None
                log.warning("%s", problem)
            else:
                self.states[name] = "ready"
                report(self._ready[name], tiers)

    async def _preview_decoders(self) -> dict[str, Json]:
        """The worker divides its cores and memory by how many there are, so it must know first."""
        sources = {
            name: config.source
            for name, config in self.configs.items()
            if config.source and not config.has_own_runner and not is_voice(config.source)
        }
        found = await asyncio.gather(*(asyncio.to_thread(preview, s) for s in sources.values()))
        previews = zip(sources, found, strict=True)
        return {name: each for name, each in previews if generates(each, self.configs[name])}

    async def _load(self, name: str, config: ModelConfig, pool: WorkerPool) -> Ready:
        spec = await asyncio.to_thread(read, config)
        if spec:
            self.tasks[name] = spec.task
        loaded = await pool.load(name, spec, config.model_dump_json(exclude_unset=True))
        self.tasks[name] = loaded.spec.task
        return await asyncio.to_thread(with_text, name, config, loaded)

    def _default(self, tasks: Sequence[ModelKind]) -> str:
        """A model that may yet turn out to fit counts, so that the answer never changes."""
        fitting = [name for name in self.configs if self._may_fit(name, tasks[:1])]
        if not fitting and len(tasks) > 1:
            return self._default(tasks[1:])
        # An upstream that names no task is a last resort.
        fitting = [n for n in fitting if n not in self.upstreams or self.task_of(n)] or fitting
        if not fitting:
            raise RequestError(Cause.WRONG_MODEL, "No model here can serve this route.")
        chosen = [name for name in fitting if self.configs[name].default] or fitting
        unread = [
            name for name in chosen if tasks and not (name in self.tasks or name in self.upstreams)
        ]
        if len(chosen) > 1 and not unread:
            message = f"Name a model, or make just one of these the default: {', '.join(chosen)}."
            raise RequestError(Cause.INVALID, message, param="model")
        return (unread or chosen)[0]

    def _may_fit(self, name: str, tasks: Sequence[ModelKind]) -> bool:
        if self.states[name] == "failed" and not self.configs[name].default:
            return False
        return self.can_do(name, tasks)
