"""Keys, tiers and queue limits on a real server."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.server_process import MINILM, eventually, run_server

HASHED = f"sha256:{hashlib.sha256(b'ingest-key').hexdigest()}"
CONFIG = f"""
[models.embed]
source = "{MINILM}"
default = true

[models.steady]
runner = "tests.own_runners:Steady"
source = "${{FOLDER}}"

[workers.main]
lanes = 1

[tiers.strict]
weight = 2
max_queue_ms = 3000

[tenants.search]
keys = ["${{SEARCH_KEY}}"]
tier = "interactive"
allowed_tiers = ["interactive", "strict"]

[tenants.ingest]
keys = ["{HASHED}"]
"""
TEN_SECONDS = ["word " * 80] * 500  # on the model `steady`, whatever the machine


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    env = {"SEARCH_KEY": "search-key", "FOLDER": str(folder)}
    with run_server(folder, config=CONFIG, env=env, cwd=Path(__file__).parent.parent) as server:
        yield server


def post(server, key, texts="hello", tier=None, scheme="Bearer", **body):
    headers = {"authorization": f"{scheme} {key}"} | ({"x-headway-tier": tier} if tier else {})
    return server.http.post("/v1/embeddings", json={"input": texts, **body}, headers=headers)


def test_a_wrong_key_is_refused_and_not_repeated(server):
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.openai("not-a-key").embeddings.create(model="embed", input="hello")
    assert refusal.value.code == "invalid_api_key"
    assert "not-a-key" not in refusal.value.response.text + server.output
    assert post(server, HASHED).status_code == 401
    assert post(server, "search-key", scheme="Basic").status_code == 401
    assert server.http.get("/v1/models", headers={"x-headway-tenant": "search"}).status_code == 401
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("scheme", ["Bearer", "bearer", "BEARER"])
def test_bearer_in_any_case(server, scheme):
    assert post(server, "search-key", scheme=scheme).status_code == 200


@pytest.mark.parametrize(
    ("key", "asked", "given"),
    [
        ("search-key", {}, "interactive"),
        ("search-key", {"tier": "strict"}, "strict"),
        ("search-key", {"tier": "bulk"}, "interactive"),
        ("ingest-key", {}, "standard"),
        ("ingest-key", {"tier": "bulk"}, "bulk"),
        ("ingest-key", {"tier": "interactive"}, "standard"),
        ("ingest-key", {"tier": "unheard-of"}, "standard"),
        ("ingest-key", {"service_tier": "flex"}, "bulk"),
        ("ingest-key", {"service_tier": "priority"}, "standard"),
    ],
)
def test_tiers(server, key, asked, given):
    assert post(server, key, **asked).headers["x-headway-tier"] == given


def test_a_full_queue_refuses_only_its_tenant_and_small_requests_overtake_it(server):
    def refusal():
        reply = post(server, "ingest-key", TEN_SECONDS, "strict", model="steady")
        return reply if reply.status_code == 429 else None

    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(refusal) for _ in range(2)]
        refused = eventually(lambda: next((f.result() for f in both if f.done()), None))
        assert post(server, "search-key", model="steady").status_code == 200
        assert post(server, "ingest-key", model="steady").status_code == 200
        assert sum(future.done() for future in both) == 1
    assert refused.json()["error"]["type"] == "rate_limit_error"
    assert int(refused.headers["retry-after"]) >= 1
    assert sum(future.result() is None for future in both) == 1
