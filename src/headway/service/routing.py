"""Which models may answer a request, in the order of trying."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from headway.checkpoints.encoder import ModelKind
from headway.errors import Cause, RequestError, SetupError
from headway.scheduling import Tier
from headway.service.catalog import Catalog

GIVE_VECTORS = ("embed", "sparse")


def follow(
    catalog: Catalog, route: str, tasks: Sequence[ModelKind], tier: Tier, tokens: int
) -> str:
    """The model of a route's first rule that holds. `catalog` is as the tenant sees it."""
    rules = [r for r in catalog.routes[route] if catalog.can_do(catalog.names[r.model], tasks)]
    models = [catalog.names[rule.model] for rule in rules]
    if not rules:
        message = f"No model of the route {route} can serve this request."
        raise RequestError(Cause.WRONG_MODEL, message, param="model")
    if tasks[0] in GIVE_VECTORS and not all(_are_alike(catalog, models[0], m) for m in models):
        message = f"The route {route} could give vectors from models of more than one vector_space."
        raise RequestError(Cause.WRONG_MODEL, message, param="model")
    for rule, model in zip(rules, models, strict=True):
        if tier.name in (rule.tiers or [tier.name]) and tokens <= (rule.max_input_tokens or inf):
            return model
    message = f"The route {route} has no rule for about {tokens:,} tokens in the {tier.name} tier."
    raise RequestError(Cause.INVALID, message, param="model")


def fallbacks(catalog: Catalog, model: str, tasks: Sequence[ModelKind]) -> list[str]:
    """Its own alone: those of its fallbacks are not followed."""
    allowed = filter(None, map(catalog.names.get, catalog.configs[model].fallback))
    return [
        other
        for other in dict.fromkeys(allowed)
        if catalog.can_do(other, tasks)
        and (tasks[0] not in GIVE_VECTORS or _are_alike(catalog, model, other))
    ]


def impatient(tier: Tier) -> Tier:
    """With somewhere else to go, a request waits no longer than its target."""
    limit_ms = max(tier.first_output_ms, 2 * tier.window_ms)
    return replace(tier, max_queue_ms=limit_ms) if limit_ms < (tier.max_queue_ms or inf) else tier


def check(catalog: Catalog) -> None:
    """What can only be told once the models' tasks are known."""
    for name, config in catalog.configs.items():
        task, cache = catalog.task_of(name), config.cache
        for other in map(catalog.names.__getitem__, config.fallback):
            if task and not catalog.can_do(other, [task]):
                raise SetupError(f"models.{name}.fallback: {other} is another kind of model")
            gives_vectors = (task or catalog.task_of(other)) in GIVE_VECTORS
            if gives_vectors and not _are_alike(catalog, name, other):
                problem = f"if {other} gives the same vectors, name one vector_space on both"
                raise SetupError(f"models.{name}.fallback: {problem}")
        if cache and task in ("rerank", "classify"):
            raise SetupError(f"models.{name}.cache: only embeddings, speech and chat are cached")
        if cache and task and (task == "generate") != bool(cache.embed_with):
            problem = "embed_with and threshold are needed for chat, and for nothing else"
            raise SetupError(f"models.{name}.cache: {problem}")
        judge = catalog.names[cache.embed_with] if cache and cache.embed_with else None
        if judge and not catalog.can_do(judge, ["embed"]):
            raise SetupError(f"models.{name}.cache.embed_with: {judge} is no embedding model")


def _are_alike(catalog: Catalog, one: str, other: str) -> bool:
    space = catalog.configs[one].vector_space
    return one == other or (space is not None and space == catalog.configs[other].vector_space)
