"""The price of serving a trace on a given number of workers."""

from msgspec import Struct

from headway.tools.advise.search import Trial

HOUR_S = 3600


class TraceCost(Struct):
    workers: int
    is_enough: bool  # whether the workers meet the targets, which may have been relaxed
    per_million_tokens: float  # with every worker paid for the whole time
    per_million_tokens_if_full: float  # paying only for the time that they compute


def cost_of(trial: Trial, span_s: float, hourly_price: float) -> TraceCost:
    ended_s = max((each.request.at_ms + each.total_ms for each in trial.served), default=0) / 1000
    paid_s = trial.workers * max(span_s, ended_s) * trial.share
    per_second = hourly_price / HOUR_S * 1e6 / trial.tokens
    computed_s = trial.run.busy_ms / 1000
    return TraceCost(trial.workers, trial.meets, paid_s * per_second, computed_s * per_second)
