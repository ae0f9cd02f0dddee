"""Splitting a trace into workloads: as it names them, or by what tells its requests apart."""

from collections import Counter

from headway.tools.traces.requests import Request

MAX_WORKLOADS = 24
TASK_WORDS = {"embed": "encoding", "generate": "generation", "speak": "speech"}

Traits = tuple[str, ...]


def name_workloads(requests: list[Request], notes: list[str]) -> None:
    counts = Counter(map(_traits, requests))
    kept = [traits for traits, _ in counts.most_common(MAX_WORKLOADS)]
    names = {traits: _name(traits, kept) for traits in kept}
    if len(counts) > MAX_WORKLOADS:
        notes.append(f"The {len(counts) - MAX_WORKLOADS:,} smallest workloads are taken together.")
    for request in requests:
        request.workload = names.get(_traits(request)) or f"other {TASK_WORDS[request.task]}"


def _traits(request: Request) -> Traits:
    kind = (TASK_WORDS[request.task], request.model)
    if request.workload:
        return request.workload, *kind, "", ""
    return request.tenant, *kind, request.tier, "streamed" if request.streams else ""


def _name(traits: Traits, all_traits: list[Traits]) -> str:
    """Its workload or tenant, and then only what is needed to tell it from the others."""
    parts, alike = [traits[0]], [other for other in all_traits if other[0] == traits[0]]
    for at in range(1, len(traits)):
        if any(other[at] != traits[at] for other in alike):
            parts.append(traits[at])
        alike = [other for other in alike if other[at] == traits[at]]
    return "/".join(filter(None, parts)) or ("traffic" if len(all_traits) == 1 else "unnamed")
