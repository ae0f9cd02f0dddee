"""Helpers for the tests of several workers, in local processes or on Ray."""

import json
import random
from functools import partial

import numpy as np

from tests.front_client import open_stream
from tests.server_process import eventually


def prompt(length, seed=0):
    return random.Random(seed).choices(range(5, 200), k=length)


def story(ids, tokens=24, model="llm", **more):
    return {
        "model": model,
        "prompt": ids,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        **more,
    }


def complete(server, body, tenant="a"):
    return server.post(tenant, body, "/v1/completions").raise_for_status().json()


def workers(server):
    return {each["name"]: each for each in server.admin("/admin/workers").json()["workers"]}


def computed(server, work):
    """Returns the result of `work`, and the tokens that each worker computed meanwhile."""
    before, result = workers(server), work()
    after = {name: each["computed_tokens"] for name, each in workers(server).items()}
    return result, {name: n - before[name]["computed_tokens"] for name, n in after.items()}


def settled(server):
    def is_idle():
        return all(
            (each["state"], each["requests"], any(each["kv_cache_use"].values()))
            == ("ready", 0, False)
            for each in workers(server).values()
        )

    eventually(is_idle)


def assert_split_is_unsplit(server, *bodies):
    """Each body has a 700-token prompt. The model `whole` is `llm` without a prefill worker.

    A decode worker recomputes blocks that come late, so a later body is another chance for them.
    """
    counts = []
    for body in bodies:
        split, tokens = computed(server, partial(complete, server, body))
        _assert_same_as_whole(server, body, split)
        counts.append((tokens["p"], tokens["d"]))
        if counts[-1] == (688, 12 + 23):
            return
    raise AssertionError(f"the prefill and decode workers computed {counts} tokens")


def _assert_same_as_whole(server, body, split):
    whole = complete(server, body | {"model": "whole"})
    [ours], [theirs] = split["choices"], whole["choices"]
    assert (ours["text"], split["usage"]) == (theirs["text"], whole["usage"])
    scores = [each["logprobs"]["token_logprobs"] for each in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=0.01)


def lose_under_load(server, pool, lose):
    """Calls `lose` under load. Unstreamed requests must succeed. Returns how the streams ended."""

    def client(number):
        answered = 0
        while not finished:
            assert complete(server, body, "ab"[number % 2])["usage"]["completion_tokens"] == 40
            answered += 1
        return answered

    def listen(number):
        endless = story(prompt(2000, number), 60_000, stream=True)
        with open_stream(server, "a", endless, "/v1/completions") as stream:
            for line in stream.iter_lines():
                if '"error"' in line:
                    return json.loads(line[6:])["error"]["code"]
                if finished:
                    return "going"
        return "ended"

    def streaming_count():
        return sum(each["output_tokens"] > 0 for each in server.queue())

    finished, body, streams = False, story(prompt(300), 40), []
    try:
        # A worker that measured itself faster gets every stream, until they slow it down.
        while sum(each["requests"] > 0 for each in workers(server).values()) < 2:
            streams.append(pool.submit(listen, len(streams)))
            eventually(lambda: streaming_count() == len(streams))
        clients = [pool.submit(client, number) for number in range(8)]
        eventually(lambda: len(server.queue()) == len(streams) + len(clients))
        lose()
        eventually(lambda: any(each.done() for each in streams))
        assert server.http.get("/health").is_success
    finally:
        finished = True
    assert all(each.result() for each in clients)
    return {each.result() for each in streams}
