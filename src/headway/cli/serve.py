"""`headway serve` and its flags."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from headway.cli import flags
from headway.cli.flags import flag
from headway.interpreter import frozen_gc
from headway.logs import log_as

if TYPE_CHECKING:
    from headway.config import Config

Text = str | None
Number = int | None
Switch = bool | None


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, flags.translate_tei_arguments(args))


def serve(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="A Hugging Face id, id@revision, or a folder."),
    ] = None,
    config: Annotated[Path | None, flag("--config", help="A TOML configuration.")] = None,
    tei: Annotated[Switch, flag("--tei", help="Use TEI's defaults where they differ.")] = None,
    host: Annotated[Text, flag("--host", "--hostname", help="Default: 127.0.0.1.")] = None,
    port: Annotated[Text, flag("--port", "-p", metavar="<int>", help="Default: 8000.")] = None,
    api_key: Annotated[Text, flag("--api-key", help="Require this key on every request.")] = None,
    admin_key: Annotated[
        Text, flag("--admin-key", help="The key for /admin, /metrics and /dashboard.")
    ] = None,
    allow_anonymous: Annotated[
        Switch, flag("--allow-anonymous", help="Listen beyond loopback with no keys.")
    ] = None,
    cors_origins: Annotated[
        list[str] | None, flag("--cors-allow-origin", help="Allow CORS requests from this origin.")
    ] = None,
    state_dir: Annotated[Path | None, flag("--state-dir", help="Stores batches and usage.")] = None,
    metrics_port: Annotated[
        Text,
        flag("--metrics-port", "--prometheus-port", metavar="<int>", help="Open /metrics, no key."),
    ] = None,
    request_log: Annotated[
        Path | None, flag("--request-log", help="A file for each request's sizes and timings.")
    ] = None,
    log_format: Annotated[Text, flag("--log-format", help="text (the default) or json.")] = None,
    json_output: Annotated[Switch, flag("--json-output", help="As --log-format json.")] = None,
    otlp_endpoint: Annotated[
        Text, flag("--otlp-endpoint", help="Send traces to this OTLP/HTTP endpoint.")
    ] = None,
    otlp_service_name: Annotated[
        Text, flag("--otlp-service-name", help="Default: headway.")
    ] = None,
    max_body_bytes: Annotated[
        Number, flag("--max-body-bytes", "--payload-limit", help="Default: 16 MiB.")
    ] = None,
    max_inputs: Annotated[
        Number, flag("--max-inputs", "--max-client-batch-size", help="Per request. Default: 2048.")
    ] = None,
    model_id: Annotated[Text, flag("--model-id", "--model", help="A SOURCE.")] = None,
    revision: Annotated[Text, flag("--revision", help="The revision of a single SOURCE.")] = None,
    served_model_name: Annotated[
        Text, flag("--served-model-name", help="The name under which to serve a single SOURCE.")
    ] = None,
    max_batch_tokens: Annotated[
        Number,
        flag("--max-batch-tokens", "--max-num-batched-tokens", help="Default: by measured cost."),
    ] = None,
    max_batch_size: Annotated[
        Number,
        flag("--max-batch-size", "--max-num-seqs", "--max-batch-requests", help="Default: 256."),
    ] = None,
    max_context_tokens: Annotated[
        Number, flag("--max-context-tokens", "--max-model-len", help="Default: the checkpoint's.")
    ] = None,
    truncate: Annotated[
        Text, flag("--auto-truncate", metavar="[true|false]", help="Default: true.")
    ] = None,
    dtype: Annotated[Text, flag("--dtype", help="auto, float32, float16 or bfloat16.")] = None,
    quantization: Annotated[Text, flag("--quantization", help="int8.")] = None,
    kv_cache_tokens: Annotated[
        Number, flag("--kv-cache-tokens", help="Default: from the free memory.")
    ] = None,
    prefix_cache: Annotated[
        Text, flag("--prefix-cache", help="tenant (the default), shared or off.")
    ] = None,
    pooling: Annotated[
        Text, flag("--pooling", help="mean, cls, max, last-token or splade.")
    ] = None,
    dense_path: Annotated[Text, flag("--dense-path", help="Another Dense module's folder.")] = None,
    normalize: Annotated[
        Switch,
        flag("--normalize/--no-normalize", help="On /v1/embeddings. Default: as the model says."),
    ] = None,
    token_ids: Annotated[
        Text, flag("--token-ids", help="The vocabulary of id inputs: model, cl100k_base, ...")
    ] = None,
    default_prompt: Annotated[Text, flag("--default-prompt", help="Put before each text.")] = None,
    default_prompt_name: Annotated[
        Text, flag("--default-prompt-name", help="Use this prompt of the checkpoint by default.")
    ] = None,
    runner: Annotated[Text, flag("--runner", help="transformers, or package.module:Class.")] = None,
    trust_remote_code: Annotated[
        Switch, flag("--trust-remote-code", help="Run the code that comes with a checkpoint.")
    ] = None,
    hf_token: Annotated[Text, flag("--hf-token", "--hf-api-token", help="As HF_TOKEN.")] = None,
    hub_cache: Annotated[Text, flag("--huggingface-hub-cache", help="As HF_HUB_CACHE.")] = None,
    device: Annotated[Text, flag("--device", help="auto, cpu, cuda or cuda:N.")] = None,
    threads: Annotated[Number, flag("--threads", help="Default: the usable cores.")] = None,
    lanes: Annotated[Number, flag("--lanes", help="Batches that run at once.")] = None,
) -> None:
    """Serve models. With no SOURCE and no configuration: all-MiniLM-L6-v2.

    Each flag can also be given as HEADWAY_<FLAG>, and TEI's under TEI's variables. Flags override
    the environment, which overrides the file. A model flag applies to every model.
    """
    # huggingface_hub reads these as it is imported, here and in the worker.
    for variable, value in {"HF_TOKEN": hf_token, "HF_HUB_CACHE": hub_cache}.items():
        if value:
            os.environ[variable] = value
    _run(config, lambda: flags.configure(context))


def _run(file: Path | None, read: Callable[[], "Config"]) -> None:
    config = read()
    log_as(config.server.log_format)
    if config.server.log_format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    with frozen_gc():
        import asyncio

        import uvloop

        from headway.server import serve

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(serve(config, file, read))
    # A download cannot be interrupted, and an ordinary exit would wait for it.
    sys.stdout.flush()
    os._exit(0)
