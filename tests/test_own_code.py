"""Custom runners, and remote code that comes with a checkpoint."""

import json
import resource
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.hub import REPO, hub_serving
from tests.server_process import command, cosines, eventually, python_path, run_server

ROOT = Path(__file__).parent.parent
CONFIG = """
models.lengths = {{ runner = "tests.own_runners:Lengths", default = true }}
models.overlap = {{ runner = "tests.own_runners:Overlap", max_batch_size = 2 }}
models.recorder = {{ runner = "tests.own_runners:Recorder", source = "{folder}" }}
workers.main = {{ lanes = 2, hang_timeout_s = 600 }}
tiers.gathering = {{ window_ms = 300, max_queue_ms = 200000 }}
"""
REMOTE_CODE = """
import pathlib
from transformers import BertConfig, BertModel

pathlib.Path({marker!r}).touch()

class OddConfig(BertConfig):
    model_type = "odd"

class OddModel(BertModel):
    config_class = OddConfig

    def forward(self, input_ids, attention_mask):
        return (-super().forward(input_ids, attention_mask)[0],)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(folder):
    with run_server(folder, config=CONFIG.format(folder=folder), cwd=ROOT) as server:
        yield server


def recorder(server, inputs, tier="interactive"):
    body = {"inputs": inputs, "model": "recorder"}
    return server.http.post("/embed", json=body, headers={"x-headway-tier": tier})


def test_the_worked_example(tmp_path):
    messages = ["I was charged twice", "I forgot my password", "Where is my parcel?"]
    with run_server(tmp_path, "--config", "examples/zero_shot.toml", cwd=ROOT) as server:
        reply = server.http.post("/predict", json={"inputs": [[text] for text in messages]})
    assert [labels[0]["label"] for labels in reply.json()] == ["billing", "access", "shipping"]


def test_one_method_is_enough(server):
    assert server.embed(["a b c", "de"], "lengths").tolist() == [[5, 2], [2, 0]]
    assert server.http.post("/tokenize", json={"inputs": "a"}).status_code == 424
    assert server.http.post("/embed_all", json={"inputs": "a"}).status_code == 424
    assert server.http.post("/embed", json={"inputs": [1]}).status_code == 422


def test_documents_are_cut_for_a_runner_with_no_tokenizer(server):
    body = {"query": "a z", "documents": ["a b c d z"], "max_tokens_per_doc": 1, "raw_scores": True}
    assert server.http.post("/v2/rerank", json=body).json()["results"][0]["relevance_score"] == 1


def test_a_reranker_that_yields_and_is_not_thread_safe(server):
    body = {"query": "a b c", "texts": ["c", "a b", "z"] * 100, "raw_scores": True}
    ranks = server.http.post("/rerank", json=body).json()
    assert [rank["score"] for rank in sorted(ranks, key=lambda r: r["index"])] == [1, 2, 0] * 100


@pytest.mark.parametrize(
    ("text", "says"),
    [("raise", "as asked"), ("nan", "NaN"), ("drop", "shape"), ("wide", "vectors of 1")],
)
def test_a_bad_input_fails_its_own_request_alone(server, text, says):
    with ThreadPoolExecutor(3) as pool:
        before, bad, after = pool.map(lambda t: recorder(server, t, "gathering"), ["a", text, "b"])
    assert (bad.status_code, bad.json()["error_type"]) == (424, "Backend")
    assert says in bad.json()["error"]
    assert before.json() == after.json() == recorder(server, "c").json() == [[1.0]]


def test_a_thousand_abandoned_requests_never_reach_the_model(server, folder):
    def seen():
        return (folder / "seen").read_text().splitlines()

    def wait_until_the_worker_has(waiting):
        eventually(lambda: f"\nte_queue_size {waiting}.0\n" in server.http.get("/metrics").text)

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    body = b'{"inputs": "abandoned", "model": "recorder"}'
    request = b"POST /embed HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    with ThreadPoolExecutor(3) as pool:
        held = []
        for lanes in (1, 2):
            held.append(pool.submit(recorder, server, "hold"))
            eventually(lambda lanes=lanes: seen().count("hold") == lanes)
        address = ("127.0.0.1", httpx.URL(server.url).port)
        connections = [socket.create_connection(address) for _ in range(1001)]
        for connection in connections:
            connection.sendall(request)
        wait_until_the_worker_has(waiting=1001)
        for connection in connections[1:]:
            connection.close()
        wait_until_the_worker_has(waiting=1)
        (folder / "go").touch()
        assert [future.result().status_code for future in held] == [200, 200]
    with connections[0] as patient:
        assert b"200 OK" in patient.recv(100)
    assert recorder(server, "afterwards").status_code == 200
    assert seen().count("abandoned") == 1  # the one client that stayed


@pytest.mark.parametrize(
    ("runner", "says"),
    [("absent:Runner", "cannot be imported"), ("own_runners:NoRun", "run method")],
)
def test_a_runner_that_cannot_be_used(runner, says):
    done = command("serve", "--port", 0, "--runner", runner, env=python_path(ROOT / "tests"))
    assert done.returncode == 1
    assert says in done.stderr.splitlines()[-1]


def test_remote_code_runs_only_when_asked_for(tmp_path, tiny):
    odd, marker = shutil.copytree(tiny, tmp_path / "odd"), tmp_path / "ran"
    (odd / "odd.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    own = {"AutoConfig": "odd.OddConfig", "AutoModel": "odd.OddModel"}
    config = json.loads((odd / "config.json").read_text()) | {"model_type": "odd", "auto_map": own}
    (odd / "config.json").write_text(json.dumps(config))
    with hub_serving(tmp_path / "hf", {"main": odd}) as hub:
        for source in (REPO, odd):
            refused = command("serve", "--port", 0, source, env=hub.env)
            assert "--trust-remote-code" in refused.stderr.splitlines()[-1]
        assert not marker.exists()
        with run_server(tmp_path, REPO, tiny, "--trust-remote-code", env=hub.env) as server:
            ours, plain = server.embed("hello", REPO), server.embed("hello", str(tiny))
    assert marker.exists()
    np.testing.assert_allclose(cosines(ours, plain), -1, atol=1e-5)


def test_a_model_that_never_loads_is_given_up_and_cannot_forge_a_log_line(tmp_path):
    config = """
    models."stuck\\nheadway: forged" = { runner = "tests.own_runners:Stuck", required = false }
    workers.main.load_timeout_s = 1
    """
    (tmp_path / "headway.toml").write_text(config)
    env = python_path(ROOT)
    done = command("serve", "--port", 0, "--config", tmp_path / "headway.toml", env=env)
    assert done.stderr.splitlines() == [
        "headway: loading stuck\\nheadway: forged",
        "headway: cannot serve stuck\\nheadway: forged: "
        "loading took over 1 s, which is load_timeout_s",
        "headway: no model could be loaded",
    ]
