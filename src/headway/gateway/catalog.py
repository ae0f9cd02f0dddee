"""The served models: loading them, their state, and finding one by name."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from headway.checkpoints.encoder import EncoderSpec, Task, read_spec
from headway.checkpoints.hub import fetch
from headway.config import ModelConfig
from headway.errors import Cause, RequestError, SetupError, one_line, quoted
from headway.gateway.text import TextEncoder
from headway.scheduling import Tier
from headway.worker.client import WorkerClient
from headway.worker.messages import Load, Loaded

log = logging.getLogger(__name__)
State = Literal["loading", "ready", "failed"]

ANY_NAME = "*"  # as an alias
KINDS = {
    "embed": "a dense embedding model",
    "sparse": "a SPLADE model",
    "rerank": "a reranker",
    "classify": "a classifier",
}


@dataclass(frozen=True)
class Model:
    """A model that is ready."""

    name: str
    config: ModelConfig
    spec: EncoderSpec
    text: TextEncoder
    loaded: Loaded


class Catalog:
    def __init__(self, configs: Mapping[str, ModelConfig]) -> None:
        self.configs = configs
        self.states: dict[str, State] = dict.fromkeys(configs, "loading")
        self.created = int(time.time())
        self.names = {alias: name for name, c in configs.items() for alias in (name, *c.aliases)}
        self._ready: dict[str, Model] = {}
        self._tasks: dict[str, Task] = {}  # known once a checkpoint is read

    @property
    def healthy(self) -> bool:
        required = [name for name, config in self.configs.items() if config.required]
        return bool(self._ready) and all(name in self._ready for name in required)

    def resolve(self, asked: str) -> str:
        name = self.names.get(asked) or self.names.get(ANY_NAME)
        if name is None:
            message = f"There is no model {quoted(asked)}. Served here: {', '.join(self.configs)}."
            raise RequestError(Cause.UNKNOWN_MODEL, message, param="model")
        return name

    def find(self, asked: str | None, *tasks: Task) -> Model:
        """The model named, or else the one for the first of `tasks` that any can do."""
        name = self.resolve(asked) if asked else self._default(tasks)
        if tasks and self._tasks.get(name, tasks[0]) not in tasks:
            message = f"The model {name} is {KINDS[self._tasks[name]]}, not {KINDS[tasks[0]]}."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        if name not in self._ready:
            loading = self.states[name] == "loading"
            message = f"The model {name} {'is still loading' if loading else 'failed to load'}."
            raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=2000 if loading else None)
        return self._ready[name]

    async def load(self, worker: WorkerClient, tiers: Mapping[str, Tier]) -> None:
        """One at a time, so that none disturbs the measuring of another. Required ones first."""
        for name, config in sorted(self.configs.items(), key=lambda item: not item[1].required):
            log.info("loading %s", name)
            try:
                self._ready[name] = await self._load(name, config, worker)
            except Exception as error:
                self.states[name] = "failed"
                problem = f"cannot serve {name}: {one_line(error)}"
                if config.required:
                    raise SetupError(problem) from None
                log.warning("%s", problem)
            else:
                self.states[name] = "ready"
                _report(self._ready[name], tiers)
        if not self._ready:
            raise SetupError("no model could be loaded")

    async def _load(self, name: str, config: ModelConfig, worker: WorkerClient) -> Model:
        spec = None
        if config.source and not config.has_own_runner:
            folder = await asyncio.to_thread(
                fetch, config.source, with_code=config.trust_remote_code
            )
            spec = read_spec(folder, config)
            self._tasks[name] = spec.task
        loaded = await worker.load(lambda id_: Load(id_, name, spec, config.model_dump_json()))
        self._tasks[name] = loaded.spec.task
        text = await asyncio.to_thread(TextEncoder, loaded.spec, config, loaded.tokenizer)
        return Model(name, config, loaded.spec, text, structs.replace(loaded, tokenizer=None))

    def _default(self, tasks: Sequence[Task]) -> str:
        """A model that may yet turn out to fit counts, so that the answer never changes."""
        fitting = [name for name in self.configs if self._may_fit(name, tasks[:1])]
        if not fitting and len(tasks) > 1:
            return self._default(tasks[1:])
        if not fitting:
            raise RequestError(Cause.WRONG_MODEL, "No model here can serve this route.")
        chosen = [name for name in fitting if self.configs[name].default] or fitting
        unread = [name for name in chosen if name not in self._tasks and tasks]
        if len(chosen) > 1 and not unread:
            message = f"Name a model, or make just one of these the default: {', '.join(chosen)}."
            raise RequestError(Cause.INVALID, message, param="model")
        return (unread or chosen)[0]

    def _may_fit(self, name: str, tasks: Sequence[Task]) -> bool:
        if self.states[name] == "failed" and not self.configs[name].default:
            return False
        return not tasks or self._tasks.get(name, tasks[0]) in tasks


def _report(model: Model, tiers: Mapping[str, Tier]) -> None:
    plan, longest = model.loaded.plan, model.spec.max_length
    log.info(
        "%s is ready: %s (%s; %s), inputs of up to %d tokens, batches of %d in about %.0f ms",
        *(model.name, KINDS[model.spec.task], model.loaded.device, model.loaded.dtype),
        *(longest, plan.max_tokens, plan.full_batch_ms),
    )
    for tier in tiers.values():
        room_ms = tier.first_output_ms - tier.window_ms - plan.cost.fixed_ms
        if plan.cost.marginal_ms(longest, longest**2) > room_ms:
            log.warning(
                "on this device %s cannot meet the %s tier's %.0f ms for inputs over %d tokens",
                *(model.name, tier.name, tier.first_output_ms, plan.cost.tokens_within(room_ms)),
            )
