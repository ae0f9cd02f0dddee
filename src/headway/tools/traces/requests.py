"""A trace and its requests: arrival times and sizes, without content."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")
K = TypeVar("K")
PREFIX_BLOCK = 512  # the tokens that one of Mooncake's ids stands for


class Request(Struct, gc=False):
    at_ms: float  # since the trace's first request
    lengths: tuple[int, ...]  # of its inputs, in tokens
    output: int = 0  # output tokens, summed over its inputs
    task: str = "embed"  # or "generate", or "speak"; every encoder counts as "embed"
    workload: str = "all"
    tenant: str = ""
    model: str = ""
    tier: str = ""
    streams: bool | None = None  # None: the trace does not say
    budget_ms: float | None = None
    prefix: tuple[int, ...] = ()  # prefix hashes, one for each block of the prompt
    cached: int = 0  # prefix tokens known to be shared with the tenant's other prompts

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The largest group comes first."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[Request]  # in order of time
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed in reading it

    @property
    def span_s(self) -> float:
        return self.requests[-1].at_ms / 1000
