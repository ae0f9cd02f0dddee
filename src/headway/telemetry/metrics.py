"""The `headway_*` metrics for Prometheus.

Unlike prometheus_client's metric types, these take weights and any name, and use no locks.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from headway.protocol.messages import BatchStats
from headway.telemetry.record import RequestRecord

Labels = tuple[str, ...]
MODEL, FLOW, SERVER = ("model",), ("model", "tier", "tenant"), ("model", "server")
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
POWERS_OF_2 = tuple(2**power for power in range(15))
FRACTIONS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1)


class Scalar:
    """A counter or a gauge, with one value for each set of labels."""

    def __init__(self, name: str, help: str, labels: Labels = (), kind: str = "counter") -> None:
        self._name, self._help, self._labels, self._kind = name, help, labels, kind
        self.values: defaultdict[Labels, float] = defaultdict(float, {} if labels else {(): 0})

    def add(self, labels: Labels = (), amount: float = 1) -> None:
        self.values[labels] += amount

    def family(self) -> Metric:
        family = Metric(self._name.removesuffix("_total"), self._help, self._kind)
        for labels, value in self.values.copy().items():  # a copy, since this runs on a thread
            family.add_sample(self._name, dict(zip(self._labels, labels, strict=True)), value)
        return family


class Histogram:
    def __init__(self, name: str, help: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._name, self._help, self._labels, self._bounds = name, help, labels, bounds
        # For each series: a count for each bound, one for +Inf, and the sum.
        self._rows: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds) + 2))

    def add(self, labels: Labels, value: float, weight: float = 1) -> None:
        row = self._rows[labels]
        row[bisect_left(self._bounds, value)] += weight
        row[-1] += value * weight

    def family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._help, labels=self._labels)
        edges = [*(repr(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, (*counts, total) in self._rows.copy().items():
            family.add_metric(labels, list(zip(edges, accumulate(counts), strict=True)), total)
        return family


def families(*owners: object) -> list[Metric]:
    """Collects every metric that is an attribute of one of the owners."""
    attributes = [each for owner in owners for each in vars(owner).values()]
    return [each.family() for each in attributes if isinstance(each, Scalar | Histogram)]


def _counter(name: str, help: str, labels: Labels = FLOW) -> Scalar:
    return Scalar(f"headway_{name}_total", help, labels)


def _gauge(name: str, help: str, labels: Labels = ()) -> Scalar:
    return Scalar(f"headway_{name}", help, labels, "gauge")


def _seconds(name: str, help: str) -> Histogram:
    return Histogram(f"headway_{name}_seconds", help, FLOW, SECONDS)


def _fraction(name: str, help: str) -> Histogram:
    return Histogram(f"headway_{name}", help, MODEL, FRACTIONS)


class RequestMetrics:
    def __init__(self) -> None:
        self.requests = _counter("requests", "Requests that have ended.", (*FLOW, "outcome"))
        self.refusals = _counter("refusals", "Requests that were refused.", (*FLOW, "cause"))
        self.failures = _counter("failures", "Requests that started and failed.", (*FLOW, "cause"))
        self.fallbacks = _counter("fallbacks", "Fallbacks from this model.", (*FLOW, "cause"))
        self.cache = _counter("cache_requests", "Cache lookups.", (*FLOW, "result"))
        self.tokenize = _seconds("tokenize", "Time from reading the body to entering the queue.")
        self.queue = _seconds("queue", "Time waiting for a batch, the first or a later one.")
        self.model = _seconds("model", "Time in running batches.")
        self.first_output = _seconds("first_output", "Time to the answer, or to its first part.")
        self.gap = _seconds("gap", "Time between output tokens.")
        self.targets = _counter("targets", "Outputs with a target.", (*FLOW, "target", "met"))
        self.tokens = _counter("tokens", "Input, output and cached tokens.", (*FLOW, "kind"))
        self.audio = _counter("audio_seconds", "Seconds of audio synthesized.")
        self.underruns = _counter("underruns", "Times that audio came too late to play.")
        self.real_time = _fraction("real_time_factor", "Device time over the length of the audio.")

    def add(self, record: RequestRecord, tenant: str) -> None:
        flow, outcome = (record.model, record.tier, tenant), record.outcome
        self.requests.add((*flow, outcome))
        if record.cause and outcome != "hung_up":
            (self.refusals if outcome == "refused" else self.failures).add((*flow, record.cause))
        for model, cause in record.passed_over.items():
            self.fallbacks.add((model, record.tier, tenant, cause))
        if record.cache:
            self.cache.add((*flow, record.cache))
        if (met := record.met_target) is not None:
            self.targets.add((*flow, "first_output", str(met).lower()))
        if record.was_queued:
            self.tokenize.add(flow, record.tokenize_ms / 1000)
            self.queue.add(flow, record.queue_ms / 1000)
        if not record.started:
            return
        self.model.add(flow, record.model_ms / 1000)
        if record.first_output_ms is not None:
            self.first_output.add(flow, record.first_output_ms / 1000)
        self.tokens.add((*flow, "input"), record.input_tokens)
        if record.task == "generate":
            self.tokens.add((*flow, "cached"), record.cached_tokens)
        if record.audio_ms:
            self.audio.add(flow, record.audio_ms / 1000)
            self.underruns.add(flow, record.underruns)
            self.real_time.add((record.model,), record.device_ms / record.audio_ms)

    def add_tokens(self, flow: Labels, tokens: int, gap_ms: float | None, target_ms: float) -> None:
        self.tokens.add((*flow, "output"), tokens)
        if gap_ms is not None:
            self.gap.add(flow, gap_ms / 1000, tokens)
            if target_ms < float("inf"):
                self.targets.add((*flow, "gap", str(gap_ms <= target_ms).lower()), tokens)


class DeviceMetrics:
    def __init__(self) -> None:
        self.device = _counter("device_seconds", "Device time used.")
        self.computed = _counter("computed_tokens", "Tokens in batches, without padding.")
        self.size = Histogram("headway_batch_size", "Inputs in a batch.", MODEL, POWERS_OF_2[:10])
        self.occupancy = _fraction("batch_occupancy", "Share of a batch's token budget in use.")
        self.padding = _fraction("batch_padding_fraction", "Share of a batch that is padding.")
        self.cost_error = _fraction("cost_model_error", "Relative error in predicted batch time.")
        self.busy = _gauge("device_busy_share", "Share of the last 30 s that the device was busy.")
        self.rate = _gauge("tokens_per_second", "Tokens computed, over the last 30 s.", MODEL)
        self.kv_use = _gauge("kv_cache_use", "Share of the KV cache that jobs hold.", MODEL)
        self.waiting = _gauge("waiting_jobs", "Inputs that wait for a batch.", ("tenant",))
        self.open = _gauge("open_requests", "Requests that have not ended.")
        self.up = _gauge("worker_up", "Workers that are ready and responsive.")
        self.upstream_up = _gauge("upstream_up", "Whether the upstream is reachable.", SERVER)
        self.in_flight = _gauge("upstream_in_flight", "Calls in flight to the upstream.", SERVER)
        self.upstream_calls = _counter("upstream_calls", "Calls that ended.", (*SERVER, "outcome"))
        self.restarts = _counter("worker_restarts", "Workers that died or hung.", ())

    def add(self, batch: BatchStats, tenants: list[str]) -> None:
        model, tokens = (batch.model,), 0
        for share, tenant in zip(batch.shares, tenants, strict=True):
            self.device.add((batch.model, share.tier, tenant), share.ms / 1000)
            self.computed.add((batch.model, share.tier, tenant), share.tokens)
            tokens += share.tokens
        self.size.add(model, len(batch.jobs))
        self.occupancy.add(model, batch.occupancy)
        self.padding.add(model, 1 - tokens / batch.tokens)
        self.cost_error.add(model, abs(batch.ran_ms / batch.predicted_ms - 1))
