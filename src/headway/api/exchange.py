"""What every route does: know its caller, read its body, notice a hang-up, answer in its family."""

import asyncio
import codecs
import logging
import math
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar
from urllib.parse import quote

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from headway.api.encoding import json_response
from headway.api.streams import Stream
from headway.checkpoints.encoder import Task
from headway.errors import Cause, RequestError
from headway.gateway import voices
from headway.gateway.catalog import Generator, Model
from headway.gateway.gateway import Gateway, Outcome
from headway.gateway.text import Item, Reading, length_of
from headway.worker import messages
from headway.worker.calls import Call

log = logging.getLogger(__name__)
T = TypeVar("T")

PATH_MODEL = "headway.model"  # in the scope of a request under /models/NAME/
CLIENT_GONE = 499  # never delivered
SERVICE_TIERS = {"priority": "interactive", "flex": "bulk"}
REQUEST_ID = re.compile(r"[\w.:/=+-]{1,200}", re.ASCII)

ErrorShape = Callable[[RequestError], tuple[int, Mapping[str, object]]]  # its status and body


class Exchange:
    """One request, and the headers that its response has earned so far."""

    def __init__(self, request: Request, gateway: Gateway, errors: ErrorShape) -> None:
        self.request, self.gateway, self.errors = request, gateway, errors
        self.headers = {"x-request-id": request_id(request)}
        self._content: bytes | None = None

    def authenticate(self) -> None:
        scheme, _, key = self.request.headers.get("authorization", "").partition(" ")
        self.caller = self.gateway.tenants.identify(
            key.strip() if scheme.lower() == "bearer" else None,
            self.request.headers.get("x-headway-tenant"),
        )

    async def read(self, shape: type[T]) -> T:
        """The body, whatever its content type says: curl's default is a form."""
        if self._content is None:
            self._content = bytes(await self._body()).removeprefix(codecs.BOM_UTF8)
        return decode(self._content, shape)

    @property
    def body_size(self) -> int:
        return len(self._content or b"")

    def model(self, asked: str | None, *tasks: Task) -> Model:
        """A model named in the path wins over one named in the body."""
        model = self.gateway.catalog.find(self.request.scope.get(PATH_MODEL) or asked, *tasks)
        self._name(model.name)
        return model

    def generator(self, asked: str | None) -> Generator:
        model = self.gateway.catalog.find_generator(self.request.scope.get(PATH_MODEL) or asked)
        self._name(model.name)
        return model

    def voice(self, asked: str | None, voice: str | None) -> voices.Choice:
        model = self.request.scope.get(PATH_MODEL) or asked
        choice = voices.choose(self.gateway.catalog, model, voice)
        self._name(choice.model.name)
        return choice

    def route(self, model: str, service_tier: str | None) -> messages.Route:
        asked = self.request.headers.get("x-headway-tier") or SERVICE_TIERS.get(service_tier or "")
        tier = self.caller.tier(asked)
        self.headers["x-headway-tier"] = tier.name
        return messages.Route(self.caller.tenant, tier, model)

    def note_times(self, call: Call) -> None:
        """Queue time ends as its first job starts."""
        started = call.started or call.ended
        self.headers["x-queue-time"] = _whole_ms(started - call.submitted)
        self.headers["x-inference-time"] = _whole_ms(call.ended - started)

    async def run(
        self, model: Model, items: Sequence[Item], reading: Reading, service_tier: str | None = None
    ) -> Outcome:
        work = self.gateway.run(self.route(model.name, service_tier), model, items, reading)
        outcome = await self.unless_hung_up(work)
        self.note_times(outcome.call)
        self.headers |= {
            "x-compute-type": "cpu" if model.loaded.device.startswith("cpu") else "gpu+optimized",
            "x-compute-characters": str(sum(map(length_of, items))),
            "x-compute-tokens": str(outcome.tokens),
            "x-tokenization-time": _whole_ms(outcome.tokenize_s),
            "x-headway-device-time": f"{outcome.call.device_ms:.2f}",
            "x-headway-padding-tokens": str(outcome.call.padding),
        }
        return outcome

    def _name(self, model: str) -> None:
        self.headers["x-headway-model"] = quote(model, safe="/@:")

    async def _body(self) -> bytearray:
        limit = self.gateway.config.server.max_body_bytes
        declared, body = int(self.request.headers.get("content-length", 0)), bytearray()
        if declared <= limit:
            async for chunk in self.request.stream():
                body += chunk
                if len(body) > limit:
                    break
        if max(declared, len(body)) > limit:
            raise RequestError(Cause.TOO_LARGE, f"The body is larger than {limit:,} bytes.")
        return body

    async def unless_hung_up(self, work: Awaitable[T]) -> T:
        """Once the body is read, all that a connection can still say is that it has closed."""
        task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(self.request.receive())
        hang_up.add_done_callback(lambda _: task.cancel())
        try:
            return await task
        except asyncio.CancelledError:
            if hang_up.done():
                raise ClientDisconnect from None
            raise
        finally:
            hang_up.cancel()


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Exchange], Awaitable[Response]]
    errors: ErrorShape
    body: type | None = None  # for the OpenAPI description

    async def respond(self, request: Request, gateway: Gateway) -> Response:
        began, exchange = monotonic(), Exchange(request, gateway, self.errors)
        try:
            exchange.authenticate()
            response = await self.handler(exchange)
        except RequestError as error:
            response = error_response(error, exchange.errors)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_GONE)
        except asyncio.CancelledError:  # the time to drain has run out
            stopping = RequestError(
                Cause.UNAVAILABLE, "The server is stopping.", retry_after_ms=1000
            )
            response = error_response(stopping, exchange.errors)
        except Exception:
            log.exception("request %s hit a bug", exchange.headers["x-request-id"])
            message = "The server failed. Its log has the details, under this request's id."
            response = error_response(RequestError(Cause.INTERNAL, message), exchange.errors)
        headers = exchange.headers
        if not isinstance(response, Stream):
            headers["x-total-time"] = headers["x-compute-time"] = _whole_ms(monotonic() - began)
        response.raw_headers += [(name.encode(), value.encode()) for name, value in headers.items()]
        return response


def decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        message = f"The request is not valid: {str(error)[:300]}."
        raise RequestError(Cause.INVALID, message, param=field[1] if field else None) from None
    except msgspec.DecodeError as error:
        problem = str(error).removeprefix("JSON is malformed: ")
        if "surrogate" not in problem and re.search(rb"\\u[dD][89abAB]..[^\\]", body[-16:]):
            problem = "a lone surrogate"  # this near the end, the parser blames truncation
    except UnicodeDecodeError:
        problem = "it is not UTF-8, or holds a lone surrogate"
    except RecursionError:
        problem = "it is nested too deeply"
    raise RequestError(Cause.MALFORMED, f"The body is not valid JSON: {problem}.")


def request_id(request: Request) -> str:
    given = request.headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def error_response(error: RequestError, shape: ErrorShape) -> Response:
    status, body = shape(error)
    response = json_response(body, status)
    if error.retry_after_ms is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after_ms / 1000))
        response.headers["retry-after-ms"] = str(math.ceil(error.retry_after_ms))
    if error.cause is Cause.UNAUTHORIZED:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _whole_ms(seconds: float) -> str:
    return str(round(seconds * 1000))
