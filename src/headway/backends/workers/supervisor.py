"""Health checks and restarts of one worker."""

import asyncio
import logging
from typing import NoReturn

from headway.backends.workers.client import WorkerClient
from headway.errors import SetupError, WorkerLost, one_line

log = logging.getLogger(__name__)

PING_S = 1
MAX_MISSED_PINGS = 5  # in a row, after which a worker no longer counts as healthy
STUCK_FRACTION = 0.25  # of the time-out, for a batch that makes no progress
MAX_BACKOFF_S = 30


async def supervise(worker: WorkerClient) -> NoReturn:
    hang_timeout_s = worker.config.hang_timeout_s
    while True:
        hung = await _watch(worker, hang_timeout_s // PING_S)
        worker.set_state("starting")
        status = await worker.link.stop(0 if hung else 1)
        await worker.listening
        fate = "was lost" if status is None else f"ended with status {status}"
        fate = f"made no progress for {hang_timeout_s} s" if hung else fate
        log.error("the worker %s %s; starting another", worker.name, fate)
        worker.restarts += 1
        await start_with_backoff(worker)
        log.info("the worker %s is ready again", worker.name)


async def _watch(worker: WorkerClient, max_pings: int) -> bool:
    """Returns whether the worker hung. Pings are counted, not timed: the front may stall too."""
    while not worker.listening.done() and not worker.link.has_exited:
        if max(worker.missed_pings, worker.heartbeat.stuck) > max_pings:
            return True
        is_stuck = worker.heartbeat.stuck > max(MAX_MISSED_PINGS, STUCK_FRACTION * max_pings)
        is_unresponsive = is_stuck or worker.missed_pings >= MAX_MISSED_PINGS
        worker.set_state("doubtful" if is_unresponsive else "ready")
        worker.ping()
        await asyncio.wait([worker.listening], timeout=PING_S)
    return False


async def start_with_backoff(worker: WorkerClient) -> None:
    backoff_s = 1
    while True:
        try:
            return await worker.start()
        except (SetupError, WorkerLost, OSError) as error:
            log.error(
                "%s did not start: %s; again in %d s", worker.name, one_line(error), backoff_s
            )
        await worker.stop()
        await asyncio.sleep(backoff_s)
        backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
