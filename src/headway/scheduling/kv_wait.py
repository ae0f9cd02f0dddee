"""Predicts how long a new request would wait for KV blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from headway.scheduling.backlog import JobEntry
from headway.scheduling.blocks import BLOCK, blocks_for
from headway.scheduling.jobs import Job
from headway.scheduling.kv_cache import PREEMPTION_MARGIN, KVCacheManager
from headway.scheduling.plan import TYPICAL_OUTPUT_TOKENS, ModelPlan
from headway.scheduling.shares import Flow

SAMPLED_JOBS = 32  # of a flow's waiting jobs, which keeps the decision quick
SPARE_BLOCKS = 1.5  # of a job: one to grow into, and half of its last
LEARNING_RATE = 0.1
OVERRUN = 0.25  # a long output is expected to grow by this fraction of what it has


@dataclass(slots=True)
class OutputLengths:
    """How many tokens one flow's jobs generate, where `max_new_tokens` does not stop them."""

    typical: float = TYPICAL_OUTPUT_TOKENS
    seen: int = 0

    def learn(self, job: Job) -> None:
        made = job.generated + 1
        if made < job.max_new_tokens or made > self.typical:
            self.seen += 1
            self.typical += max(1 / self.seen, LEARNING_RATE) * (made - self.typical)

    def left(self, max_new_tokens: int, made: int = 0) -> float:
        """The tokens that a job has yet to generate."""
        return max(min(max_new_tokens - made, max(self.typical - made, OVERRUN * made)), 1)


class KVDemand(NamedTuple):
    """Jobs of one size that have no blocks yet."""

    tokens: int  # of each prompt, not counting a cached prefix
    max_new_tokens: int
    jobs: float

    @property
    def blocks(self) -> int:
        return blocks_for(self.tokens) + 1  # each job keeps a spare one


def predict_kv_wait(
    cache: KVCacheManager,
    plan: ModelPlan,
    flow: Flow,
    weight: float,
    new: KVDemand,
    preparing: Sequence[KVDemand],
    outputs_of: Callable[[Flow], OutputLengths],
) -> float:
    """The lane time until the new request's first job gets blocks, in ms.

    The flow's share of the cache holds some number of its jobs at once. Each that ends makes room
    for the next, so the wait is a whole number of turns, plus what is left of one running job.
    """
    ahead, most_blocks = _ahead(cache, flow, new, preparing)
    wanted = sum([each.jobs * each.blocks for each in ahead]) + new.blocks - 1
    if wanted <= cache.room:
        return 0
    held = cache.reserved_by_job()
    own = [entry for entry in held if entry.flow is flow and held[entry] <= most_blocks]
    others = {other: blocks for other, blocks in cache.reserved.items() if other is not flow}
    least_load = PREEMPTION_MARGIN * (cache.reserved[flow] + wanted) / weight
    preemptible = sum([max(blocks - least_load * f.weight, 0) for f, blocks in others.items()])
    if (lacking := wanted - cache.room - preemptible) <= 0:
        return 0
    if not ahead:
        return _freed_in_ms(plan, held, lacking, outputs_of)

    jobs, outputs = sum([each.jobs for each in ahead]), outputs_of(flow)
    prompt = sum([each.jobs * each.tokens for each in ahead]) / jobs
    steps = sum([each.jobs * outputs.left(each.max_new_tokens) for each in ahead]) / jobs
    tokens = int(prompt + steps / 2)  # of a job that is halfway through
    share = min(_share(cache.pool.size, weight, others), most_blocks)
    blocks = tokens / BLOCK + SPARE_BLOCKS
    slots = max(int(share / blocks), len(own), 1)
    free, needed = slots - len(own), min(max(int(new.blocks / blocks), 1), slots)
    turns, slot = divmod(round(jobs) + needed - 1 - free, slots)
    if turns < 0:
        return 0
    context = sum([entry.job.tokens for entry in held]) + free * tokens
    step_ms = _step_ms(plan, len(held) + free, context)
    prefill_ms = slots * plan.price_ms(int(prompt))
    left = [*sorted([outputs.left(e.job.max_new_tokens, e.job.generated) for e in own]), steps]
    last = left[min(slot, len(own))]
    return (turns * steps + last) * step_ms + (turns + min(last / steps, 1)) * prefill_ms


def _freed_in_ms(
    plan: ModelPlan,
    held: Mapping[JobEntry, int],
    blocks: float,
    outputs_of: Callable[[Flow], OutputLengths],
) -> float:
    """When enough jobs will have ended, in any flows, to free this many blocks."""
    step_ms, ends = _step_ms(plan, len(held), sum([entry.job.tokens for entry in held])), []
    for entry, reserved in held.items():
        job = entry.job
        steps = outputs_of(entry.flow).left(job.max_new_tokens, job.generated)
        ends.append((plan.price_ms(job.pending, job.done) + steps * step_ms, reserved + 1))
    for end_ms, freed in sorted(ends):
        if (blocks := blocks - freed) <= 0:
            return end_ms
    return max(ends, default=(0,))[0]


def _ahead(
    cache: KVCacheManager, flow: Flow, new: KVDemand, preparing: Sequence[KVDemand]
) -> tuple[list[KVDemand], float]:
    """The flow's jobs that get blocks before the new one, and the most blocks that they share."""
    waiting = cache.waiting(flow)
    sample = [each.job for each in islice(waiting, 0, None, len(waiting) // SAMPLED_JOBS + 1)]
    jobs = len(waiting) / max(len(sample), 1)
    ahead = [KVDemand(j.pending, j.max_new_tokens - j.generated, jobs) for j in sample]
    ahead += preparing
    oldest = ahead[0].blocks if ahead else 0
    bypass = min(oldest // PREEMPTION_MARGIN, cache.pool.size - oldest)
    if new.blocks <= bypass:
        return [each for each in ahead if each.blocks <= min(2 * new.blocks, bypass)], bypass
    return ahead, cache.pool.size


def _share(size: int, weight: float, others: Mapping[Flow, int]) -> float:
    """A flow's blocks: its share by weight, or all that the other flows leave."""
    total_weight = weight + sum([other.weight for other in others])
    return max(size * weight / total_weight, size - sum(others.values()))


def _step_ms(plan: ModelPlan, rows: int, context: int) -> float:
    """The time in which each of these streams gets a token."""
    return max(rows / plan.max_rows, 1) * plan.cost.fixed_ms + plan.cost.marginal_ms(rows, context)
