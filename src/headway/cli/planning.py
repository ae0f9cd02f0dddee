"""What `bench`, `simulate` and `advise` share: their options for traces, profiles and output."""

import logging
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from headway.cli.flags import TEI_VARIABLES
from headway.errors import SetupError

if TYPE_CHECKING:
    from headway.config import Config
    from headway.telemetry.profile import Profile
    from headway.tools.reports.document import Report
    from headway.tools.traces.requests import Trace

log = logging.getLogger(__name__)


class Unit(StrEnum):
    DAYS = "days"
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


def number(help: str, *names: str, least: float = 0.001, most: float = 10**8) -> Any:
    def parse(text: str) -> float:
        try:
            if isfinite(value := float(text)) and least <= value <= most:
                return value
        except ValueError:
            pass
        raise typer.BadParameter(f"give a number from {least:g} to {most:,.0f}")

    return Option(*names, parser=parse, metavar="NUMBER", help=help)


TraceFile = Annotated[Path, typer.Argument(help="A request log, in CSV or JSON Lines.")]
Mapping = Annotated[
    list[str] | None,
    Option("--map", metavar="FIELD=COLUMN", help="Where a trace has time, input, output, ..."),
]
TimeUnit = Annotated[Unit | None, Option(help="Of a trace's times. Default: by their size.")]
DayFirst = Annotated[bool | None, Option("--day-first/--month-first", help="In its dates.")]
NoSpread = Annotated[bool, Option("--no-spread", help="Rows with one time did arrive together.")]
Speed = Annotated[float, number("Replay the trace so many times as fast.", most=10**6)]
Models = Annotated[
    list[str] | None, Option("--model", metavar="SOURCE", help="Measure its cost on this machine.")
]
ProfileFile = Annotated[Path | None, Option("--profile", help="Or take costs from this file.")]
SavedProfile = Annotated[Path | None, Option("--save-profile", help="Keep the costs here.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Page = Annotated[Path | None, Option("--output", "-o", help="Write an HTML report.")]


def load_trace(
    path: Path, mapping: list[str] | None, unit: str | None, day_first: bool | None, no_spread: bool
) -> "Trace":
    from headway.tools.traces.fields import read_mapping
    from headway.tools.traces.reading import read_trace
    from headway.tools.traces.times import Clock

    try:
        mapped = read_mapping(mapping or [])
    except SetupError as error:
        raise typer.BadParameter(str(error)) from None
    return read_trace(path, mapped, Clock(unit, day_first, spreads=not no_spread))


def load_config(path: Path | None) -> "Config":
    from headway.config import build_config, read_config

    return build_config(read_config(path) if path else {}, all_models=False)


def load_profile(
    sources: list[str] | None,
    file: Path | None,
    saved: Path | None,
    config: "Config",
    trace: "Trace",
) -> "Profile":
    from headway.config import ModelConfig
    from headway.telemetry.profile import read_profile
    from headway.tools.measuring import example_profile, measure

    if sources and file:
        raise typer.BadParameter("give --model or --profile, not both")
    own_models = {
        name: model.model_copy(update={"fallback": [], "cache": None})
        for name, model in config.models.items()
        if not model.upstream
    }
    config = config.model_copy(update={"models": own_models})
    if sources:
        own = {model.source: (name, model) for name, model in config.models.items()}
        models = dict(own.get(each, (each, ModelConfig(source=each))) for each in sources)
        config = config.model_copy(update={"models": models})
    if file:
        profile = read_profile(file)
    elif config.models:
        ours = {*(name for name in os.environ if name.startswith("HEADWAY_")), *TEI_VARIABLES}
        environment = {k: v for k, v in os.environ.items() if k not in ours or k.startswith("HF_")}
        profile = measure(config, environment, trace)
    else:
        profile = example_profile()
        trace.notes.append(
            "Costs are an example's, from two CPU cores. For yours, pass --model or --profile."
        )
    trace.notes.append(
        f"A worker is this device: {profile.device}, with {', '.join(profile.models)}."
    )
    if saved:
        write(saved, profile.encoded().decode())
    return profile


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Before the work, which may be long."""
    taken = [os.path.realpath(path) for path in inputs if path]
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise typer.BadParameter(f"{path} is named twice, and would be overwritten")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise typer.BadParameter(f"cannot write {path}")
        taken.append(os.path.realpath(path))


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    log.info("wrote %s", path)


def tell(report: "Report", data: Callable[[], object], as_json: bool, page: Path | None) -> None:
    import msgspec

    if as_json:
        sys.stdout.buffer.write(msgspec.json.encode(data()) + b"\n")
    else:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        report.show()
    if page:
        write(page, report.html())
