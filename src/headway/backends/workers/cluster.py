"""Workers as Ray actors. Ray places them, restarts them, and carries their messages."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from msgspec import structs

from headway.backends.workers.link import EXIT_WAIT_S, Link
from headway.config import WorkerConfig
from headway.config.schema import ClusterConfig
from headway.errors import SetupError, WorkerLost, one_line
from headway.protocol import messages
from headway.protocol.messages import BatchStats, Command, ImportBlocks, KVBlocks, Report

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # or SIGTERM aborts, instead of draining
try:
    import ray
    from ray.exceptions import ActorDiedError, RayError
except ImportError:
    raise SetupError('[cluster] needs Ray: pip install ".[cluster]" in Headway\'s folder') from None

from headway.worker.actor import MAX_LINKS, Actor

__all__ = ["RayError", "ray"]  # imported with the settings above

log = logging.getLogger(__name__)
# Ray would warn, in each front, that it has left that signal to us.
logging.getLogger("ray._private.worker").addFilter(lambda line: "SIGTERM" not in str(line.msg))

RETRY_S, WARN_AFTER_S = 0.5, 20
NAMESPACE = "headway"  # of the actors that other processes find by name


async def join(config: ClusterConfig) -> list[dict[str, float]]:
    """Returns each node's resources."""

    def connect() -> list[dict[str, float]]:
        if not ray.is_initialized():
            ray.init(config.ray, logging_level=logging.WARNING)
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node["Resources"] for node in nodes if node["Alive"]]

    try:
        return await asyncio.to_thread(connect)
    except Exception as error:
        raise SetupError(f"cannot join Ray at {config.ray}: {one_line(error)}") from None


def front_number() -> int:
    """Each process that joins is a job to Ray, which numbers them over the whole cluster."""
    job = bytes.fromhex(ray.get_runtime_context().get_job_id())
    return 1 + int.from_bytes(job, "little") % messages.MAX_FRONT_NUMBER


def resources(config: WorkerConfig, nodes: list[dict[str, float]]) -> tuple[int, int]:
    """A worker's CPUs and GPUs: by default a GPU and its share of a node, or a whole node."""
    with_gpus = [node for node in nodes if node.get("GPU")]
    gpus = int(bool(with_gpus) if config.device == "auto" else config.device != "cpu")
    offers = [n.get("CPU", 0) / (n["GPU"] if gpus else 1) for n in (with_gpus if gpus else nodes)]
    return config.threads or max(int(min(filter(None, offers), default=1)), 1), gpus


class RaySession(Link):
    """An actor's threads may reorder calls, so only one batch of commands is sent at a time."""

    is_open = has_exited = False
    unsent_bytes = 0

    def __init__(self) -> None:
        self._actor: Any = None
        self._sending: asyncio.Task[None] | None = None

    def send(self, command: Command) -> None:
        if not self.is_open:
            return
        if isinstance(command, ImportBlocks):  # in a list, the reference is passed on as it is
            bare = structs.replace(command, blocks=structs.replace(command.blocks, data=b""))
            method = self._actor.import_blocks.options(concurrency_group="blocks")
            method.remote(self._session, messages.encode(bare), [command.blocks.data])
            return
        self._unsent.append(messages.encode(command))
        self.unsent_bytes += len(self._unsent[-1])
        self._sending = self._sending or asyncio.create_task(self._flush())

    async def reports(self) -> AsyncIterator[list[Report]]:
        while (reports := await self._inbox.get()) is not None:
            yield reports

    def _begin(self, session: str) -> None:
        self._session, self.is_open, self.has_exited, self.unsent_bytes = session, True, False, 0
        self._unsent: list[bytes] = []
        self._inbox: asyncio.Queue[list[Report] | None] = asyncio.Queue()
        self._reading = asyncio.create_task(self._read())

    def _close(self) -> None:
        self.is_open, self.has_exited = False, True
        for task in filter(None, [self._reading, self._sending]):
            task.cancel()  # or it could close the next session
        self._sending = None
        self._inbox.put_nowait(None)

    async def _flush(self) -> None:
        try:
            while self._unsent and self.is_open:
                bundle, self._unsent = self._unsent, []
                await self._actor.take.remote(self._session, bundle)
                self.unsent_bytes -= sum(map(len, bundle))
        except RayError:
            self._close()
        finally:
            self._sending = None

    async def _read(self) -> None:
        stream = self._actor.reports.options(concurrency_group="reports", num_returns="streaming")
        try:
            is_ours = True
            while is_ours:
                is_ours = False
                async for item in stream.remote(self._session):
                    (body, references), is_ours = await item, True
                    reports = messages.decode_reports(body)
                    self._inbox.put_nowait([_to_local(each, references) for each in reports])
        except RayError:
            pass
        finally:
            self._close()


class RayLink(RaySession):
    """Starts a worker, and links to it. Other fronts can link to a shared one."""

    def __init__(
        self, config: WorkerConfig, nodes: list[dict[str, float]], *, is_shared: bool = False
    ) -> None:
        super().__init__()
        self._cpus, self._gpus = resources(config, nodes)
        self._is_shared = is_shared

    async def open(self) -> None:
        """An actor serves only one session, so an actor that was used before is restarted."""
        while True:
            self._actor = actor = self._actor or self._create()
            session = secrets.token_hex(8)
            try:
                if await self._wait_for_resources(actor.open.remote(session)):
                    break
                ray.kill(actor, no_restart=False)
            except ActorDiedError as error:
                self.release()
                if error.actor_init_failed:
                    raise SetupError(f"Ray could not start a worker: {one_line(error)}") from None
            except RayError:
                pass  # the actor is moving to another node
            await asyncio.sleep(RETRY_S)
        self.address = f"{self._name}/{session}"
        self._begin(session)

    def release(self) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._actor, self.is_open = None, False

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> None:
        if self.is_open:
            with suppress(RayError):
                ray.kill(self._actor, no_restart=False)
        self._close()

    def _create(self) -> Any:
        groups = {"reports": MAX_LINKS if self._is_shared else 1, "blocks": 1}
        remote: Any = ray.remote
        actors = remote(max_restarts=-1, concurrency_groups=groups)(Actor)
        self._name = f"worker-{secrets.token_hex(8)}"
        named = {"name": self._name, "namespace": NAMESPACE} if self._is_shared else {}
        placed = actors.options(num_cpus=self._cpus, num_gpus=self._gpus, **named)
        return placed.remote(self._cpus, self._gpus)

    async def _wait_for_resources(self, answer: Any) -> Any:
        waiting = asyncio.ensure_future(answer)
        try:
            if not (await asyncio.wait([waiting], timeout=WARN_AFTER_S))[0]:
                log.warning("waiting for Ray to find %d CPUs and %d GPUs", self._cpus, self._gpus)
            return await waiting
        finally:
            waiting.cancel()  # or stopping the server now would log the actor's death as a bug


class AttachedRayLink(RaySession):
    """Links to the actor at `address`, which a supervisor has started."""

    def __init__(self, front: int) -> None:
        super().__init__()
        self._front = front

    async def open(self) -> None:
        name, _, owner_session = (self.address or "").partition("/")
        session = secrets.token_hex(8)
        with suppress(RayError, ValueError, TimeoutError):  # ValueError: no actor has the name
            self._actor = await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
            attaching = self._actor.attach.remote(owner_session, session, self._front)
            if await asyncio.wait_for(attaching, WARN_AFTER_S):
                return self._begin(session)
        raise WorkerLost

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> None:
        self._actor.detach.remote(self._session)
        self._close()


def _to_local(report: Report, references: list[Any]) -> Report:
    if isinstance(report, KVBlocks):
        return structs.replace(report, data=references[report.data])
    if isinstance(report, BatchStats):  # its times are by another machine's clock
        now, span_ms = 1000 * time.monotonic(), report.ended_ms - report.started_ms
        return structs.replace(report, started_ms=now - span_ms, ended_ms=now)
    return report
