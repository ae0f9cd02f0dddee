"""A request, as far as planning needs to know it."""

from dataclasses import dataclass, field

from msgspec import Struct

PREFIX_BLOCK = 512  # the tokens that one of Mooncake's ids stands for


class Request(Struct, gc=False):
    at_ms: float  # from the trace's first
    lengths: tuple[int, ...]  # of its inputs, in tokens
    output: int = 0  # tokens, for all of them together
    task: str = "embed"  # or "generate", or "speak"; every encoder counts as "embed"
    workload: str = "all"
    tenant: str = ""
    model: str = ""
    tier: str = ""
    streams: bool | None = None  # None: the trace does not say
    budget_ms: float | None = None
    prefix: tuple[int, ...] = ()  # an id for each block of its prompt, with all before it
    cached: int = 0  # tokens that it is known to share with its tenant's other prompts

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[Request]  # in order of time
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed in reading it

    @property
    def span_s(self) -> float:
        return self.requests[-1].at_ms / 1000
