"""Running and calling a Headway server that has upstreams or several workers."""

import json
from contextlib import contextmanager

import numpy as np

from tests.admin_client import AdminClient, key_of
from tests.server_process import run_server

CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/speech"


@contextmanager
def run_front(folder, config):
    """Serves with an admin key and a request log. A tenant's key is NAME-secret."""
    config = (
        f'server.admin_keys = ["admin-secret"]\nserver.request_log = "requests.jsonl"\n{config}'
    )
    with run_server(folder, config=config) as server:
        yield AdminClient(server, folder)


def tenants(**settings):
    return "\n".join(f'[tenants.{n}]\nkeys = ["{n}-secret"]\n{s}' for n, s in settings.items())


def chat_body(text, model="chat", **more):
    return {"model": model, "messages": [{"role": "user", "content": text}], **more}


def rows(reply):
    return np.array([each["embedding"] for each in reply.raise_for_status().json()["data"]], "f4")


def events(text):
    *data, last = [line[6:] for line in text.splitlines() if line]
    assert last == "[DONE]"
    return list(map(json.loads, data))


def open_stream(front, tenant, body, path=CHAT):
    return front.http.stream("POST", path, json=body, headers=key_of(tenant))
