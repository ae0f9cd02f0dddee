"""`headway serve`: its flags, and how they combine with the environment and the file."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headway.errors import SetupError

if TYPE_CHECKING:
    from headway.config import Config

# Flags that are named as the key that they set, by the section that it is in.
SERVER_KEYS = ("host", "port", "state_dir", "max_body_bytes", "max_inputs")
MODEL_KEYS = (
    *("max_batch_tokens", "max_batch_size", "dtype", "normalize", "token_ids"),
    *("default_prompt", "default_prompt_name"),
)
WORKER_KEYS = ("device", "threads", "lanes")


def flag(*names: str, help: str, **more: Any) -> Any:
    """An option that can also be given as HEADWAY_<FLAG>, under any of its names."""
    plain = [name.partition("/")[0].removeprefix("--") for name in names]
    variables = [f"HEADWAY_{name.upper().replace('-', '_')}" for name in plain]
    return typer.Option(*names, envvar=variables, show_envvar=False, help=help, **more)


Text = str | None
Number = int | None


def serve(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="A Hugging Face id, id@revision, or a folder."),
    ] = None,
    config: Annotated[Path | None, flag("--config", help="A TOML configuration.")] = None,
    host: Annotated[Text, flag("--host", help="Default: 127.0.0.1.")] = None,
    port: Annotated[Text, flag("--port", metavar="<int>", help="Default: 8000.")] = None,
    api_key: Annotated[Text, flag("--api-key", help="Ask every request for this key.")] = None,
    state_dir: Annotated[Path | None, flag("--state-dir", help="Where costs are kept.")] = None,
    max_body_bytes: Annotated[Number, flag("--max-body-bytes", help="Default: 16 MiB.")] = None,
    max_inputs: Annotated[Number, flag("--max-inputs", help="In a request. Default: 2048.")] = None,
    model_id: Annotated[Text, flag("--model-id", "--model", help="A SOURCE.")] = None,
    revision: Annotated[Text, flag("--revision", help="Of the one SOURCE.")] = None,
    served_model_name: Annotated[
        Text, flag("--served-model-name", help="Another name for the one SOURCE.")
    ] = None,
    max_batch_tokens: Annotated[
        Number,
        flag("--max-batch-tokens", "--max-num-batched-tokens", help="Default: by measured cost."),
    ] = None,
    max_batch_size: Annotated[
        Number, flag("--max-batch-size", "--max-num-seqs", help="Inputs a batch. Default: 256.")
    ] = None,
    dtype: Annotated[Text, flag("--dtype", help="auto, float32, float16 or bfloat16.")] = None,
    normalize: Annotated[
        bool | None,
        flag("--normalize/--no-normalize", help="On /v1/embeddings. Default: as the model says."),
    ] = None,
    token_ids: Annotated[
        Text, flag("--token-ids", help="The vocabulary of id inputs: model, cl100k_base, ...")
    ] = None,
    default_prompt: Annotated[Text, flag("--default-prompt", help="Put before each text.")] = None,
    default_prompt_name: Annotated[
        Text, flag("--default-prompt-name", help="The same, from the checkpoint's prompts.")
    ] = None,
    device: Annotated[Text, flag("--device", help="auto, cpu, cuda or cuda:N.")] = None,
    threads: Annotated[Number, flag("--threads", help="Default: the usable cores.")] = None,
    lanes: Annotated[Number, flag("--lanes", help="Batches that run at once.")] = None,
) -> None:
    """Serve models. With no SOURCE and no configuration: all-MiniLM-L6-v2.

    Each flag can also be given as HEADWAY_<FLAG>. A flag beats the environment, which beats the
    file. A flag for models applies to every model.
    """
    _run(_configure(_given(context)))


def _given(context: typer.Context) -> dict[str, Any]:
    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    # Kubernetes sets HEADWAY_PORT=tcp://… in every pod beside a service named headway.
    if "://" in given.get("port", "") and _is_from_environment(context, "port"):
        del given["port"]
    if "sources" in given and _is_from_environment(context, "model_id"):
        given.pop("model_id", None)
    return given


def _is_from_environment(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "ENVIRONMENT"


def _configure(given: dict[str, Any]) -> "Config":
    from headway.config import DEFAULT_MODEL, build_config, read_config

    def settings(keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: given[key] for key in keys if key in given}

    # The file is checked alone first, so that what is wrong after that is the flags' fault.
    table = build_config(
        read_config(Path(given["config"])) if "config" in given else {}
    ).model_dump()
    table["server"] |= settings(SERVER_KEYS)
    if "api_key" in given:
        table["server"]["api_keys"] = [given["api_key"]]
    sources = [*given.get("sources", ()), *settings(("model_id",)).values()]
    if not sources and not table["models"]:
        sources = [DEFAULT_MODEL]
    table["models"] = _named_models(sources, given) | table["models"]
    for model in table["models"].values():
        if given.keys() & {"default_prompt", "default_prompt_name"}:
            model |= {"default_prompt": None, "default_prompt_name": None}
        model |= settings(MODEL_KEYS)
    table["workers"] = table["workers"] or {"main": {}}
    for worker in table["workers"].values():
        worker |= settings(WORKER_KEYS)
    try:
        return build_config(table)
    except SetupError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None


def _named_models(sources: list[str], given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if not given.keys() & {"revision", "served_model_name"}:
        return {source: {"source": source} for source in sources}
    if len(sources) != 1:
        raise typer.BadParameter("--revision and --served-model-name need exactly one SOURCE")
    [source] = sources
    pinned = source
    if "revision" in given and not Path(source).is_dir():
        pinned = f"{source.partition('@')[0]}@{given['revision']}"
    return {given.get("served_model_name", source): {"source": pinned, "aliases": [source]}}


def _run(config: "Config") -> None:
    import asyncio

    import uvloop

    from headway.server import serve

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(serve(config))
    # A download cannot be interrupted, and an ordinary exit would wait for it.
    sys.stdout.flush()
    os._exit(0)
