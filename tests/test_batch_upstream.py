"""Batch jobs behind an upstream that answers oddly, fails on some inputs, or is out of order."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from headway.api.app import create_app
from headway.api.batches.lines import DialectLineExecutor
from headway.backends.upstream import queue, server
from headway.batches import feeder, job
from headway.config import build_config
from headway.scheduling.admission import Admission
from headway.service.service import Service
from headway.tasks.registry import TASKS
from tests import batch_harness
from tests.batch_harness import results, serving, submit
from tests.batches import jsonl
from tests.front_client import CHAT, chat_body
from tests.server_process import PATIENT_MS
from tests.upstream_mock import Mock

EMBEDDINGS = "/v1/embeddings"
BODIES = {
    EMBEDDINGS: lambda text: {"model": "m", "input": text},
    CHAT: lambda text: chat_body(text, "m"),
    "/v1/rerank": lambda text: {"model": "m", "query": "q", "documents": [text]},
}


@pytest.fixture(scope="module")
def mocks():
    yield (started := [Mock().start(), Mock().start()])
    for each in started:
        each.stop()


@pytest.fixture
def mock(mocks, monkeypatch):
    batch_harness.make_repeatable(monkeypatch)
    monkeypatch.setattr(job, "RETRY_S", 0.01)
    monkeypatch.setattr(job, "RETRY_SCANS", 0)
    monkeypatch.setattr(server, "MAX_BACKOFF_S", 0.002)
    for module in (server, queue):
        monkeypatch.setattr(module, "TRIAL_S", 0.002)
    for each in mocks:
        each.reset()
    return mocks[0]


@asynccontextmanager
async def front(folder, *urls):
    config = {"models": {"m": {"upstream": [*urls]}}, "server": {"state_dir": folder}}
    config["tiers"] = {"interactive": {"max_queue_ms": PATIENT_MS}}
    service = Service(build_config(config), TASKS)
    await service.load()
    try:
        async with serving(folder / "batches", DialectLineExecutor(service)) as jobs:
            yield service, jobs
    finally:
        await service.close()


def start(jobs, texts, url):
    return submit(jobs, jsonl(map(BODIES[url], texts), url), url)


def until(*arguments):
    return batch_harness.until(*arguments, every_s=0.01)


def complete(folder, urls, texts, url):
    async def scenario():
        async with front(folder, *urls) as (service, jobs):
            batch = await until(jobs, await start(jobs, texts, url))
            assert batch.status == "completed"
            return batch, *await results(jobs, batch), service.catalog.upstreams["m"].servers

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (lambda inputs: {"prompt_tokens": inputs}, {1}),
        (lambda _: {"prompt_tokens": 1}, {0, 1}),
        (lambda _: {"prompt_tokens": -1, "total_tokens": "many"}, {2, 4}),  # the estimates
    ],
    ids=["one each", "one for the call", "nonsense"],
)
def test_embeddings_with_few_or_no_tokens(tmp_path, mock, usage, tokens):
    mock.usage = usage
    _, output, _, _ = complete(tmp_path, [mock.url], ["cat", "elephant"] * 50, EMBEDDINGS)
    counted = [row["response"]["body"]["usage"]["prompt_tokens"] for row in output.values()]
    assert (len(counted), set(counted)) == (100, tokens)


def test_indented_answers_with_odd_usage(tmp_path, mock):
    mock.usage = lambda _: {"prompt_tokens": 3.0, "completion_tokens": 2**70}
    batch, output, _, _ = complete(tmp_path, [mock.url], ["indent"] * 5, CHAT)
    assert (len(output), batch.tally.input_tokens, batch.tally.output_tokens) == (5, 15, 0)


@pytest.mark.parametrize(
    ("url", "status", "good"),
    [
        (CHAT, 504, ["a longer line than those"] * 50),
        (EMBEDDINGS, 504, ["as long!"] * 50),
        (EMBEDDINGS, 503, ["a"] * 50),
        ("/v1/rerank", 502, []),
    ],
    ids=["first", "merged with good ones", "last", "all"],
)
def test_lines_that_always_draw_a_gateway_error_fail_alone(tmp_path, mock, url, status, good):
    _, _, errors, [upstream] = complete(tmp_path, [mock.url], [f"draw {status}"] * 8 + good, url)
    assert (sorted(errors), upstream.backoff_until) == ([*range(8)], 0)
    for row in errors.values():
        assert (row["response"]["status_code"], f"status {status}" in str(row)) == (502, True)
    if good and url == CHAT:  # no bad line is tried again before the good ones have run
        texts = [call.body["messages"][0]["content"] for call in mock.seen]
        assert texts[: len(texts) - texts[::-1].index(good[0])].count(f"draw {status}") <= 8


@pytest.mark.parametrize("url", [EMBEDDINGS, CHAT])
def test_a_job_waits_out_an_outage_that_the_probe_misses(tmp_path, mock, url):
    async def scenario():
        async with front(tmp_path, mock.url) as (service, jobs):
            batch = await until(jobs, await start(jobs, ["a", "b"], url), lambda b: b.problems)
            enough = 2 * 2 * queue.MAX_REFUSALS * feeder.MAX_STRIKES  # with their canaries
            batch = await until(jobs, batch, lambda b: len(mock.seen) > enough or b.has_ended)
            assert service.catalog.upstreams["m"].servers[0].backoff_until
            mock.outage = None
            return await results(jobs, await until(jobs, batch))

    mock.outage = 503
    assert [*map(len, asyncio.run(scenario()))] == [2, 0]


def test_a_server_that_is_out_of_order_fails_no_line_of_another(tmp_path, mock, mocks):
    mock.outage = 502
    _, output, _, servers = complete(tmp_path, [each.url for each in mocks], ["a"] * 20, CHAT)
    assert (len(output), [bool(each.backoff_until) for each in servers]) == (20, [True, False])


def test_a_live_request_that_draws_a_gateway_error_backs_off_alone(tmp_path, mock):
    async def scenario():
        async with front(tmp_path, mock.url) as (service, _):
            transport = httpx.ASGITransport(create_app(service, None))
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                reply = await http.post(CHAT, json=chat_body("draw 504", "m"))
            return reply.status_code, service.catalog.upstreams["m"].servers[0].backoff_until

    assert asyncio.run(scenario()) == (503, 0)
    assert sum("draw" in call.text for call in mock.seen) == queue.MAX_REFUSALS


def test_a_request_that_has_backed_off_is_not_admitted_again(tmp_path, mock, monkeypatch):
    async def scenario():
        async with front(tmp_path, mock.url) as (service, _):
            transport = httpx.ASGITransport(create_app(service, None))
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                return (await http.post(CHAT, json=chat_body("Hi", "m"))).status_code

    # The queue fills up once the first call has been sent.
    monkeypatch.setattr(Admission, "retry_after_ms", lambda *_: 1000 if mock.seen else None)
    mock.refusals = [(503, "{}", {})]
    assert asyncio.run(scenario()) == 200
