"""Fits a cost profile to the batches and requests that a server has seen."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from headway.protocol.messages import BatchStats, Loaded
from headway.scheduling import CostModel, ModelPlan
from headway.scheduling.plan import MAX_BUDGET
from headway.telemetry.profile import ModelProfile, Timing
from headway.telemetry.record import RequestRecord

KEPT_PER_BUCKET, KEPT_REQUESTS = 500, 2000
# A shorter gap between two batches is the worker's own overhead, and counts as batch time.
TURNAROUND_MS, ROW_TURNAROUND_MS = 1, 0.03
PRIOR_WEIGHT = 0.2  # of a shape from start-up calibration, relative to a real batch
PSEUDOCOUNT = 3  # shrinks a size bucket's correction toward 1; at this many batches, by half
OUTLIER = 3  # a batch this many times slower than predicted is left out of the fit
MAX_IPC_MS = 1
ENOUGH_SIZES = 4  # power-of-two buckets, to separate the fixed cost from the cost per token

Array = NDArray[np.float64]


class Sample(NamedTuple):
    tokens: int
    attention: int
    rows: int
    context: int
    ms: float
    stream_context: int = 0


class ModelSamples(NamedTuple):
    """What one front has seen of a model."""

    batches: list[Sample]
    requests: list[tuple[int, float, float, float]]


class Profiler:
    """Keeps the latest batches of each size, so that a rare size is not crowded out."""

    def __init__(self) -> None:
        self._batches: defaultdict[tuple[str, int, bool], deque[Sample]]
        self._batches = defaultdict(lambda: deque(maxlen=KEPT_PER_BUCKET))
        self._requests: defaultdict[str, deque[tuple[int, float, float, float]]]
        self._requests = defaultdict(lambda: deque(maxlen=KEPT_REQUESTS))
        self._ended_ms: dict[int, float] = {}  # by lane

    def add_batch(self, batch: BatchStats) -> None:
        rows, gap_ms = len(batch.jobs), batch.started_ms - self._ended_ms.get(batch.lane, 0)
        self._ended_ms[batch.lane] = batch.ended_ms
        ms = batch.ran_ms + gap_ms * (0 < gap_ms < TURNAROUND_MS + ROW_TURNAROUND_MS * rows)
        kind = (batch.model, batch.tokens.bit_length(), rows == batch.tokens)
        sample = Sample(
            batch.tokens, batch.attention, rows, batch.context, ms, batch.stream_context
        )
        self._batches[kind].append(sample)

    def add_request(self, record: RequestRecord) -> None:
        if record.cause is None and record.lengths:
            other_ms = record.total_ms - record.tokenize_ms - record.queue_ms - record.model_ms
            times = (record.tokenize_ms, record.queue_ms, max(other_ms, 0))
            self._requests[record.model].append((sum(record.lengths), *times))

    def samples(self, name: str) -> ModelSamples:
        kinds = [kept for kind, kept in self._batches.items() if kind[0] == name]
        return ModelSamples([*chain(*kinds)], [*self._requests.get(name, ())])


def model_profile(
    fronts: Sequence[ModelSamples], source: str, loaded: Loaded, max_length: int
) -> ModelProfile:
    plan, samples = loaded.plan, [sample for front in fronts for sample in front.batches]
    # The scheduler's running estimate favors recent batches. A fit weighs every size.
    if len({each.tokens.bit_length() for each in samples}) >= ENOUGH_SIZES:
        timed = [(each.tokens, each.attention, each.ms, each.stream_context) for each in samples]
        plan = replace(plan, cost=CostModel.fit(timed))
    front_ms, front_token_ms = _fit_front([each for front in fronts for each in front.requests])
    return ModelProfile(
        source=source,
        task=loaded.spec.task,
        dtype=loaded.dtype,
        max_length=max_length,
        max_batch_tokens=plan.max_tokens,
        max_batch_size=plan.max_rows,
        padded=plan.padded,
        kv_blocks=plan.blocks,
        estimate=(plan.cost.fixed_ms, plan.cost.token_ms, plan.cost.pair_ms),
        estimate_context_ms=plan.cost.context_ms,
        timing=fit(samples, _prior(plan, max_length)),
        front_ms=front_ms,
        front_token_ms=front_token_ms,
        batches=len(samples),
        kv_token_bytes=loaded.kv_token_bytes,
    )


def fit(samples: Sequence[Sample], prior: Sequence[Sample]) -> Timing:
    """Fits batch time by least squares. The prior covers the shapes that have no samples."""
    table = np.array([*samples, *prior], float)
    terms, ms = np.column_stack([np.ones(len(table)), table[:, :4]]), table[:, 4]
    weights = np.array([1] * len(samples) + [PRIOR_WEIGHT] * len(prior))
    predicted, is_inlier = ms, np.ones(len(table), bool)
    for _ in range(3):  # errors are relative to the prediction, or lucky fast runs weigh more
        scale = (weights / np.maximum(predicted, 1e-6))[is_inlier]
        found = _least_squares(terms[is_inlier] * scale[:, None], ms[is_inlier] * scale)
        predicted = terms @ found
        is_inlier = ms < OUTLIER * predicted
    fixed_ms, token_ms, pair_ms, row_ms, context_ms = found.tolist()
    timing = Timing(max(fixed_ms, 1e-3), token_ms, pair_ms, row_ms, context_ms)
    real = is_inlier[: len(samples)].nonzero()[0]
    buckets, ratios = np.log2(table[real, 0]).astype(int), ms[real] / predicted[real]
    if not len(real):
        return timing
    factors = (np.bincount(buckets, ratios) + PSEUDOCOUNT) / (np.bincount(buckets) + PSEUDOCOUNT)
    noise = min(float(np.log(ratios / factors[buckets]).std()), 1)
    return structs.replace(timing, bends=factors.clip(0.1, 10).round(4).tolist(), noise=noise)


def _least_squares(terms: Array, targets: Array) -> Array:
    """Non-negative least squares. There are few enough terms to try every subset."""
    size, best = terms.shape[1], np.zeros(terms.shape[1])
    norms = np.linalg.norm(terms, axis=0)
    for chosen in (list(c) for n in range(size) for c in combinations(range(size), n + 1)):
        found = np.zeros(size)
        found[chosen] = np.linalg.lstsq((terms / norms)[:, chosen], targets)[0] / norms[chosen]
        errors = [np.linalg.norm(terms @ each - targets) for each in (found, best)]
        if found.min() >= 0 and errors[0] < errors[1] * (1 - 1e-6):
            best = found
    return best


def _prior(plan: ModelPlan, max_length: int) -> list[Sample]:
    shapes = [(rows, min(n, max_length)) for rows in (1, 8, 64) for n in (1, 16, 128, 1024)]
    return [
        Sample(rows * n, rows * n * n, rows, rows * n, plan.cost.predict_ms(rows * n, rows * n * n))
        for rows, n in shapes
        if rows * n <= MAX_BUDGET
    ]


def _fit_front(requests: Sequence[tuple[int, float, float, float]]) -> tuple[float, float]:
    """The front's fixed and per-token ms. The shortest queue times measure IPC latency."""
    if not requests:
        return 0, 0
    tokens, tokenize_ms, queue_ms, other_ms = np.array(requests).T
    fixed_ms, token_ms = _least_squares(np.column_stack([tokens**0, tokens]), tokenize_ms)
    ipc_ms = min(np.percentile(queue_ms, 10), MAX_IPC_MS)
    return float(fixed_ms + np.median(other_ms) + 2 * ipc_ms), float(token_ms)
