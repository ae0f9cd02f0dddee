"""`/v1/models`."""

from fastapi import Response

from headway.api.encoding import json_response
from headway.api.exchange import HttpContext
from headway.service.catalog import ANY_NAME, Catalog


async def list_models(exchange: HttpContext) -> Response:
    """Lists every name that a request may give, aliases and routes included."""
    catalog = exchange.catalog
    names = [alias for alias, name in catalog.names.items() if catalog.states[name] != "failed"]
    data = [_describe(name, catalog) for name in [*names, *catalog.routes] if name != ANY_NAME]
    return json_response({"object": "list", "data": data})


async def retrieve_model(exchange: HttpContext) -> Response:
    """Describes one model."""
    catalog, name = exchange.catalog, exchange.request.path_params["model"]
    catalog.resolve(name)
    return json_response(_describe(name, catalog))


def _describe(name: str, catalog: Catalog) -> dict[str, object]:
    return {"id": name, "object": "model", "created": catalog.created, "owned_by": "headway"}
