"""The front process from start to stop."""

import asyncio
import errno
import gc
import json
import shlex
import signal
import socket
from contextlib import suppress
from ipaddress import ip_address

import uvicorn

from headway.api.app import create_app
from headway.config import Config
from headway.errors import SetupError
from headway.gateway import voices
from headway.gateway.gateway import Gateway
from headway.worker.client import WorkerClient

BACKLOG = 4096
KEEP_ALIVE_S = 75  # longer than load balancers' usual 60, so that they are the ones to close
EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "sparse": ("/embed_sparse", {"inputs": "Hello"}),
    "rerank": ("/rerank", {"query": "Who purrs?", "texts": ["Dogs bark.", "Cats purr."]}),
    "classify": ("/predict", {"inputs": "I love this"}),
    "generate": ("/v1/completions", {"prompt": "Once upon a time", "max_tokens": 30}),
    "speak": ("/v1/audio/speech -o hello.mp3", {"input": "Hello, and welcome."}),
}


async def serve(config: Config) -> None:
    """Answers probes at once, loads the models, and serves until a signal asks it to stop."""
    _check_exposure(config)
    listener = _listen(config.server.host, config.server.port)
    worker = await WorkerClient.start()
    gateway = Gateway(config, worker)
    http = _http_server(gateway)
    serving = asyncio.create_task(http.serve([listener]))
    running = asyncio.create_task(_load_and_watch(gateway, listener))
    try:
        await asyncio.wait([serving, running], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
    finally:
        running.cancel()
        http.should_exit = True
        await serving
        await worker.stop()


async def _load_and_watch(gateway: Gateway, listener: socket.socket) -> None:
    await gateway.catalog.load(gateway.worker, gateway.config)
    voices.check(gateway.catalog)
    gc.freeze()  # or every full collection walks all that start-up made
    print(_greeting(gateway, listener), flush=True)
    await asyncio.wait([gateway.worker.listening])
    raise SetupError(f"the worker process stopped with status {await gateway.worker.stop()}")


def _http_server(gateway: Gateway) -> uvicorn.Server:
    settings = uvicorn.Config(
        create_app(gateway),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=gateway.config.server.drain_timeout_s,
    )
    server = uvicorn.Server(settings)
    # Having drained, uvicorn raises the signal again, which would otherwise kill the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    return server


def _check_exposure(config: Config) -> None:
    host = config.server.host
    if config.tenants or config.server.api_keys or config.server.allow_anonymous:
        return
    with suppress(ValueError):
        if host == "localhost" or ip_address(host).is_loopback:
            return
    raise SetupError(
        f"anyone who reaches {host} could call it: set keys, or pass --allow-anonymous"
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use; choose another with --port") from None
        raise SetupError(f"cannot listen on {host} port {port}: {error}") from None


def _greeting(gateway: Gateway, listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    local = f"localhost:{port}" if host in ("0.0.0.0", "::") else address
    names = [name for name, state in gateway.catalog.states.items() if state == "ready"]
    path, example = EXAMPLES[gateway.catalog.tasks[names[0]]]
    key = ' -H "Authorization: Bearer $KEY"' if gateway.tenants.need_keys else ""
    body = shlex.quote(json.dumps({"model": names[0], **example}))
    return (
        f"Headway is ready at http://{address}\n"
        f"Try: curl http://{local}{path}{key} -H 'Content-Type: application/json' -d {body}"
    )
