"""What a log cannot show about a workload: given by the operator, or else assumed aloud."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from headway.config import BUILT_IN_TIERS
from headway.config.reading import read_table
from headway.errors import SetupError, quoted
from headway.tools.traces.requests import Request
from headway.tools.words import duration

EVERY = "*"
LONGEST_MS = 86_400_000
TIGHTEST = 0.01  # of a workload's budgets: only so many may be shorter than what it is sized for
UNATTENDED_MS = 10_000  # with a budget this long, nobody is watching the tokens come
INTERACTIVE, STANDARD = BUILT_IN_TIERS["interactive"], BUILT_IN_TIERS["standard"]


class Given(Struct, frozen=True, forbid_unknown_fields=True):
    budget_ms: Annotated[float, Meta(ge=1, le=LONGEST_MS)] | None = None
    streaming: bool | None = None
    urgent: bool | None = None
    isolated: bool | None = None

    def over(self, other: "Given") -> "Given":
        own = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(other, **own)


@dataclass(frozen=True)
class Facts:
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


def read_facts(path: Path) -> dict[str, Given]:
    table = read_table(path)
    workloads = table.pop("workloads", {})
    if table or not isinstance(workloads, dict):
        raise SetupError(f"{path} may hold only tables like [workloads.NAME]")
    facts = {}
    for name, given in workloads.items():
        try:
            facts[name] = msgspec.convert(given, Given, strict=False)
        except msgspec.ValidationError as error:
            keys = ", ".join(Given.__struct_fields__)
            raise SetupError(f"{path}, workload {quoted(name)}: {error}; it takes {keys}") from None
    return facts


def check_names(given: Mapping[str, Given], workloads: Sequence[str]) -> None:
    for name in given:
        if name != EVERY and name not in workloads:
            known = ", ".join(map(quoted, workloads))
            raise SetupError(f"there is no workload {quoted(name)}; the trace has {known}")


def facts_of(name: str, requests: Sequence[Request], all_given: Mapping[str, Given]) -> Facts:
    given = all_given.get(name, Given()).over(all_given.get(EVERY, Given()))
    budgets = sorted(request.budget_ms for request in requests if request.budget_ms)
    budget_ms = given.budget_ms
    assumptions = []
    if budget_ms is None and 2 * len(budgets) >= len(requests):
        budget_ms = min(max(budgets[int(TIGHTEST * len(budgets))], 1), LONGEST_MS)
        if budgets[0] != budgets[-1]:
            spread = f"from {duration(budgets[0])} to {duration(budgets[-1])}"
            assumptions.append(f"Its budgets run {spread}; all get {duration(budget_ms)}.")
    said, streaming = Counter(request.streams for request in requests), given.streaming
    if streaming is None and said[None] < len(requests):
        streaming = said[True] > said[False]
    elif streaming is None and requests[0].task != "embed":
        streaming = (budget_ms or 0) < UNATTENDED_MS
        kind = "streamed to someone who waits" if streaming else "not streamed, given its budget"
        assumptions.append(f"The trace does not say whether it streams; it is taken as {kind}.")
    facts = Facts(budget_ms, bool(streaming), bool(given.urgent), bool(given.isolated), assumptions)
    if budget_ms is None:
        assumptions.append(f"It has no known budget; it is sized for {duration(facts.target_ms)}.")
    return facts
