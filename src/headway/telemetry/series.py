"""Metric types. Unlike prometheus_client's, they take weights and any name, and use no locks."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

Labels = tuple[str, ...]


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
