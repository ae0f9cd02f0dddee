"""`headway simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from headway.cli import shared


def simulate(
    trace: shared.TraceFile,
    config: Annotated[Path | None, Option(help="A TOML configuration to simulate.")] = None,
    model: shared.Models = None,
    profile: shared.ProfileFile = None,
    save_profile: shared.SavedProfile = None,
    workers: Annotated[
        int | None, Option(min=1, max=4096, help="Identical workers, in place of the pools.")
    ] = None,
    link_gbps: Annotated[float, shared.number("Bandwidth from prefill to decode workers.")] = 10,
    speed: shared.Speed = 1,
    sweep: Annotated[bool, Option("--sweep", help="Also try batch caps from 1 to 256.")] = False,
    batch_size: Annotated[int, Option(min=1, max=65_536, help="The baselines' batch size.")] = 32,
    window_ms: Annotated[float, shared.number("The FIFO baseline's window.", minimum=0)] = 10,
    mapping: shared.Mapping = None,
    time_unit: shared.TimeUnit = None,
    day_first: shared.DayFirst = None,
    no_spread: shared.NoSpread = False,
    as_json: shared.AsJson = False,
    page: shared.Page = None,
) -> None:
    """Replay a trace through the real scheduler, on a virtual clock."""
    shared.check_outputs([page, save_profile], [trace, config, profile])

    from headway.tools.reports.simulate import data, report
    from headway.tools.simulate.baselines import Policy
    from headway.tools.simulate.compare import compare
    from headway.tools.simulate.scenario import Scenario

    read = shared.load_trace(trace, mapping, time_unit, day_first, no_spread)
    settings = shared.load_config(config)
    costs = shared.load_profile(model, profile, save_profile, settings, read)
    pools = () if workers else tuple(settings.workers.values())
    workers = workers or sum(pool.replicas for pool in pools) or 1
    scenario = Scenario(costs, settings, workers, pools=pools, link_gbps=link_gbps)
    baseline = Policy(batch_size, window_ms)
    found = compare(read, scenario, baseline, speed, sweeps=sweep)
    shared.emit(report(found), lambda: data(found), as_json, page)
