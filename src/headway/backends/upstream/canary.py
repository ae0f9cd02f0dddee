"""Tells an outage from an input that a server cannot handle, by sending it a tiny request.

A gateway answers 502, 503 or 504 in both cases, and the server's health probe may pass in both.
"""

from collections.abc import Mapping, Sequence
from time import monotonic

from headway.backends.upstream.errors import ErrorKind, UpstreamError
from headway.backends.upstream.request import UpstreamJob
from headway.backends.upstream.server import UpstreamServer, read
from headway.backends.upstream.wire import encode_request

TEXT = "Hello"
CANARIES: dict[str, dict[str, object]] = {
    "/embeddings": {"input": [TEXT]},
    "/rerank": {"query": TEXT, "documents": [TEXT]},
    "/completions": {"prompt": TEXT, "max_tokens": 1},
    "/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/audio/speech": {"input": TEXT, "voice": "alloy"},
}
TEI_CANARIES: dict[str, dict[str, object]] = {
    "/embed": {"inputs": [TEXT]},
    "/rerank": {"query": TEXT, "texts": [TEXT]},
}


async def call_with_canary(
    server: UpstreamServer, jobs: Sequence[UpstreamJob], headers: Mapping[str, str]
) -> Sequence[object]:
    """The canary takes the failed call's slot, so the tenant of that call pays for it."""
    try:
        return await jobs[0].operation.call(server, jobs, headers)
    except UpstreamError as error:
        if not error.may_be_input or any(job.handle.has_output for job in jobs):
            raise
        # A first error is most often a passing one, which the call's own retry shows.
        needs_verdict = any(job.gateway_errors or job.handle.retries_later for job in jobs)
        if monotonic() < server.backoff_until:
            error.canary = "failed"  # another call's has
        elif needs_verdict or server.is_suspect:
            answers = await _answers_canary(server, error.path, headers)
            error.canary = "answered" if answers else "failed"
        raise


async def _answers_canary(server: UpstreamServer, path: str, headers: Mapping[str, str]) -> bool:
    fields = (TEI_CANARIES if server.api.is_tei else CANARIES).get(path, {})
    body = encode_request(fields, {"model": server.api.model})
    headers = {**headers, "x-request-id": f"{headers['x-request-id']}-canary"}
    try:
        async with server.post(path, body, headers) as response:
            await read(response)
    except UpstreamError as error:
        return error.kind is ErrorKind.REFUSED  # which only a working server does
    return True
