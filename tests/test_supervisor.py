"""What the supervisor checks and prepares, without starting a front."""

import fcntl
import os
import socket
import tempfile

import pytest

from headway.config import build_config
from headway.errors import SetupError
from headway.supervisor import supervisor
from headway.supervisor.run_dir import new_run_dir


def test_the_run_dir_has_room_for_sockets_and_is_locked_against_cleaning(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with new_run_dir() as run_dir:
        socket.create_server(str(run_dir / "worker-01234567"), family=socket.AF_UNIX).close()
        descriptor = os.open(run_dir, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as systemd-tmpfiles does
        os.close(descriptor)
    assert not run_dir.exists()


def test_a_reload_that_would_overfill_the_shared_counters_is_refused(tmp_path, monkeypatch):
    def limiting(names):
        tenants = {name: {"keys": [name], "requests_per_minute": 1} for name in names}
        return build_config({"tenants": tenants | {"unlimited": {"keys": ["unlimited"]}}})

    monkeypatch.setattr(supervisor, "MAX_LIMITED_TENANTS", 3)
    running = supervisor.Supervisor(limiting("ab"), 2, [], tmp_path)
    running.reconfigure(accepted := limiting("bc"))
    with pytest.raises(SetupError, match="at most 3 tenants"):
        running.reconfigure(limiting("cd"))
    assert running.config is accepted
    running.reconfigure(limiting("abc"))
