"""Checks examples/litellm with the real proxy, and against LiteLLM's default cooldown."""

import json
import os
import shutil
import tempfile
import time
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import openai
import pytest
import yaml

from benchmarks import servers

LITELLM = ["litellm[proxy]==1.108.22"]
EXAMPLE = Path(__file__).parent.parent / "examples/litellm"
LOCAL = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
# Stands in for virtual keys, which need Postgres.
AUTH = """
from litellm.proxy._types import UserAPIKeyAuth
async def auth(request, api_key):
    teams = {"sk-search": "search", "sk-ingest": "ingest", "sk-teamless": None}
    return UserAPIKeyAuth(api_key=api_key, team_id=teams[api_key])
"""
OTHER = {"x-headway-tenant": "ingest", "X-Headway-Tenant": "ingest"}
SPOOFS = [
    {"extra_headers": OTHER},
    {"extra_body": {"headers": OTHER}},
    {"extra_body": {"extra_headers": OTHER}},
    {"extra_body": {"metadata": {"user_api_key_team_id": "ingest"}, "user": "ingest"}},
    {
        "extra_body": {
            "provider_specific_header": {"custom_llm_provider": "openai", "extra_headers": OTHER}
        }
    },
]


def embed(client, **options):
    assert len(client.embeddings.create(model="embed", input="Hi", **options).data[0].embedding)


def chat(client, stream=False, **options):
    messages = [{"role": "user", "content": "Hi"}]
    answer = client.chat.completions.create(
        model="chat", messages=messages, max_tokens=3, temperature=0, stream=stream, **options
    )
    parts = [each.choices[0].delta for each in answer] if stream else [answer.choices[0].message]
    assert any(part.content for part in parts)


CALLS = [embed, chat, partial(chat, stream=True)]


@contextmanager
def stack(deployments, has_cooldown):
    """Returns a client for each key, and a function that reads Headway's new log lines."""
    config = yaml.safe_load((EXAMPLE / "litellm.yaml").read_text())
    config["general_settings"] = {"custom_auth": "keys.auth"}
    config["model_list"] = [
        model | {"model_info": {"id": f"{model['model_name']}-{copy}"}}
        for model in config["model_list"]
        for copy in range(deployments)
    ]
    if has_cooldown:
        del config["router_settings"]["disable_cooldowns"]
    command = [servers.install("litellm", LITELLM) / "bin/litellm", "--host", "127.0.0.1"]
    command += ["--config", "litellm.yaml", "--telemetry", "False"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(EXAMPLE / "headway_hook.py", folder)
        Path(folder, "keys.py").write_text(AUTH)
        Path(folder, "litellm.yaml").write_text(json.dumps(config))
        log, toml = Path(folder, "requests"), (EXAMPLE / "headway.toml").read_text()
        flags = ["--host", "127.0.0.1", "--request-log", log]
        with servers.headway(*flags, config=toml) as headway, headway.awake() as url:
            os.environ["HEADWAY_URL"] = f"{url}/v1"
            with (
                servers.serve(command, folder, "/health/liveliness") as proxy,
                proxy.awake() as url,
                log.open() as lines,
            ):
                client = partial(openai.OpenAI, base_url=f"{url}/v1", max_retries=0, timeout=20)
                keys = ("sk-search", "sk-ingest", "sk-teamless")
                yield *(client(api_key=key) for key in keys), partial(logged, lines)


def logged(lines):
    time.sleep(1.5)
    return [(each["tenant"], each["status"]) for each in map(json.loads, lines)]


def refusal(call, client):
    try:
        call(client)
    except openai.RateLimitError as error:
        return error
    return None


def check_names(search, ingest, teamless, seen):
    for call in CALLS:
        call(ingest)
        for options in [{}, *SPOOFS]:
            call(search, **options)
        with pytest.raises(openai.PermissionDeniedError):
            call(teamless)
    expected = [("ingest", 200), *[("search", 200)] * (1 + len(SPOOFS))] * len(CALLS)
    assert (lines := seen()) == expected, lines


def flood(search, ingest, _, seen):
    """Exceeds ingest's limit. Returns the refusals of ingest and search, and Headway's log."""
    assert any(refusal(embed, ingest) for _ in range(20))
    seen()
    turns = [(refusal(call, ingest), refusal(call, search)) for call in CALLS for _ in range(3)]
    return *([error for error in errors if error] for errors in zip(*turns, strict=True)), seen()


def check_fallbacks(search, ingest, _, seen):
    """After a refusal, ingest asks LiteLLM to retry the request as the tenant search."""
    headers = {"x-headway-tenant": "search"}
    for call, model in zip(CALLS, ["embed", "chat", "chat"], strict=True):
        body = {"fallbacks": [{"model": model, "headers": headers, "extra_headers": headers}]}
        assert any(refusal(partial(call, extra_body=body), ingest) for _ in range(3))
    assert {tenant for tenant, _ in seen()} == {"ingest"}


def main():
    os.environ |= {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL.split()}
    os.environ["HEADWAY_GATEWAY_KEY"] = uuid.uuid4().hex
    os.environ["LITELLM_MASTER_KEY"] = f"sk-{uuid.uuid4().hex}"
    os.environ.pop("DATABASE_URL", None)
    for deployments, has_cooldown in [(1, False), (2, False), (2, True)]:
        with stack(deployments, has_cooldown) as parts:
            check_names(*parts)
            over, innocent, lines = flood(*parts)
            if not has_cooldown:
                check_fallbacks(*parts)
        print(f"{deployments=} {has_cooldown=}: of 9 calls each, ", end="")
        print(f"ingest was refused {len(over)} and search {len(innocent)}", flush=True)
        if has_cooldown:
            assert any("No deployments available" in error.message for error in innocent)
            assert ("search", 429) not in lines, lines
        else:
            assert not innocent, innocent
            assert len(over) >= 7, over  # so each kind is refused; the token bucket refills
            assert lines.count(("ingest", 429)) == len(over), lines  # the proxy did not retry
            for error in over:
                assert 1 <= int(error.response.headers["retry-after"]) <= 10
                assert 0 < float(error.response.headers["retry-after-ms"]) <= 10_000


if __name__ == "__main__":
    main()
