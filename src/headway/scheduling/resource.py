"""The interface to whatever a job must hold before it is batched."""

from collections.abc import Iterable, Sequence
from math import inf

from headway.scheduling.backlog import JobEntry
from headway.scheduling.jobs import Batch, Job, Result, Slice


class Resource:
    """KV memory or real-time capacity. This base class never makes a job wait."""

    def count_cached(self, jobs: Sequence[Job]) -> None:
        """Sets `done` to the tokens that each of a new request's jobs will not have to compute."""

    def is_underway(self, job: Job) -> bool:
        """Whether the job continues a stream that has begun, and so may not be refused."""
        return False

    def retry_after_ms(self, job: Job) -> float | None:
        """None, unless a new job would wait too long for the resource."""
        return None

    def acquire(self, entry: JobEntry, now: float) -> bool:
        """Whether the job holds the resource at once. If not, `settle` grants it later."""
        return True

    def settle(self, now: float) -> Iterable[tuple[JobEntry, bool]]:
        """Grants and preempts. Returns each job affected, and whether it now holds the resource."""
        return ()

    def urgent_job(self, now: float) -> JobEntry | None:
        """A job that must run next, whatever the fair order says."""
        return None

    def skip_cached(self, entry: JobEntry) -> bool:
        """Called before each prefill chunk, to skip what other jobs have computed meanwhile.

        Returns whether the job should sit this step out, because a launched step computes more.
        """
        return False

    def block_tables(
        self, entries: Sequence[JobEntry], slices: Sequence[Slice]
    ) -> Sequence[Sequence[int]]:
        return ()

    def run_ahead(self, slices: Sequence[Slice], now: float) -> bool:
        """Called when a step is launched. Returns whether its jobs may join the next one now."""
        return True

    def on_dispatch(self, batch: Batch) -> float:
        """Called for a batch of any model. Returns a deadline that no pause may make it miss."""
        return inf

    def learn(
        self, slices: Sequence[Slice], used_ms: Sequence[float], results: Sequence[Result]
    ) -> None:
        """Called with each job's part of a batch that ran while all lanes were busy."""

    def on_computed(
        self, entries: Sequence[JobEntry], slices: Sequence[Slice], results: Sequence[Result]
    ) -> None:
        """Called when a batch's results are known."""

    def advance(self, entry: JobEntry, result: Result, now: float) -> None:
        """Called when a job has moved past a slice, which may be before the slice is computed."""

    def extend(self, entries: Sequence[JobEntry]) -> None:
        """Takes the place of `advance` for streams that have grown."""

    def next_due_ms(self, job: Job, now: float) -> float:
        """The deadline of the next output of a job that has just given one."""
        return now + job.tier.gap_ms

    def release(self, entry: JobEntry) -> None:
        """Called when a job ends, whether or not it holds the resource."""

    def cancel(self, ids: Sequence[int]) -> None:
        """Frees whatever is held under these ids and outlives a job."""
