"""TEI's metrics, for the dashboards that were made for it."""

from collections import Counter

from headway.protocol.messages import BatchStats
from headway.telemetry.metrics import DOUBLINGS
from headway.telemetry.record import RequestRecord
from headway.telemetry.series import Histogram, Labels, Numbers

SECONDS = tuple(0.00001 * 1.5**power for power in range(1, 36))
GROUPS = {"embed": "embed", "sparse": "embed", "rerank": "predict", "classify": "predict"}
ERRORS = {"wrong_model": "model_type", "model_failed": "inference", "hung_up": "dropped"}
OTHER_ROUTES = ("/completions", "/speech", "/files", "/batches", "/cancel")


class Group:
    """Of requests, or of the inputs of one kind of route."""

    def __init__(self, name: str, labels: Labels = ()) -> None:
        def duration(part: str) -> Histogram:
            return Histogram(f"te_{name}_{part}duration", "Seconds.", (), SECONDS)

        # Typed as counters, they would be renamed to end in _total.
        self.count = Numbers(f"te_{name}_count", "Received.", labels, "unknown")
        self.success = Numbers(f"te_{name}_success", "Answered.", labels, "unknown")
        self.total, self.tokenization = duration(""), duration("tokenization_")
        self.queue, self.inference = duration("queue_"), duration("inference_")

    def add(self, record: RequestRecord, labels: Labels, weight: int) -> None:
        self.count.add(labels, weight)
        if record.cause is None:
            self.success.add(labels, weight)
            self.total.add((), record.total_ms / 1000, weight)
            self.tokenization.add((), record.tokenize_ms / 1000, weight)
            self.queue.add((), record.queue_ms / 1000, weight)
            self.inference.add((), record.model_ms / 1000, weight)


class TeiMetrics:
    def __init__(self) -> None:
        self.groups = {name: Group(name) for name in ("embed", "predict")}
        self.groups["request"] = Group("request", ("method",))
        self.failures = Numbers("te_request_failure", "Not answered.", ("err",), "unknown")
        self.lengths = Histogram("te_request_input_length", "Tokens in an input.", (), DOUBLINGS)
        self.queue_size = Numbers("te_queue_size", "Inputs that wait.", (), "gauge")
        self.batch_size = Histogram("te_batch_next_size", "Inputs in a batch.", (), DOUBLINGS)
        self.batch_tokens = Histogram("te_batch_next_tokens", "Tokens in a batch.", (), DOUBLINGS)

    def add(self, record: RequestRecord) -> None:
        if record.route.endswith(OTHER_ROUTES) or record.task in ("generate", "speak"):
            return
        if record.cause:
            other = "overloaded" if record.status in (429, 503, 504) else "validation"
            self.failures.add((ERRORS.get(record.cause, other),))
        if record.lengths:
            inputs = len(record.lengths)
            method = "single" if inputs == 1 and record.task != "rerank" else "batch"
            self.groups["request"].add(record, (method,), 1)
            self.groups[GROUPS[record.task]].add(record, (), inputs)
            for length, count in Counter(record.lengths).items():
                self.lengths.add((), length, count)

    def add_batch(self, batch: BatchStats) -> None:
        self.batch_size.add((), len(batch.jobs))
        self.batch_tokens.add((), sum(share.tokens for share in batch.shares))
