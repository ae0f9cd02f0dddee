"""Reloads the configuration file while the server runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol

from headway.config import Config
from headway.errors import SetupError, one_line
from headway.store.tenants import warn_of_keyless

log = logging.getLogger(__name__)

POLL_S = 0.5
KEYS = {"api_keys", "admin_keys", "gateway_keys"}


class Reloadable(Protocol):
    """A service, or the supervisor of several."""

    config: Config
    reload_error: str | None

    def reconfigure(self, config: Config) -> None: ...


class Reloader:
    def __init__(self, service: Reloadable, file: Path | None, read: Callable[[], Config]) -> None:
        self.requested = asyncio.Event()
        self._service, self._file, self._read = service, file, read
        self._wanted = service.config  # as last read, even if it was refused
        self._loaded = self._stamps()

    async def watch(self) -> NoReturn:
        """A file must be unchanged between two polls, in case it is still being written."""
        seen = self._loaded
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.requested.wait(), POLL_S)
            before, seen = seen, self._stamps()
            if self.requested.is_set() or self._loaded != seen == before:
                self.requested.clear()
                await self._reload()
                self._loaded = {path: seen.get(path, now) for path, now in self._stamps().items()}

    async def _reload(self) -> None:
        try:
            self._wanted = await asyncio.to_thread(self._read)
            self._service.reconfigure(_merged(self._service.config, self._wanted))
        except Exception as error:
            self._service.reload_error = one_line(error)
            log.error("the old configuration stays in force: %s", one_line(error))
        else:
            self._service.reload_error = None
            warn_of_keyless(self._wanted)
            log.info("tenants, keys and tiers are reloaded")

    def _stamps(self) -> dict[Path, object]:
        tenants = [*self._service.config.tenants.values(), *self._wanted.tenants.values()]
        paths = filter(None, [self._file, *(tenant.keys_file for tenant in tenants)])
        return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> object:
    """Follows symbolic links, which is how Kubernetes swaps a file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _merged(old: Config, new: Config) -> Config:
    was_guarded = old.server.admin_keys and not (new.server.admin_keys or new.needs_keys)
    if was_guarded or (old.needs_keys and not new.needs_keys):
        raise SetupError("the new one has no keys, and would let anyone in; restart to allow that")
    server = old.server.model_copy(update=new.server.model_dump(include=KEYS))
    kept = {"server": server, "models": old.models, "routes": old.routes, "workers": old.workers}
    kept |= {"cluster": old.cluster}
    if stale := [name for name, value in kept.items() if value != getattr(new, name)]:
        log.warning("changes under %s need a restart", " and ".join(stale))
    return new.model_copy(update=kept)
