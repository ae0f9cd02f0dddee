"""How the flags of `headway serve` combine with the environment and the file."""

import ipaddress
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import typer

from headway.cli.shared import load_config
from headway.config import DEFAULT_MODEL, Config, ModelConfig, build_config
from headway.config.schema import ServerConfig
from headway.config.validation import Table
from headway.errors import SetupError

WORKER_KEYS = {"device", "threads", "lanes"}  # the batch limits are flags for the models
TEI_SERVER = {"host": "0.0.0.0", "port": 3000, "allow_anonymous": True, "cors_origins": ["*"]}
TEI_MODEL = {"normalize": True, "token_ids": "model", "default_pooling": "cls"}


def configure(context: typer.Context) -> Config:
    """A flag sets the configuration key of the same name."""
    # The file is validated alone first, so that any later error comes from the flags.
    path = context.params["config"]
    table = load_config(Path(path) if path else None).model_dump(exclude_unset=True)
    given = _given(context)
    table["server"] = _server(table.get("server", {}), given)
    table["models"] = _models(table.get("models", {}), given)
    workers = table.get("workers") or {"main": {}}
    table["workers"] = {name: keys | _only(WORKER_KEYS, given) for name, keys in workers.items()}
    try:
        return build_config(table)
    except SetupError as error:
        problem = str(error).splitlines()[0]
        raise typer.BadParameter(f"{problem} (from a flag or the environment)") from None


def _given(context: typer.Context) -> Table:
    def drop_variable(name: str) -> None:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "ENVIRONMENT":
            given.pop(name, None)

    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    # Kubernetes sets HEADWAY_PORT=tcp://… beside a service named headway, and HOSTNAME always.
    if "://" in given.get("port", ""):
        drop_variable("port")
        if os.environ.get("PORT", "").isdigit():
            given.setdefault("port", os.environ["PORT"])
    if "://" in given.get("metrics_port", ""):
        drop_variable("metrics_port")
    with suppress(ValueError):
        given.setdefault("host", str(ipaddress.ip_address(os.environ.get("HOSTNAME", ""))))
    if "sources" in given:
        drop_variable("model_id")
    given["sources"] = [*given.get("sources", ()), *_only({"model_id"}, given).values()]
    if len(given["sources"]) != 1:
        drop_variable("revision")
        drop_variable("served_model_name")
    for variable in ["HEADWAY_API_KEY", *(["API_KEY"] if given.get("tei") else [])]:
        if os.environ.get(variable) == "" and "api_key" not in given:  # a missing secret
            raise typer.BadParameter(f"{variable} is empty; unset it to serve without a key")
    if given.get("json_output"):
        given.setdefault("log_format", "json")
    if "pooling" in given:
        given["pooling"] = given["pooling"].replace("-", "_")
    return given


def _server(server: Table, given: Table) -> Table:
    keys = {f"{name}s": [key] for name, key in _only({"api_key", "admin_key"}, given).items()}
    defaults = TEI_SERVER if given.get("tei") else {}
    return defaults | server | _only(ServerConfig.model_fields, given) | keys


def _models(models: Table, given: Table) -> Table:
    sources = given["sources"] or ([] if models else [DEFAULT_MODEL])
    models = _named(sources, given) | models
    overrides = _only(ModelConfig.model_fields, given)
    if overrides.keys() & {"default_prompt", "default_prompt_name"}:
        overrides = {"default_prompt": None, "default_prompt_name": None} | overrides
    defaults = TEI_MODEL if given.get("tei") else {}
    models = {name: defaults | model | overrides for name, model in models.items()}
    for model in models.values() if given.get("tei") else ():
        if not model.get("default_prompt_name") and not model.get("default_prompt"):
            model["default_prompt"] = ""  # TEI does not read the checkpoint's default
        if len(models) == 1:  # TEI answers whatever model a request names
            model["aliases"] = [*model.get("aliases", ()), "*"]
    return models


def _named(sources: list[str], given: Table) -> Table:
    if not given.keys() & {"revision", "served_model_name"}:
        return {source: {"source": source} for source in sources}
    if len(sources) != 1:
        raise typer.BadParameter("--revision and --served-model-name need exactly one SOURCE")
    [source] = sources
    pinned = source
    if "revision" in given and not Path(source).is_dir():
        pinned = f"{source.partition('@')[0]}@{given['revision']}"
    return {given.get("served_model_name", source): {"source": pinned, "aliases": [source]}}


def _only(keys: Container[str], given: Table) -> Table:
    return {key: value for key, value in given.items() if key in keys}
