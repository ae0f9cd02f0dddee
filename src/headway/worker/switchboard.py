"""Joins several fronts' links to one worker, and routes each report to the front that awaits it.

The owner starts the worker, loads its models and watches its health. Other links attach later.
"""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic

from msgspec import structs

from headway.protocol import messages
from headway.protocol.messages import FRONT_SHIFT, BatchStats, Command, Heartbeat, Report
from headway.scheduling import Event
from headway.scheduling.peer_load import MAX_PROMPTS, CachedPrompt, LoadSummary

log = logging.getLogger("headway.worker")

OWNER = 0  # its front number
MAX_SILENT_PINGS = 15  # of the owner's, in which a front has sent nothing
MIN_PING_GAP_S = 0.5  # pings that piled up while the worker was stalled count as one
ABOUT_A_JOB = Event | messages.KVBlocks


class FrontLink(ABC):
    def __init__(self) -> None:
        self.front: int | None = None  # None unless it is attached
        self.silent_pings = 0
        self.playbacks: set[int] = set()  # they outlive their jobs
        self.load: LoadSummary | None = None  # None for a front that has no workers to compare
        self.peer_prompts: deque[CachedPrompt] = deque(maxlen=4 * MAX_PROMPTS)

    @abstractmethod
    def send(self, reports: Sequence[Report]) -> None:
        """Any thread may call it. It never waits, so that one stalled front holds up no other."""

    @abstractmethod
    def close(self) -> None: ...


Arrival = tuple[FrontLink, list[Command] | None]  # None: the front has hung up


class Switchboard:
    """One thread iterates over `commands`, and any thread may call `publish`."""

    def __init__(self, owner: FrontLink) -> None:
        self._owner, owner.front = owner, OWNER
        self._links = {OWNER: owner}  # replaced and never changed, since lanes read it
        self._heartbeat, self._pinged = Heartbeat(), 0.0

    def commands(self, arrivals: Iterable[Arrival]) -> Iterator[list[Command]]:
        """The commands for the worker. They end when the owner hangs up."""
        for link, commands in arrivals:
            if commands is None:
                if link is self._owner:
                    return
                yield from self._detach(link)
                continue
            if commands and isinstance(first := commands[0], messages.Attach):
                yield from self._attach(link, first.front)
                commands = commands[1:]
            if link.front is None:
                continue
            link.silent_pings = 0
            if passed := [each for each in commands if not self._intercept(link, each)]:
                yield passed
            for silent in [e for e in self._links.values() if e.silent_pings > MAX_SILENT_PINGS]:
                log.warning("a front has gone silent, so its requests are cancelled")
                yield from self._detach(silent)

    def publish(self, reports: Sequence[Report]) -> None:
        links = self._links
        routed: defaultdict[int, list[Report]] = defaultdict(list)
        for report in reports:
            if isinstance(report, ABOUT_A_JOB):
                routed[report.job >> FRONT_SHIFT].append(report)
            elif isinstance(report, messages.Reply):
                routed[report.id >> FRONT_SHIFT].append(report)
            elif isinstance(report, messages.Started):
                for front in {job >> FRONT_SHIFT for job in report.jobs}:
                    routed[front].append(report)
            elif isinstance(report, BatchStats):
                for front, stats in _copies(report, links):
                    routed[front].append(stats)
            else:
                self._heartbeat = report if isinstance(report, Heartbeat) else self._heartbeat
                for front in links:
                    routed[front].append(report)
        for front, own in routed.items():
            if link := links.get(front):
                link.send(own)

    def _intercept(self, link: FrontLink, command: Command) -> bool:
        """Returns whether the command has been dealt with, and so is not for the worker."""
        if isinstance(command, messages.Submit):  # the most frequent, by far
            return False
        if isinstance(command, messages.Cancel):
            link.playbacks.difference_update(command.ids)
        elif isinstance(command, messages.Speak):
            link.playbacks.add(command.playback.id)
        elif isinstance(command, messages.ShareLoad):
            self._share_load(link, command)
            return True
        elif isinstance(command, messages.Ping):
            if link is not self._owner:  # the worker measures a stuck batch in the owner's pings
                link.send([self._heartbeat])
                return True
            if monotonic() - self._pinged >= MIN_PING_GAP_S:
                self._pinged = monotonic()
                for other in self._others(link):
                    other.silent_pings += 1
        return False

    def _share_load(self, link: FrontLink, command: messages.ShareLoad) -> None:
        link.load, others = command.load, self._others(link)
        for other in others if command.prompts else ():
            other.peer_prompts += command.prompts
        loads = [other.load for other in others if other.load is not None]
        link.send([messages.PeerLoads(command.id, loads, [*link.peer_prompts])])
        link.peer_prompts.clear()

    def _others(self, link: FrontLink) -> list[FrontLink]:
        return [other for other in self._links.values() if other is not link]

    def _attach(self, link: FrontLink, front: int) -> Iterator[list[Command]]:
        if old := self._links.get(front):  # the front has seen that link fail before we have
            yield from self._detach(old)
        link.front, self._links = front, self._links | {front: link}

    def _detach(self, link: FrontLink) -> Iterator[list[Command]]:
        front, link.front = link.front, None
        link.close()
        if front is not None:
            self._links = {each: other for each, other in self._links.items() if each != front}
            yield [messages.CancelFront(front, [*link.playbacks])]


def _copies(batch: BatchStats, links: dict[int, FrontLink]) -> Iterator[tuple[int, BatchStats]]:
    """One front counts the batch. Those with jobs in it, or that compare workers, get a copy."""
    fronts = {job >> FRONT_SHIFT for job in batch.jobs} & links.keys()
    counter = next(iter(fronts)) if fronts else max(links)
    yield counter, batch
    fronts.update([front for front, link in links.items() if link.load is not None])
    if others := fronts - {counter}:
        copy = structs.replace(batch, is_copy=True)
        yield from ((front, copy) for front in others)
