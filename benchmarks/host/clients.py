"""HTTP clients that cost little, since they share the cores with the server that they load."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager
from itertools import cycle

import httptools
import orjson

WAIT_S = 60


def post(path, body, key="unused"):
    data = orjson.dumps(body)
    head = (
        f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


class Connection(asyncio.Protocol):
    """A subclass has the parser's callbacks that it needs, like `on_message_complete`."""

    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.is_waiting, self.is_stopped, self.is_lost = False, False, False

    def connection_made(self, transport):
        self.transport = transport
        self.start()

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        self.is_lost = not self.is_stopped

    def send(self, request):
        if not (self.is_stopped or self.transport.is_closing()):
            self.is_waiting = True
            self.transport.write(request)


class Flood:
    """Requests that its connections send in turn, each when its last one has been answered."""

    def __init__(self, requests, pause_s=0):
        self.requests, self.pause_s = cycle(enumerate(requests)), pause_s
        self.statuses = Counter()
        self.served = Counter()  # by the request's place in the list

    def __call__(self):
        return Caller(self)

    def check(self, *allowed):
        assert self.statuses.keys() <= {200, *allowed}, f"the statuses were {self.statuses}"


class Caller(Connection):
    def __init__(self, flood):
        super().__init__()
        self._flood = flood

    def start(self):
        self._place, request = next(self._flood.requests)
        self.send(request)

    def on_message_complete(self):
        flood, status, self.is_waiting = self._flood, self.parser.get_status_code(), False
        flood.statuses[status] += 1
        flood.served[self._place] += status == 200
        if flood.pause_s:
            asyncio.get_running_loop().call_later(flood.pause_s, self.start)
        else:
            self.start()


class TokenStream(Connection):
    """Each of the stand-in's tokens has one space, so they can be counted without parsing."""

    def __init__(self, request):
        super().__init__()
        self._request, self.tokens = request, 0

    def start(self):
        self.send(self._request)

    def on_body(self, data):
        if self.parser.get_status_code() == 200:
            self.tokens += data.count(b" ") - data.count(b"data: ")
        else:
            print(data.decode())

    def on_message_complete(self):
        self.is_waiting = False


@asynccontextmanager
async def connected(server, factories, drains=True):
    """Yields a connection from each factory. At the end, waits for their answers if it `drains`."""
    loop, connections = asyncio.get_running_loop(), []
    try:
        for factory in factories:
            connections.append((await loop.create_connection(factory, "127.0.0.1", server.port))[1])
        yield connections
        for each in connections:
            each.is_stopped = True
        if drains:
            await until(lambda: not any(_is_unanswered(each) for each in connections))
    finally:
        for each in connections:
            each.is_stopped = True
            each.transport.abort()


def _is_unanswered(connection):
    return connection.is_waiting and not connection.transport.is_closing()


async def until(check, every_s=0.02):
    deadline = time.monotonic() + WAIT_S
    while not (result := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        await asyncio.sleep(every_s)
    return result
