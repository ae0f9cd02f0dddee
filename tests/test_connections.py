"""What a connection does for its requests: their heads, hang-ups, and closing when idle."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvicorn
from uvicorn.server import ServerState

from headway.api.connections import CONNECTION, KEEP_ALIVE_S, Connection
from tests.server_process import TIMEOUT_S

REQUEST = b"GET /%b HTTP/1.1\r\nhost: a\r\n\r\n"


@asynccontextmanager
async def connected(app):
    config = uvicorn.Config(app, log_config=None, timeout_keep_alive=KEEP_ALIVE_S, ws="none")
    state, loop = ServerState(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(config, state, {}), "127.0.0.1", 0)
    async with asyncio.timeout(TIMEOUT_S), server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        yield reader, writer, state.connections
        writer.close()


async def echo_path(scope, receive, send):
    headers = {"x-path": scope["path"], "content-length": "3"}
    framing = scope[CONNECTION]().prepare_head(headers)
    await send({"type": "http.response.start", "status": 200, "headers": framing})
    await send({"type": "http.response.body", "body": b"end"})


def test_pipelined_requests_get_their_own_heads_and_an_idle_connection_is_closed():
    async def run():
        async with connected(echo_path) as (reader, writer, connections):
            writer.write(REQUEST % b"a" + REQUEST % b"b")
            for path in (b"/a", b"/b"):
                head = b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\nx-path: %b\r\n\r\n" % path
                assert await reader.readuntil(b"end") == head + b"end"
            [connection] = connections
            for _ in range(KEEP_ALIVE_S):
                connection.count_second(receive_timeout_s=1)
            assert not connection.transport.is_closing()
            connection.count_second(receive_timeout_s=1)
            assert await reader.read() == b""

    asyncio.run(run())


def test_a_header_with_a_line_break_is_not_sent():
    async def run():
        async with connected(echo_path) as (reader, writer, _):
            writer.write(REQUEST % b"a%0d%0aset-cookie:b")
            return await reader.read()

    response = asyncio.run(run())
    assert response.startswith(b"HTTP/1.1 500")
    assert b"cookie" not in response


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("is_gone_already", [False, True])
def test_a_hang_up_is_reported_to_the_request_being_served(requests, is_gone_already):
    async def app(scope, receive, send):
        connection = scope[CONNECTION]()
        if is_gone_already:
            connection.watch(gone.set)
            began.set()
            await gone.wait()
        connection.watch(told.set)
        began.set()
        await told.wait()

    async def run():
        async with connected(app) as (_, writer, _):
            writer.write(REQUEST % b"a" * requests)
            await began.wait()
            assert not told.is_set()
            writer.close()
            await told.wait()

    began, gone, told = asyncio.Event(), asyncio.Event(), asyncio.Event()
    asyncio.run(run())
