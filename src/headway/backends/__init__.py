"""Where a model's work is queued and run: on local workers, or on an upstream server."""

from typing import Any, Protocol, TypeVar

from headway.backends.handle import RequestHandle
from headway.protocol.messages import Routing


class Work(Protocol):
    """A request that a task has prepared for one kind of back end."""

    @property
    def lengths(self) -> list[int]:
        """The input tokens to charge, by input."""


WorkT = TypeVar("WorkT", bound=Work, contravariant=True)


class Backend(Protocol[WorkT]):
    """One model's queue, and whatever runs the work in it."""

    @property
    def state(self) -> str:
        """Either "ready", or why the model cannot serve now."""

    def lanes(self, tier: str) -> int:
        """How many batches can run at once."""

    def submit(self, routing: Routing, work: WorkT) -> RequestHandle[Any]:
        """Queues the work without waiting. Raises `RequestError` if it is refused at once."""

    async def wait_until_ready(self, tier: str) -> None:
        """Returns once work that was lost may be submitted again."""
