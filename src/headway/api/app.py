"""The HTTP application: every family's routes, the probes and the OpenAPI description."""

from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from headway import __version__
from headway.api import cohere, openai, tei
from headway.api.description import describe
from headway.api.encoding import json_response
from headway.api.exchange import PATH_MODEL, request_id
from headway.api.openai.errors import openai_error
from headway.api.operating import metrics_response, operating_routes
from headway.api.routes import Route, error_response
from headway.errors import Cause, RequestError, quoted
from headway.service.service import Gateway

ROUTES = {"OpenAI": openai.ROUTES, "TEI": tei.ROUTES, "Cohere and Jina": cohere.ROUTES}
MODEL_PREFIX = "/models/"


def create_app(gateway: Gateway, metrics_port: int | None = None) -> ASGIApp:
    app = FastAPI(
        title="Headway",
        version=__version__,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _no_such_route, RequestError: _refused},
    )
    app.router.redirect_slashes = False

    @app.get("/health", tags=["Operating"])
    @app.get("/ping", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def health() -> Response:
        """200 while every required model has a worker that answers, and it is not stopping."""
        body = {"status": "ok", "models": gateway.states}
        if gateway.healthy:
            return json_response(body)
        trouble = {"status": "stopping" if gateway.is_stopping else "unavailable"}
        trouble |= {"error": "unhealthy", "error_type": "Unhealthy"}
        return json_response(body | trouble, 503)

    @app.get("/health/live", tags=["Operating"])
    async def live() -> Response:
        """200 for as long as the server answers at all."""
        return json_response({"status": "ok"})

    app.include_router(operating_routes(gateway))
    description = app.openapi()
    describe(description, ROUTES)
    app.openapi = lambda: description  # type: ignore[method-assign]
    served: ASGIApp = _Router(app, gateway)
    if origins := gateway.config.server.cors_origins:
        methods = ["GET", "POST", "DELETE"]
        served = CORSMiddleware(served, origins, methods, ["*"], expose_headers=["*"])
    return served if metrics_port is None else _with_metrics_port(served, gateway, metrics_port)


def _with_metrics_port(rest: ASGIApp, gateway: Gateway, port: int) -> ASGIApp:
    """That port serves the metrics, to anyone, and nothing else."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["server"][1] != port:
            return await rest(scope, receive, send)
        is_asked = scope["path"] in ("/", "/metrics")
        response = await metrics_response(gateway) if is_asked else Response(status_code=404)
        return await response(scope, receive, send)

    return app


@dataclass(frozen=True)
class _Endpoint:
    route: Route
    gateway: Gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route.serve(Request(scope, receive), send, self.gateway)


class _Router:
    """Takes `/models/NAME` off a path, and answers a family's routes by one look-up.

    They need nothing of FastAPI's, and on a small machine its layers cost the model time.
    """

    def __init__(self, rest: FastAPI, gateway: Gateway) -> None:
        self._rest, self._gateway = rest, gateway
        routes = [route for family in ROUTES.values() for route in family]
        self._routes = {(route.method, route.path): route for route in routes}
        names = [*gateway.catalog.names, *gateway.catalog.routes]
        self._names = sorted(names, key=len, reverse=True)  # they may hold slashes
        for route in routes:  # for paths with parameters, and for the answer to a wrong method
            rest.router.add_route(route.path, _Endpoint(route, gateway), [route.method])  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":  # the server leaves the body out
            scope = {**scope, "method": "GET"}
        if scope["path"].startswith(MODEL_PREFIX):
            scope = self._without_model(scope)
        route = self._routes.get((scope["method"], scope["path"]))
        if route is None or "{" in route.path:
            return await self._rest(scope, receive, send)
        return await route.serve(Request(scope, receive), send, self._gateway)

    def _without_model(self, scope: Scope) -> Scope:
        rest = scope["path"].removeprefix(MODEL_PREFIX)
        name = next((name for name in self._names if f"{rest}/".startswith(f"{name}/")), None)
        if name is None:  # its route will say that there is no such model
            paths = [path for _, path in self._routes if rest.endswith(path)]
            name = rest.removesuffix(max(paths, key=len, default=""))
        return {**scope, "path": rest.removeprefix(name) or "/", PATH_MODEL: name}


async def _refused(request: Request, error: RequestError) -> Response:
    """On an operator's route."""
    response = error_response(error, openai_error)
    if error.cause is Cause.UNAUTHORIZED:
        response.headers["www-authenticate"] = 'Basic realm="Headway"'  # so that a browser asks
    return response


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    cause = Cause.WRONG_METHOD if error.status_code == 405 else Cause.NO_ROUTE
    path = request.scope["path"]
    message = f"There is no route {request.method} {quoted(path)}. See /docs."
    shapes = (route.errors for family in ROUTES.values() for route in family if route.path == path)
    response = error_response(RequestError(cause, message), next(shapes, openai_error))
    response.headers.update({**(error.headers or {}), "x-request-id": request_id(request)})
    return response
