"""Measuring a cost profile on this machine.

It starts a real server on loopback and sends it batches of many shapes, and then traffic like the
trace's, so that the profile holds everything that a request will pay for.
"""

import logging
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.resources import files
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any

import aiohttp
import tomli_w
import uvloop
from msgspec import structs

from headway.config import Config
from headway.errors import SetupError
from headway.telemetry.profile import ModelProfile, Profile, decode_profile
from headway.tools.bench import traffic
from headway.tools.bench.driving import Server, connected
from headway.tools.outcomes import summarize
from headway.tools.traces.requests import Request, Trace

log = logging.getLogger(__name__)

STAGE_S, STOP_WAIT_S = 1.5, 10
LONGEST, LONGEST_ANSWER, MOST_INPUTS = 2048, 64, 32
DEVICE_KEYS = {"device", "threads", "lanes"}
CLIENTS, BUSY, BUSY_S = 16, 0.85, 10


def example_profile() -> Profile:
    return decode_profile(files(__package__).joinpath("example.json").read_bytes(), "the example")


def measure(config: Config, environment: Mapping[str, str], trace: Trace) -> Profile:
    key = secrets.token_hex(16)
    with _server(config, key, environment) as url:
        for name, model in uvloop.run(_export(url, key)).models.items():
            log.info("measuring %s", name)
            task = "generate" if model.generates else "embed"
            try:
                uvloop.run(
                    _exercise(Server(url, [name], task, key), model, _like(trace, task, model))
                )
            except SetupError:  # a reranker, or a decoder with no chat template
                log.info("%s is costed from its start-up measurements alone", name)
        return uvloop.run(_export(url, key))


def _like(trace: Trace, task: str, model: ModelProfile) -> list[Request]:
    """Some of the trace's requests, cut to what is quick to measure."""
    own, most = (
        [each for each in trace.requests if each.task == task],
        min(model.max_length, LONGEST),
    )
    longest = most // 2 if model.generates else most
    return [
        Request(
            0,
            tuple(min(n, longest) for n in each.lengths[: 1 if model.generates else MOST_INPUTS]),
            output=min(each.output, LONGEST_ANSWER, most // 4),
        )
        for each in random.Random(0).choices(own, k=1000 * bool(own))
    ]


async def _exercise(server: Server, model: ModelProfile, usual: list[Request]) -> None:
    longest = min(model.max_length, LONGEST)
    if model.generates:
        answer = min(32, longest // 4)
        brief, long = min(64, longest // 2), max(longest // 4, 1)
        stages = [(clients, (brief // 2, brief), 1) for clients in (1, 2, 4, 8, 16, 32, 64)]
        stages += [(1, (long, 2 * long), 1), (4, (long // 2, long), 1)]
    else:
        answer, short, mixed = 0, (4, min(32, longest)), (4, longest)
        stages = [(1, short, 1), (1, mixed, 1), (4, short, 1), (8, mixed, 1), (16, short, 1)]
        stages += [(3, short, 16), (3, mixed, 8), (4, short, 256)]
    async with connected(server) as driver:
        models = {name: endpoint.task for name, endpoint in driver.endpoints.items()}
        for clients, tokens, inputs in stages:
            shapes = traffic.Shapes(tokens, (answer // 2, answer), inputs)
            await driver.at_once(traffic.requests(shapes, models, clients), clients, STAGE_S)
        if usual:  # on few cores, answering requests slows the batches that run meanwhile
            supply = (structs.replace(each, model=server.models[0]) for each in cycle(usual))
            most = summarize(await driver.at_once(supply, CLIENTS, STAGE_S, 2)).requests_per_second
            arrivals = traffic.poisson(supply, BUSY * most, 1, 0)
            await driver.on_schedule(takewhile(lambda r: r.at_ms < 1000 * BUSY_S, arrivals))


async def _export(url: str, key: str) -> Profile:
    headers, timeout = {"authorization": f"Bearer {key}"}, aiohttp.ClientTimeout(60)
    async with aiohttp.request(
        "GET", f"{url}/admin/profile", headers=headers, timeout=timeout
    ) as reply:
        if not reply.ok:
            raise SetupError("only encoders and text generators can be simulated")
        return decode_profile(await reply.read(), "the measured profile")


@contextmanager
def _server(config: Config, key: str, environment: Mapping[str, str]) -> Iterator[str]:
    """With the configuration's models on one worker like its first, and nothing else of it."""
    table: dict[str, Any] = config.model_dump(
        mode="json", include={"models"}, exclude_unset=True, exclude_none=True
    )
    first = next(iter(config.all_workers.values()))
    table["workers"] = {"main": first.model_dump(include=DEVICE_KEYS, exclude_none=True)}
    with tempfile.TemporaryDirectory() as folder:
        table["server"] = {"host": "127.0.0.1", "port": 0, "api_keys": [key], "state_dir": folder}
        for model in table["models"].values():  # the file's own folder would be searched
            if "source" in model and Path(model["source"]).exists():
                model["source"] = str(Path(model["source"]).absolute())
        (file := Path(folder, "headway.toml")).write_text(tomli_w.dumps(table), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "headway", "serve", "--config", str(file)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            try:
                assert process.stdout
                ready = (re.search(r"ready at (\S+)", line) for line in process.stdout)
                if not (found := next(filter(None, ready), None)):
                    raise SetupError("the models could not be started")
                yield found[1]
            finally:
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_WAIT_S)
                process.kill()
