"""Facts about a workload that a log cannot show. The operator gives them, or they are assumed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from headway.config import BUILT_IN_TIERS
from headway.config.file import read_table
from headway.errors import SetupError, quoted
from headway.tools.number_formats import duration
from headway.tools.traces.requests import Request

ALL_WORKLOADS = "*"
MAX_BUDGET_MS = 86_400_000
BUDGET_QUANTILE = 0.01  # a workload is sized for this quantile of its requests' budgets
UNATTENDED_MS = 10_000  # with a budget this long, nobody is watching the tokens come
INTERACTIVE, STANDARD = BUILT_IN_TIERS["interactive"], BUILT_IN_TIERS["standard"]


class GivenFacts(Struct, frozen=True, forbid_unknown_fields=True):
    budget_ms: Annotated[float, Meta(ge=1, le=MAX_BUDGET_MS)] | None = None
    streaming: bool | None = None
    urgent: bool | None = None
    isolated: bool | None = None

    def override(self, other: "GivenFacts") -> "GivenFacts":
        own = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(other, **own)


FactsByWorkload = Mapping[str, GivenFacts]


@dataclass(frozen=True)
class WorkloadFacts:
    """The budget is for the first output of a stream, and else for the whole answer."""

    budget_ms: float | None
    streaming: bool
    urgent: bool
    isolated: bool
    assumptions: list[str]

    @property
    def target_ms(self) -> float:
        usual = INTERACTIVE if self.streaming or self.urgent else STANDARD
        return self.budget_ms or usual.first_output_ms


def read_facts(path: Path) -> dict[str, GivenFacts]:
    table = read_table(path)
    workloads = table.pop("workloads", {})
    if table or not isinstance(workloads, dict):
        raise SetupError(f"{path} may hold only tables like [workloads.NAME]")
    facts = {}
    for name, given in workloads.items():
        try:
            facts[name] = msgspec.convert(given, GivenFacts, strict=False)
        except msgspec.ValidationError as error:
            keys = ", ".join(GivenFacts.__struct_fields__)
            raise SetupError(f"{path}, workload {quoted(name)}: {error}; it takes {keys}") from None
    return facts


def check_names(given: FactsByWorkload, workloads: Sequence[str]) -> None:
    for name in given:
        if name != ALL_WORKLOADS and name not in workloads:
            known = ", ".join(map(quoted, workloads))
            raise SetupError(f"there is no workload {quoted(name)}; the trace has {known}")


def facts_of(name: str, requests: Sequence[Request], all_given: FactsByWorkload) -> WorkloadFacts:
    defaults = all_given.get(ALL_WORKLOADS, GivenFacts())
    given = all_given.get(name, GivenFacts()).override(defaults)
    budgets = sorted(request.budget_ms for request in requests if request.budget_ms)
    budget_ms = given.budget_ms
    assumptions = []
    if budget_ms is None and 2 * len(budgets) >= len(requests):
        budget_ms = min(max(budgets[int(BUDGET_QUANTILE * len(budgets))], 1), MAX_BUDGET_MS)
        if budgets[0] != budgets[-1]:
            spread = f"from {duration(budgets[0])} to {duration(budgets[-1])}"
            assumptions.append(f"Budgets range {spread}; all get {duration(budget_ms)}.")
    stated, streaming = Counter(request.streams for request in requests), given.streaming
    if streaming is None and stated[None] < len(requests):
        streaming = stated[True] > stated[False]
    elif streaming is None and requests[0].task != "embed":
        streaming = (budget_ms or 0) < UNATTENDED_MS
        kind = "streamed to a waiting user" if streaming else "not streamed, given its budget"
        assumptions.append(f"The trace has no streaming field; the workload counts as {kind}.")
    urgent, isolated = bool(given.urgent), bool(given.isolated)
    facts = WorkloadFacts(budget_ms, bool(streaming), urgent, isolated, assumptions)
    if budget_ms is None:
        assumptions.append(f"No budget is known, so the target is {duration(facts.target_ms)}.")
    return facts
