"""A job's events. Every event but `Output` ends the job, and exactly one such event is sent."""

from msgspec import Struct


class _Event(Struct, frozen=True, tag=True, array_like=True, gc=False):
    job: int


class Output(_Event, frozen=True):
    output: bytes


class Finished(_Event, frozen=True):
    output: bytes
    padding: int  # padding tokens that were computed for the job


class Rejected(_Event, frozen=True):
    retry_after_ms: float


class Cancelled(_Event, frozen=True):
    pass


class Failed(_Event, frozen=True):
    error: str


Event = Output | Finished | Rejected | Cancelled | Failed
