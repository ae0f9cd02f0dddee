"""The HTTP application: every family's routes, the probes and the OpenAPI description."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from headway import __version__
from headway.api import openai
from headway.api.encoding import json_response
from headway.api.exchange import Route, error_response, request_id
from headway.api.openai.errors import openai_error
from headway.errors import Cause, RequestError, quoted
from headway.gateway.gateway import Gateway

ROUTES = [*openai.ROUTES]


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Headway",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _no_such_route},
    )
    _add_routes(app, ROUTES, gateway)

    @app.get("/health")
    async def health() -> Response:
        """200 once every required model is warm, and 503 until then."""
        body = {
            "status": "ok" if gateway.healthy else "unavailable",
            "models": gateway.catalog.states,
        }
        return json_response(body, 200 if gateway.healthy else 503)

    @app.get("/health/live")
    async def live() -> Response:
        """200 for as long as the server answers at all."""
        return json_response({"status": "ok"})

    _describe_bodies(app, ROUTES)
    return app


def _add_routes(app: FastAPI, routes: Sequence[Route], gateway: Gateway) -> None:
    def endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return await route.respond(request, gateway)

        return respond

    for route in routes:
        app.add_api_route(
            route.path,
            endpoint(route),
            methods=[route.method],
            name=route.handler.__name__,
            description=route.handler.__doc__,
        )


def _describe_bodies(app: FastAPI, routes: Sequence[Route]) -> None:
    """Routes parse their own bodies, several times faster, so FastAPI has to be told of them."""
    schemas, components = msgspec.json.schema_components(
        [route.body for route in routes], ref_template="#/components/schemas/{name}"
    )
    description = app.openapi()
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    description["components"] = {"schemas": components, "securitySchemes": bearer}
    for route, schema in zip(routes, schemas, strict=True):
        path = route.path.replace(":path", "")
        operation: dict[str, Any] = description["paths"][path][route.method.lower()]
        operation["security"] = [{"bearer": []}, {}]
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        if route.body is not None:
            content = {"application/json": {"schema": schema}}
            operation["requestBody"] = {"required": True, "content": content}


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    cause = Cause.WRONG_METHOD if error.status_code == 405 else Cause.NO_ROUTE
    message = f"There is no route {request.method} {quoted(request.scope['path'])}. See /docs."
    response = error_response(RequestError(cause, message), openai_error)
    response.headers.update({**(error.headers or {}), "x-request-id": request_id(request)})
    return response
