"""The served models, and how a request's model is found by its name or by default."""

import time
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Literal

from headway.backends.upstream.backend import Upstream
from headway.checkpoints.encoder import ModelKind
from headway.config import Config, RuleConfig
from headway.errors import Cause, RequestError, quoted
from headway.service.model import KindTraits, LocalModel, Model
from headway.store.tenants import Caller

LoadState = Literal["loading", "ready", "failed"]

ANY_NAME = "*"  # as an alias


class Catalog:
    def __init__(self, config: Config, traits: Mapping[ModelKind, KindTraits]) -> None:
        self.configs = configs = config.served_models
        self.bases = config.bases  # of adapters
        self.routes: Mapping[str, list[RuleConfig]] = config.routes
        self.traits = traits
        self.names = {alias: name for name, c in configs.items() for alias in (name, *c.aliases)}
        self.states: dict[str, LoadState] = dict.fromkeys(configs, "loading")
        self.created = int(time.time())
        self.upstreams = {name: Upstream(name, c) for name, c in configs.items() if c.upstream}
        self.kinds: dict[str, ModelKind] = {}  # of local models, once their checkpoints are read
        # An upstream may do anything, so it has a model for every kind that can be relayed.
        self.models: dict[str, dict[ModelKind, Model]] = {name: {} for name in configs}

    @property
    def is_loaded(self) -> bool:
        ready = {name for name, state in self.states.items() if state == "ready"}
        required = {name for name, config in self.configs.items() if config.required}
        return bool(ready) and required <= ready

    @property
    def local_models(self) -> list[LocalModel]:
        """Those that workers have loaded, and so not the adapters on them."""
        models = (model for name in self.configs for model in self.models[name].values())
        return [model for model in models if isinstance(model, LocalModel) and not model.base]

    def seen_by(self, caller: Caller) -> "Catalog":
        """A view without the models that the tenant may not use, or the rules that lead to them."""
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
        """The name of a model or a route, from that name or an alias."""
        name = asked if asked in self.routes else self.names.get(asked) or self.names.get(ANY_NAME)
        if name is None:
            served = ", ".join([*self.configs, *self.routes])
            message = f"There is no model {quoted(asked)}. Served here: {served}."
            raise RequestError(Cause.UNKNOWN_MODEL, message, param="model")
        return name

    def kind_of(self, name: str) -> ModelKind | None:
        return self.upstreams[name].kind if name in self.upstreams else self.kinds.get(name)

    def may_be(self, name: str, kinds: Sequence[ModelKind]) -> bool:
        """True also while the model's kind is unknown."""
        return self.kind_of(name) in (None, *kinds)

    def choose(self, asked: str | None, kinds: Sequence[ModelKind]) -> str:
        """The model that is named, or else the default of the first kind that is served."""
        if asked:
            return self._checked(self.resolve(asked), kinds, self.traits[kinds[0]].description)
        fitting = next(filter(None, (self._fitting([kind]) for kind in kinds)), [])
        # A model that is still unread may turn out to fit. It wins, so the default never changes.
        unread = [name for name in fitting if not (name in self.kinds or name in self.upstreams)]
        return unread[0] if unread else _only(fitting)

    def choose_any(self, asked: str | None, kinds: Sequence[ModelKind], description: str) -> str:
        """As `choose`, with no kind preferred to another."""
        if asked:
            return self._checked(self.resolve(asked), kinds, description)
        return _only(self._fitting(kinds))

    def get(self, name: str, kinds: Sequence[ModelKind], *, is_local: bool = False) -> Model:
        if is_local and (name in self.upstreams or name in self.routes):
            what = "a route" if name in self.routes else "served by an upstream"
            message = f"{name} is {what}, and this needs a model that runs here."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        if model := next(filter(None, map(self.models[name].get, kinds)), None):
            return model
        self._checked(name, kinds, self.traits[kinds[0]].description)
        is_loading = self.states[name] == "loading"
        message = f"The model {name} {'is still loading' if is_loading else 'failed to load'}."
        raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=2000 if is_loading else None)

    def _checked(self, name: str, kinds: Sequence[ModelKind], wanted: str) -> str:
        if (kind := self.kind_of(name)) and kind not in kinds:
            message = f"The model {name} is {self.traits[kind].description}, not {wanted}."
            raise RequestError(Cause.WRONG_MODEL, message, param="model")
        return name

    def _fitting(self, kinds: Sequence[ModelKind]) -> list[str]:
        """The candidates for the default. An upstream of unknown kind is a last resort."""
        fitting = [
            name
            for name, config in self.configs.items()
            if (config.default or self.states[name] != "failed") and self.may_be(name, kinds)
        ]
        fitting = [n for n in fitting if n not in self.upstreams or self.kind_of(n)] or fitting
        defaults = [name for name in fitting if self.configs[name].default]
        return defaults or [name for name in fitting if self.bases.get(name) not in fitting]


def _only(names: list[str]) -> str:
    if not names:
        raise RequestError(Cause.WRONG_MODEL, "No model here can serve this route.")
    if len(names) > 1:
        message = f"Name a model, or make just one of these the default: {', '.join(names)}."
        raise RequestError(Cause.INVALID, message, param="model")
    return names[0]
