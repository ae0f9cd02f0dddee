"""The served models: loading them, their state, and finding one by name."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from headway.checkpoints.encoder import EncoderSpec, read_spec
from headway.checkpoints.hub import fetch
from headway.config import ModelConfig
from headway.errors import Cause, RequestError, SetupError, one_line, quoted
from headway.gateway.text import TextEncoder
from headway.scheduling import Tier
from headway.worker.client import WorkerClient
from headway.worker.messages import Load, Loaded

log = logging.getLogger(__name__)
State = Literal["loading", "ready", "failed"]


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

    @property
    def healthy(self) -> bool:
        required = [name for name, config in self.configs.items() if config.required]
        return bool(self._ready) and all(name in self._ready for name in required)

    def resolve(self, asked: str) -> str:
        if asked not in self.names:
            message = f"There is no model {quoted(asked)}. Served here: {', '.join(self.configs)}."
            raise RequestError(Cause.UNKNOWN_MODEL, message, param="model")
        return self.names[asked]

    def find(self, asked: str | None) -> Model:
        name = self.resolve(asked) if asked else self._default()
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
                self._ready[name] = await _load(name, config, worker)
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

    def _default(self) -> str:
        names = list(self.configs)
        if len(names) > 1:
            names = [name for name in names if self.configs[name].default]
        if len(names) != 1:
            message = f"Name a model, or make one the default: {', '.join(self.configs)}."
            raise RequestError(Cause.INVALID, message, param="model")
        return names[0]


async def _load(name: str, config: ModelConfig, worker: WorkerClient) -> Model:
    spec = await asyncio.to_thread(lambda: read_spec(fetch(config.source)))
    text = await asyncio.to_thread(TextEncoder, spec, config)
    loaded = await worker.load(lambda number: Load(number, name, spec, config.model_dump_json()))
    return Model(name, config, spec, text, loaded)


def _report(model: Model, tiers: Mapping[str, Tier]) -> None:
    plan, longest = model.loaded.plan, model.spec.max_length
    log.info(
        "%s is ready (%s; %s): inputs of up to %d tokens, batches of %d tokens in about %.0f ms",
        *(model.name, model.loaded.device, model.loaded.dtype),
        *(longest, plan.max_tokens, plan.full_batch_ms),
    )
    for tier in tiers.values():
        room_ms = tier.first_output_ms - tier.window_ms - plan.cost.fixed_ms
        if plan.cost.marginal_ms(longest, longest**2) > room_ms:
            log.warning(
                "on this device %s cannot meet the %s tier's %.0f ms for inputs over %d tokens",
                *(model.name, tier.name, tier.first_output_ms, plan.cost.tokens_within(room_ms)),
            )
