"""The `te_*` metrics, for dashboards that were made for Text Embeddings Inference (TEI)."""

from collections import Counter

from headway.protocol.messages import BatchStats
from headway.telemetry.metrics import POWERS_OF_2, Histogram, Labels, Scalar
from headway.telemetry.record import RequestRecord

SECONDS = tuple(0.00001 * 1.5**power for power in range(1, 36))
GROUPS = {"embed": "embed", "sparse": "embed", "rerank": "predict", "classify": "predict"}
ERRORS = {"wrong_model": "model_type", "model_failed": "inference", "hung_up": "dropped"}
# A request that is refused before its model is chosen has no task, so its route decides.
OTHER_ROUTES = ("/completions", "/speech", "/files", "/batches", "/cancel")


class TeiGroup:
    """Counts and durations: of requests, or of the inputs to embed or to predict."""

    def __init__(self, name: str, labels: Labels = ()) -> None:
        def duration(part: str) -> Histogram:
            return Histogram(f"te_{name}_{part}duration", "Seconds.", (), SECONDS)

        # The type is "unknown" because a counter's name would get the suffix _total.
        self.count = Scalar(f"te_{name}_count", "Received.", labels, "unknown")
        self.success = Scalar(f"te_{name}_success", "Answered.", labels, "unknown")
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
        self.groups = {name: TeiGroup(name) for name in GROUPS.values()}
        self.groups["request"] = TeiGroup("request", ("method",))
        self.failures = Scalar("te_request_failure", "Not answered.", ("err",), "unknown")
        self.lengths = Histogram("te_request_input_length", "Tokens in an input.", (), POWERS_OF_2)
        self.queue_size = Scalar("te_queue_size", "Inputs that wait.", (), "gauge")
        self.batch_size = Histogram("te_batch_next_size", "Inputs in a batch.", (), POWERS_OF_2)
        self.batch_tokens = Histogram("te_batch_next_tokens", "Tokens in a batch.", (), POWERS_OF_2)

    def add(self, record: RequestRecord) -> None:
        is_other_task = record.task and record.task not in GROUPS
        if is_other_task or record.route.endswith(OTHER_ROUTES) or not record.is_routed:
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
