"""`headway bench`."""

import re
from enum import StrEnum
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from headway.cli import planning as shared
from headway.cli.planning import number

Text = str | None
Amount = float | None

TASKS = {"chat": "generate", "embeddings": "embed", "speech": "speak"}
DEFAULT_SECONDS, DEFAULT_LEVEL_SECONDS = 30, 10
MAX_TOKENS, MAX_REQUEST_TOKENS = 1_000_000, 2_000_000


class Task(StrEnum):
    CHAT = "chat"
    EMBEDDINGS = "embeddings"
    SPEECH = "speech"


def _span(text: str) -> tuple[int, int]:
    given = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", text)
    if not given or not 0 < int(given[1]) <= int(given[2] or given[1]) <= MAX_TOKENS:
        raise typer.BadParameter(f"give tokens like 128 or 16-256, up to {MAX_TOKENS:,}")
    return int(given[1]), int(given[2] or given[1])


def _tenants(given: list[str]) -> tuple[dict[str, float], dict[str, str]]:
    """Each one's part of the traffic, and the keys of those that have one."""
    parts, keys = dict[str, float](), dict[str, str]()
    for each in given:
        found = re.fullmatch(r"([^=:]+)(?::([1-9][0-9]{0,5}))?(?:=(.+))?", each)
        if not found or not each.isprintable():
            raise typer.BadParameter("--tenant takes NAME, NAME:PART, or either with =KEY")
        parts[found[1]] = float(found[2] or 1)
        keys |= {found[1]: found[3]} if found[3] else {}
    return parts, keys


def _count(help: str, most: int) -> Any:
    return Option(min=1, max=most, help=help)


def bench(
    url: Annotated[str, Option(help="Of an OpenAI-compatible server.")],
    model: Annotated[list[str], Option(metavar="NAME", help="It may be repeated.")],
    task: Annotated[Task | None, Option(help="Default: what the model answers to.")] = None,
    trace: Annotated[
        Path | None, Option(help="Replay it; or with another load, its sizes.")
    ] = None,
    speed: shared.Speed = 1,
    rate: Annotated[Amount, number("Requests a second, at random.", most=10**6)] = None,
    burst: Annotated[int, _count("With --rate: so many at a time.", 10_000)] = 1,
    concurrency: Annotated[
        int | None, _count("Keep so many under way. Default: 1.", 10_000)
    ] = None,
    sweep: Annotated[bool, Option("--sweep", help="Find the knee, from 1 to 64 at once.")] = False,
    target_ms: Annotated[float, number("With --sweep: for p95 first output.")] = 500,
    duration: Annotated[Amount, number("Seconds. Default: 30, or 10 a level of a sweep.")] = None,
    requests: Annotated[int | None, _count("Stop after so many.", 10_000_000)] = None,
    input_tokens: Annotated[str, Option(metavar="N[-M]", help="Of each input.")] = "64",
    output_tokens: Annotated[str, Option(metavar="N[-M]", help="Of each answer.")] = "64",
    inputs: Annotated[int, _count("Texts in a request for embeddings.", 2048)] = 1,
    tenant: Annotated[
        list[str] | None, Option(metavar="NAME[:PART][=KEY]", help="It may be repeated.")
    ] = None,
    api_key: Annotated[Text, Option(envvar="HEADWAY_API_KEY", help="For the others.")] = None,
    tier: Annotated[Text, Option(help="For x-headway-tier. Default: the trace's.")] = None,
    config: Annotated[Path | None, Option(help="From advise: use each workload's tier.")] = None,
    voice: Annotated[str, Option(help="For speech.")] = "alloy",
    timeout: Annotated[float, number("Seconds, for one request.")] = 600,
    seed: Annotated[int, Option(help="Of sizes and arrivals.")] = 0,
    mapping: shared.Mapping = None,
    time_unit: shared.TimeUnit = None,
    day_first: shared.DayFirst = None,
    no_spread: shared.NoSpread = False,
    as_json: shared.AsJson = False,
    page: shared.Page = None,
) -> None:
    """Load a server with embeddings, chat or speech, and measure it."""
    if sum(map(bool, (rate, concurrency, sweep))) > 1:
        raise typer.BadParameter("give one of --rate, --concurrency and --sweep")
    if sweep and requests:
        raise typer.BadParameter("a sweep's levels last for --duration, not for --requests")
    if burst > 1 and not rate:
        raise typer.BadParameter("--burst needs --rate")
    if inputs * _span(input_tokens)[1] > MAX_REQUEST_TOKENS:
        raise typer.BadParameter(f"a request may have {MAX_REQUEST_TOKENS:,} tokens")
    shared.check_outputs([page], [trace, config])

    import uvloop

    from headway.tools.bench import bench as benching
    from headway.tools.bench.driving import MAX_REQUESTS, Server
    from headway.tools.bench.traffic import Shapes
    from headway.tools.outcomes import OK
    from headway.tools.reports.bench import data, report

    parts, keys = _tenants(tenant or [])
    ends_itself = requests or (trace and not (rate or concurrency or sweep))
    usual_s = DEFAULT_LEVEL_SECONDS if sweep else inf if ends_itself else DEFAULT_SECONDS
    plan = benching.Plan(
        Shapes(_span(input_tokens), _span(output_tokens), inputs, parts),
        seconds=duration or usual_s,
        most=requests or MAX_REQUESTS,
        trace=shared.load_trace(trace, mapping, time_unit, day_first, no_spread) if trace else None,
        speed=speed,
        rate=rate,
        burst=burst,
        concurrency=concurrency,
        sweep_target_ms=target_ms if sweep else None,
        seed=seed,
    )
    tiers, kind = shared.load_config(config).tiers, TASKS[task] if task else None
    server = Server(url, model, kind, api_key, keys, tier, tiers, voice, timeout)
    result = uvloop.run(benching.bench(server, plan))
    shared.tell(report(result), lambda: data(result), as_json, page)
    if not any(outcome.status == OK for outcome in result.outcomes):
        raise typer.Exit(1)
