"""Four fronts on one port, with real processes. The tests share a server, and the last stops it."""

import signal
import sys
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from headway.backends.workers.shared_pool import SHARE_EVERY_S
from headway.errors import SetupError
from headway.supervisor.port import SharedPort
from tests import pool_checks
from tests.admin_client import run_admin_server
from tests.checkpoints import link_decoder
from tests.front_client import tenants
from tests.pool_checks import prompt, story
from tests.server_process import TIMEOUT_S, eventually, free_port, frozen, run_server
from tests.several_fronts import (
    FrontConnection,
    clients_of,
    connect_to,
    fronts_of,
    is_gone,
    post_to_each,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several fronts need Linux")

COMPLETIONS, WORKERS, QUEUE = "/v1/completions", "/admin/workers", "/admin/queue"
BATCHES = "headway_batch_size_count"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fronts")
    llm = link_decoder(folder / "llm", positions=2**16)
    config = f"""
        server.drain_delay_s = 0
        models.clocked.runner = "tests.own_runners:Clocked"
        models.clocked.source = "{folder}"
        models.clocked.max_batch_size = 16
        models.llm = {{ source = "{llm}", max_batch_tokens = 100 }}
        models.absent = {{ source = "/absent", required = false }}
        workers.p = {{ role = "prefill", models = "llm", min_prompt_tokens = 64 }}
        workers.d = {{ role = "decode", lanes = 1 }}
        {tenants(a="weight = 3", b="", holder="")}
    """
    with run_admin_server(folder, config, "--fronts", 4) as server:
        yield server


def decode_worker(server):
    return max(server.workers, key=lambda each: (each.create_time(), each.pid))


def computed(connection, body):
    """Completes a prompt. Returns the tokens that each worker computed for it."""

    def totals():
        return {w["name"]: w["computed_tokens"] for w in connection.admin(WORKERS)["workers"]}

    before = totals()
    assert connection.post("a", body, COMPLETIONS)[0] == 200
    return {name: total - before[name] for name, total in totals().items()}


def kv_use(server):
    return pool_checks.workers(server)["d"]["kv_cache_use"].get("llm", 0)


def test_connections_spread_over_fronts_that_all_serve(server):
    connections = [FrontConnection(server) for _ in range(120)]
    addresses = {connection.address for connection in connections}
    counts = [len(addresses & clients_of(front)) for front in fronts_of(server)]
    for size, connection in enumerate(connections, 1):
        connection.send_json("a", {"input": "x" * size})
    for size, connection in enumerate(connections, 1):
        assert connection.reply()[1]["data"][0]["embedding"] == [size, 1]
        connection.close()
    assert len(counts) == 4
    assert min(counts) >= 8  # of 30 expected: fewer has a chance of 1 in a million
    for line in ("ready at", "faulty is ready", "cannot serve absent"):
        assert server.output.count(line) == 1
    assert all("libtorch" not in str(front.memory_maps()) for front in fronts_of(server))


def test_health_fails_until_every_front_is_ready(tmp_path):
    def health_once_loaded():
        with suppress(httpx.TimeoutException):  # it reached the frozen front
            reply = httpx.get(f"http://127.0.0.1:{port}/health", timeout=0.3)
            return reply.json()["models"] == {"m": "ready"} and reply.status_code

    port = free_port()
    config = f'models.m = {{ runner = "tests.own_runners:Recorder", source = "{tmp_path}" }}'
    with run_server(tmp_path, "--fronts", 2, "--port", port, config=config, wait=False) as server:
        eventually(lambda: len(fronts_of(server)) == 2)
        with frozen(fronts_of(server)[1]):
            assert eventually(health_once_loaded) == 503
        server.wait_until_ready()
        eventually(lambda: health_once_loaded() == 200)


def test_another_server_cannot_take_a_share_of_the_port(server):
    with pytest.raises(SetupError, match="is in use"):
        SharedPort("127.0.0.1", server.http.base_url.port, "--port")


def test_shares_hold_between_tenants_that_use_different_fronts(server):
    """The lighter tenant has three of the four fronts. The text "wait" stops the clock."""

    def used_s(tenant):
        return server.metric("headway_device_seconds_total", tenant=tenant, model="clocked")

    inputs = [["a"] * 1500 + ["wait"], *[["b"] * 400] * 3]
    connections = [connect_to(server, front) for front in fronts_of(server)]
    with closing(FrontConnection(server)) as holder:
        with server.holding():
            holder.send_json("holder", {"input": "hold"})
            eventually(lambda: server.batches()[-1] == ["hold"])
            (server.folder / "starts").unlink(missing_ok=True)
            for connection, tenant, texts in zip(connections, "abbb", inputs, strict=True):
                body = {"model": "clocked", "input": texts, "service_tier": "flex"}  # no deadlines
                connection.send_json(tenant, body)
            eventually(lambda: server.admin("/dashboard/state").json()["waiting"] == 2701)
        eventually(lambda: "wait" in server.batches()[-1])
    starts = np.loadtxt(server.folder / "starts")
    longest_s = np.diff(starts).max()  # a tenant may be ahead by a batch, however long that stalled
    try:
        eventually(lambda: server.metric(BATCHES, model="clocked") == len(starts) - 1)
        assert abs(used_s("a") / 3 - used_s("b")) <= 0.05 * used_s("b") + longest_s
    finally:
        (server.folder / "ready").touch()
    for connection in connections:
        assert connection.reply()[0] == 200
        connection.close()


def test_kv_blocks_move_between_workers_through_any_front(server):
    for seed, front in enumerate(fronts_of(server)):
        with closing(connect_to(server, front)) as connection:
            assert computed(connection, story(prompt(700, seed))) == {"p": 688, "d": 12 + 23}


def test_a_front_knows_what_another_has_had_cached(server):
    def is_known():
        """A prompt that the decode worker is known to have skips the prefill worker."""
        body = story(prompt(700, next(seeds)), 2)
        one.post("a", body, COMPLETIONS)
        time.sleep(4 * SHARE_EVERY_S)
        return computed(other, body) == {"p": 0, "d": 12 + 1}

    seeds = count(100)
    one, other = (connect_to(server, front) for front in fronts_of(server)[:2])
    with closing(one), closing(other):
        eventually(is_known)


def test_sighup_reloads_and_a_change_reaches_every_front(server):
    server.process.send_signal(signal.SIGHUP)  # first, since a change would reload without it
    eventually(lambda: "are reloaded" in server.output)
    file = server.folder / "headway.toml"
    file.write_text(f"{file.read_text()}\n{tenants(c='')}\n")
    eventually(lambda: {s for s, _ in post_to_each(server, "c", {"input": "x"})} == {200})
    file.write_text(f"{file.read_text()}\nwieght = 1")
    eventually(lambda: server.admin("/admin/config").json()["reload_error"])


def test_a_killed_front_is_replaced_and_costs_only_its_own_streams(server):
    def open_stream(front):
        connection = connect_to(server, front)
        connection.send_json("a", story(prompt(20), 60_000, stream=True), COMPLETIONS)
        response = connection.getresponse()
        assert response.readline().startswith(b"data: ")
        return connection, response

    doomed, spared, *_ = before = fronts_of(server)
    helpers = doomed.children()
    (lost, _), (kept, stream) = open_stream(doomed), open_stream(spared)
    server.http.close()  # its connections may be the doomed front's
    doomed.kill()
    eventually(lambda: "ended with status -9" in server.output)
    server.wait_until_ready()
    assert not any(b"error" in stream.readline() for _ in range(200))
    assert len(server.queue()) == 1
    stream.close()
    kept.close()
    eventually(lambda: kv_use(server) == 0)
    assert pool_checks.workers(server)["d"]["computed_tokens"] < 50_000  # it did not just finish
    lost.close()
    eventually(lambda: "is ready again" in server.output)
    assert len(fronts_of(server)) == 4
    assert set(before) - set(fronts_of(server)) == {doomed}
    eventually(lambda: all(map(is_gone, helpers)))
    # The file is invalid by now, so the new front can only have the key from the supervisor.
    assert {status for status, _ in post_to_each(server, "c", {"input": "x"})} == {200}


def test_a_killed_worker_is_replaced_once_and_every_front_links_to_it(server):
    connections = [connect_to(server, front) for front in fronts_of(server)]
    before = len(server.batches())
    with server.holding():
        for connection in connections:
            connection.send_json("a", {"input": "hold"})
        eventually(lambda: len(server.batches()) > before)
        decode_worker(server).kill()
    for connection in connections:
        assert connection.reply()[0] == 200
        connection.close()
    assert server.output.count("the worker d ended with status -9") == 1
    assert len(server.workers) == 2
    assert {n: w["restarts"] for n, w in pool_checks.workers(server).items()} == {"p": 0, "d": 1}


def test_sigterm_drains_every_front_and_leaves_nothing_behind(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    run_dir = Path(decode_worker(server).cmdline()[-1]).parent
    assert run_dir.stat().st_mode & 0o777 == 0o700
    connections = [connect_to(server, front) for front in fronts_of(server)]
    asking = [connect_to(server, front) for front in fronts_of(server)]
    with server.holding():
        for connection in connections:
            connection.send_json("a", {"input": "hold"})
        eventually(lambda: len({r["id"] for c in asking for r in c.admin(QUEUE)["requests"]}) == 4)
        server.process.terminate()
        eventually(lambda: not any(map(is_listening, fronts_of(server))))
    for connection in connections:
        assert connection.reply()[0] == 200
    for connection in [*connections, *asking]:
        connection.close()
    assert server.process.wait(TIMEOUT_S) == 0
    eventually(lambda: all(map(is_gone, family)))
    assert not run_dir.exists()


def is_listening(front):
    return any(each.status == psutil.CONN_LISTEN for each in front.net_connections("tcp4"))
