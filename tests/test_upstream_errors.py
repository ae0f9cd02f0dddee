"""How the error bodies of other servers are classified."""

import json

import pytest

from headway.backends.upstream.errors import ErrorKind, of_event, of_reply
from headway.errors import Cause


def error(message, kind, code):
    return {"error": {"message": message, "type": kind, "code": code}}


# The shapes and the messages are taken from each server's source code.
@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (400, error("This model's maximum context length is 8 tokens.", "", 400), "PAST_CONTEXT"),
        (400, {"object": "error", "message": "the maximum model length of 8"}, "PAST_CONTEXT"),
        (400, error("does not support matryoshka representation", "", 400), "UNSUPPORTED"),
        (503, error("The engine is currently busy", "Service Unavailable", 503), "UNAVAILABLE"),
        (404, error("The model `x` does not exist.", "NotFoundError", 404), "UPSTREAM_FAILED"),
        (413, {"error": "`inputs` must have less than 512 tokens. Given: 600"}, "PAST_CONTEXT"),
        (422, {"error": "batch size 33 > maximum allowed batch size 32"}, "TOO_LARGE"),
        (429, {"error": "Model is overloaded", "error_type": "Overloaded"}, "OVERLOADED"),
        (424, {"error": "Backend error", "error_type": "Backend"}, "UPSTREAM_FAILED"),
        (
            400,
            error("request (9 tokens) exceeds", "exceed_context_size_error", 400),
            "PAST_CONTEXT",
        ),
        (500, error("input (9 tokens) is too large to process.", "", 500), "PAST_CONTEXT"),
        (500, error("Context size has been exceeded.", "server_error", 500), "UPSTREAM_FAILED"),
        (500, error("CUDA error: operation not supported", "", 500), "UPSTREAM_FAILED"),
        (501, error("Start it with `--embeddings`", "not_supported_error", 501), "UNSUPPORTED"),
        (422, {"detail": [{"type": "string_too_long", "msg": "String…"}]}, "PAST_CONTEXT"),
        (422, {"detail": [{"type": "int_type", "msg": "Input should be…"}]}, "INVALID"),
    ],
)
def test_the_errors_of_vllm_tei_llama_cpp_and_infinity(status, body, cause):
    assert of_reply(status, {}, json.dumps(body).encode()).cause is Cause[cause]


def test_an_error_event_has_its_status_as_its_code():
    assert of_event(json.dumps(error("Bad value", "", 400)).encode()).kind is ErrorKind.REFUSED
