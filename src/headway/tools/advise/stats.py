"""Statistics of a workload that decide whether batching suits it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from headway.scheduling import CostModel, ModelPlan
from headway.tools.simulate.baselines import USUAL_SIZE
from headway.tools.traces.requests import PREFIX_BLOCK, Request, group_by

SLICES = 60  # the trace is cut into equal time slices, to find peaks and idle periods
MAX_FILL = 256
PADDING = ModelPlan("any", CostModel(1, 1, 1), 1, padded=True)


class WorkloadStats(Struct, kw_only=True):
    task: str
    requests: int
    inputs: int
    input_tokens: int
    output_tokens: int
    requests_per_second: float
    peak_to_mean: float  # the busiest slice's request rate over the mean rate
    burstiness: float  # coefficient of variation of inter-arrival times; 1 for Poisson
    active_slices: int
    window_ms: float
    batch_fill: float  # the mean batch size that an input would see with that window
    length_p50: float
    length_p95: float
    length_p99: float
    padding: float  # the share of work wasted in FIFO batches of the usual size
    padding_with_buckets: float
    prefix_reuse: float | None  # a share of input tokens; None if the trace does not say
    urgency_mix: float  # the share of requests with an unusual tier, budget or streaming


def measure(requests: Sequence[Request], span_ms: float, window_ms: float) -> WorkloadStats:
    times = np.array([request.at_ms for request in requests])
    lengths = np.array([length for request in requests for length in request.lengths])
    counts = np.histogram(times, SLICES, (0, max(span_ms, 1)))[0]
    gaps, (p50, p95, p99) = np.diff(times), np.percentile(lengths, [50, 95, 99]).tolist()
    return WorkloadStats(
        task=requests[0].task,
        requests=len(requests),
        inputs=len(lengths),
        input_tokens=int(lengths.sum()),
        output_tokens=sum([request.output for request in requests]),
        requests_per_second=1000 * len(requests) / max(span_ms, 1),
        peak_to_mean=float(counts.max() / counts.mean()),
        burstiness=float(gaps.std() / gaps.mean()) if gaps.any() else 0,
        active_slices=int(np.count_nonzero(counts)),
        window_ms=window_ms,
        batch_fill=batch_fill(requests, window_ms),
        length_p50=p50,
        length_p95=p95,
        length_p99=p99,
        padding=_padding([lengths.tolist()]),
        padding_with_buckets=_padding(group_by(lengths.tolist(), PADDING.bucket).values()),
        prefix_reuse=_prefix_reuse(requests),
        urgency_mix=_urgency_mix(requests),
    )


def batch_fill(requests: Sequence[Request], window_ms: float) -> float:
    """A window opens with its first request."""
    sizes, closes_ms = [0], -1.0
    for request in requests:
        if request.at_ms > closes_ms or sizes[-1] >= MAX_FILL:
            sizes.append(0)
            closes_ms = request.at_ms + window_ms
        sizes[-1] += len(request.lengths)
    return sum([size * min(size, MAX_FILL) for size in sizes]) / sum(sizes)


def _padding(queues: Iterable[list[int]]) -> float:
    batches = [own[at : at + USUAL_SIZE] for own in queues for at in range(0, len(own), USUAL_SIZE)]
    return 1 - sum(map(sum, batches)) / sum([len(batch) * max(batch) for batch in batches])


def _prefix_reuse(requests: Sequence[Request]) -> float | None:
    """Assumes an unbounded prefix cache for each tenant."""
    if not any(request.prefix or request.cached for request in requests):
        return None
    seen, reused = set[tuple[str, int]](), 0
    for request in requests:
        blocks = {(request.tenant, id_) for id_ in request.prefix}
        reused += min(PREFIX_BLOCK * len(blocks & seen) or request.cached, request.tokens)
        seen |= blocks
    return reused / sum([request.tokens for request in requests])


def _urgency_mix(requests: Sequence[Request]) -> float:
    """Budgets within a factor of four of the median count as equal."""
    budgets = [request.budget_ms for request in requests if request.budget_ms]
    usual_ms = float(np.median(budgets)) if budgets else 1
    kinds = Counter(
        (each.tier, bool(each.streams), 1 / 4 <= (each.budget_ms or usual_ms) / usual_ms <= 4)
        for each in requests
    )
    return 1 - max(kinds.values()) / len(requests)
