"""`headway advise`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from headway.cli import planning as shared
from headway.errors import SetupError

if TYPE_CHECKING:
    from headway.tools.advise.facts import Given

Names = list[str] | None


def _of_workloads(flag: str, help: str) -> Any:
    return Option(flag, metavar="NAME", help=f"{help} '*' is every workload.")


def advise(
    trace: shared.TraceFile,
    model: shared.Models = None,
    profile: shared.ProfileFile = None,
    save_profile: shared.SavedProfile = None,
    write_config: Annotated[Path | None, Option(help="For headway serve --config.")] = None,
    price: Annotated[float | None, shared.number("Of one worker for an hour. Default: 1.")] = None,
    budget_ms: Annotated[
        Names, Option(metavar="[NAME=]MS", help="How long a workload, or every one, may take.")
    ] = None,
    streaming: Annotated[Names, _of_workloads("--streaming", "It streams.")] = None,
    urgent: Annotated[Names, _of_workloads("--urgent", "It is an agent's loop.")] = None,
    isolated: Annotated[Names, _of_workloads("--isolated", "No request may share a batch.")] = None,
    facts: Annotated[Path | None, Option(help="The same four, in TOML.")] = None,
    window_ms: Annotated[
        float | None, shared.number("To measure batches in. Default: by budget.", least=0)
    ] = None,
    mapping: shared.Mapping = None,
    time_unit: shared.TimeUnit = None,
    day_first: shared.DayFirst = None,
    no_spread: shared.NoSpread = False,
    as_json: shared.AsJson = False,
    page: shared.Page = None,
) -> None:
    """Say which of a trace's workloads to batch, how, and at what cost."""
    shared.check_outputs([page, save_profile, write_config], [trace, profile, facts])

    from headway.tools.advise import advise as advising
    from headway.tools.advise.facts import check_names
    from headway.tools.reports.advise import data, report

    marks = {"streaming": streaming, "urgent": urgent, "isolated": isolated}
    given = _given(facts, budget_ms or [], marks)
    read = shared.load_trace(trace, mapping, time_unit, day_first, no_spread)
    check_names(given, list(dict.fromkeys(request.workload for request in read.requests)))
    costs = shared.load_profile(model, profile, save_profile, shared.load_config(None), read)
    if price is None:
        read.notes.append("A worker is taken to cost 1 an hour. For your price, pass --price.")
    advice = advising.advise(read, given, costs, window_ms)
    shared.tell(report(advice, price or 1), lambda: data(advice, price or 1), as_json, page)
    if write_config:
        if advice.plan is None:
            raise SetupError(f"there is no setting to write to {write_config}")
        shared.write(write_config, advice.plan.toml())


def _given(file: Path | None, budgets: list[str], marks: dict[str, Names]) -> dict[str, "Given"]:
    """A flag beats the file."""
    import msgspec

    from headway.tools.advise.facts import EVERY, Given, read_facts

    given = read_facts(file) if file else {}
    said: list[tuple[str, dict[str, object]]] = [
        (name or EVERY, {"budget_ms": ms}) for name, _, ms in (b.rpartition("=") for b in budgets)
    ]
    said += [(name, {fact: True}) for fact, names in marks.items() for name in names or ()]
    for name, fact in said:
        try:
            given[name] = msgspec.convert(fact, Given, strict=False).over(given.get(name, Given()))
        except msgspec.ValidationError:
            raise typer.BadParameter("--budget-ms takes MS or NAME=MS, from 1 to a day") from None
    return given
