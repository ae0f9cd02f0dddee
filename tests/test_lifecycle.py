"""Starting and stopping: downloads, probes, signals, and one-line errors."""

import json
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
from sentence_transformers.sentence_transformer import modules

from tests.checkpoints import save_embedder
from tests.hub import REPO, commit_of, hub_serving
from tests.server_process import (
    PATIENT_MS,
    TIMEOUT_S,
    command,
    count_queued,
    eventually,
    free_port,
    frozen,
    run_server,
)


def slow_tier(window_ms):
    return f"tiers.slow = {{ window_ms = {window_ms}, max_queue_ms = {PATIENT_MS} }}"


def fails_with(*arguments, env=None):
    """Runs a `headway serve` that must fail to start, and returns its error line."""
    done = command("serve", "--port", 0, *arguments, env=env)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("headway: ")
    return done.stderr.splitlines()[-1]


def status_of(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, timeout=TIMEOUT_S).status_code


def test_with_no_arguments_the_server_starts_and_prints_a_call_that_works(tmp_path):
    (tmp_path / "state").mkdir()
    with run_server(tmp_path, patient=False) as server:
        call = re.search(r"Try: (.*)", server.output)[1]
        reply = subprocess.run(call, shell=True, capture_output=True, check=True)
        assert len(json.loads(reply.stdout)["data"][0]["embedding"]) == 384
        assert "libtorch" not in str(psutil.Process(server.process.pid).memory_maps())
    assert len(list((tmp_path / "state/costs").glob("*.json"))) == 1


def test_probes_are_answered_while_a_model_downloads(tmp_path, tiny):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with hub_serving(tmp_path / "hf", {"main": tiny}) as hub:
        hub.open.clear()
        with run_server(tmp_path, REPO, "--port", port, env=hub.env, wait=False) as server:
            assert eventually(lambda: status_of(f"{url}/health/live")) == 200
            health = httpx.get(f"{url}/health", timeout=TIMEOUT_S)
            assert (health.status_code, health.json()["models"]) == (503, {REPO: "loading"})
            early = httpx.post(f"{url}/v1/embeddings", json={"input": "a"}, timeout=TIMEOUT_S)
            assert (early.status_code, early.headers["retry-after"]) == (503, "2")
            hub.open.set()
            server.wait_until_ready()
            assert status_of(f"{url}/health") == 200
            assert "100%" in server.output


def test_sigint_stops_the_server_during_a_download(tmp_path, tiny):
    with hub_serving(tmp_path / "hf", {"main": tiny}) as hub:
        hub.open.clear()
        with run_server(tmp_path, REPO, env=hub.env, wait=False) as server:
            eventually(lambda: "Fetching" in server.output)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 0


def test_revisions_a_gated_model_and_starting_offline(tmp_path, tiny):
    old = save_embedder(tmp_path / "old", [modules.Pooling(64), modules.Dense(64, 8)])
    sources = [REPO, f"{REPO}@v1", f"{REPO}@{commit_of('v1')}"]

    def widths(env):
        with run_server(tmp_path, *sources, env=env) as server:
            return [server.embed("a", source).shape[1] for source in sources]

    with hub_serving(tmp_path / "hf", {"main": tiny, "v1": old}, token="hf_secret") as hub:
        assert re.search("gated.*HF_TOKEN", fails_with(REPO, env=hub.env))
        assert "no revision 'v9'" in fails_with(f"{REPO}@v9", env=hub.env)
        assert "org/absent is not a folder" in fails_with("org/absent", env=hub.env)
        assert widths(hub.env | {"HF_TOKEN": "hf_secret"}) == [64, 8, 8]
    assert widths(hub.env) == [64, 8, 8]
    assert widths(hub.env | {"HF_HUB_OFFLINE": "1"}) == [64, 8, 8]
    assert "not in the cache" in fails_with("org/absent", env=hub.env)


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in fails_with(tiny, "--port", port)


def test_checkpoints_that_cannot_be_served(tmp_path, tiny):
    assert "neither a folder nor" in fails_with(tmp_path / "absent")
    assert "has no config.json" in fails_with(tmp_path)
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "model.safetensors" in fails_with(broken)
    assert "no device cuda:99" in fails_with(tiny, "--device", "cuda:99")


def test_an_optional_model_may_fail_and_an_impossible_target_is_announced(tmp_path, tiny):
    config = f"""
        models.good.source = "{tiny}"
        models.bad = {{ source = "/absent", required = false }}
        tiers.instant.first_output_ms = 0.001
    """
    with run_server(tmp_path, config=config) as server:
        health = server.http.get("/health")
        assert health.status_code == 200
        assert health.json()["models"] == {"good": "ready", "bad": "failed"}
        for model, status in [("bad", 503), (None, 200), ("good", 200)]:
            reply = server.http.post("/v1/embeddings", json={"input": "a", "model": model})
            assert reply.status_code == status
        assert "cannot meet the instant tier's" in server.output


def waiting_request(server, pool):
    """Queues a request that waits out the slow tier's window. Returns its future status line."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = b"POST /v1/embeddings HTTP/1.1\r\nx-headway-tier: slow\r\ncontent-length: 13\r\n\r\n"
    connection.sendall(head + b'{"input":"a"}')
    eventually(lambda: count_queued(server) == 1)
    return pool.submit(lambda: connection.makefile().readline())


def test_sigterm_drains(tmp_path, tiny):
    config = f"server.drain_delay_s = 10\nserver.drain_timeout_s = 300\n{slow_tier(12_000)}"
    with run_server(tmp_path, tiny, config=config) as server, ThreadPoolExecutor() as pool:
        [worker] = psutil.Process(server.process.pid).children()
        reply = waiting_request(server, pool)
        server.process.terminate()
        eventually(lambda: server.http.get("/health").json()["status"] == "stopping")
        assert status_of(f"{server.url}/health") == 503
        late = httpx.post(f"{server.url}/embed", json={"inputs": "a"}, timeout=TIMEOUT_S)
        assert late.status_code == 200
        assert "200" in reply.result()
        assert server.process.wait(120) == 0
        assert not worker.is_running()


def test_a_request_that_outlasts_the_drain_gets_503(tmp_path, tiny):
    config = f"server.drain_timeout_s = 0\nserver.drain_delay_s = 0\n{slow_tier(600_000)}"
    with run_server(tmp_path, tiny, config=config) as server, ThreadPoolExecutor() as pool:
        reply = waiting_request(server, pool)
        server.process.terminate()
        assert "503" in reply.result()
        assert server.process.wait(120) == 0


def test_a_public_address_needs_keys_or_allow_anonymous(tiny):
    assert "--allow-anonymous" in fails_with(tiny, "--host", "0.0.0.0")
    assert "is empty" in command("serve", tiny, env={"HEADWAY_API_KEY": ""}).stderr


def test_the_worker_does_not_outlive_a_killed_front(tmp_path, tiny):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with run_server(tmp_path, tiny) as server:
        [worker] = psutil.Process(server.process.pid).children()
        family = [worker, *worker.children()]
        assert not any(map(gone, family))
        worker.suspend()  # so that it cannot exit by itself
        server.process.kill()
        eventually(lambda: all(map(gone, family)))


def test_a_queue_limit_fires_while_the_worker_is_stuck(tmp_path, tiny):
    def post(text):
        return server.http.post("/v1/embeddings", json={"input": text})

    config = "tiers.interactive.max_queue_ms = 200\nworkers.main.hang_timeout_s = 600"
    with run_server(tmp_path, tiny, config=config) as server, frozen(server.worker):
        with ThreadPoolExecutor(50) as pool:  # enough to fill the socket to the worker
            replies = list(pool.map(post, ["long " * 5000] + ["short " * 60] * 600))
        assert {(r.status_code, r.headers["retry-after"]) for r in replies} == {(429, "1")}


@pytest.mark.parametrize(
    "arguments",
    [["--port", "eighty"], ["--max-batch-tokens", "0"], ["a", "b", "--revision", "c"], ["--what"]],
)
def test_invalid_arguments(arguments):
    done = command("serve", *arguments)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
