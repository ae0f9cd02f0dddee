"""What happens to a job. Every event but `Output` ends it, and exactly one does."""

from msgspec import Struct


class _Event(Struct, frozen=True, tag=True, array_like=True):
    job: int


class Output(_Event, frozen=True):
    output: bytes


class Finished(_Event, frozen=True):
    output: bytes
    device_ms: float  # its part of the measured time of every batch that it was in
    padding: int  # tokens that were computed beside its own


class Rejected(_Event, frozen=True):
    retry_after_ms: float


class Cancelled(_Event, frozen=True):
    pass


class Failed(_Event, frozen=True):
    error: str


Event = Output | Finished | Rejected | Cancelled | Failed
