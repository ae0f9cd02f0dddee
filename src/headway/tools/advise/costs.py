"""What a trace costs on so many workers."""

from msgspec import Struct

from headway.tools.advise.search import Trial
from headway.tools.outcomes import OK

HOUR_S = 3600


class Cost(Struct):
    workers: int
    is_enough: bool  # for the targets as they were sized, which may have been eased
    per_million_tokens: float  # with every worker paid for the whole time
    per_million_tokens_if_full: float  # paying only for the time that they compute


def cost_of(trial: Trial, span_s: float, hourly_price: float) -> Cost:
    served = [each for each in trial.run.outcomes if each.status == OK]
    tokens = max(sum([each.tokens + each.output for each in served]), 1)
    ended_s = max((each.request.at_ms + each.total_ms for each in served), default=0) / 1000
    paid_s = trial.choice.workers * max(span_s, ended_s) * trial.share
    per_second = hourly_price / HOUR_S * 1e6 / tokens
    computed_s = trial.run.busy_ms / 1000
    return Cost(trial.choice.workers, trial.meets, paid_s * per_second, computed_s * per_second)
