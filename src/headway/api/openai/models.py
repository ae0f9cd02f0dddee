"""`/v1/models`."""

from headway.api.http import HttpContext
from headway.api.serialize import dumps
from headway.service.catalog import ANY_NAME, Catalog


async def list_models(http: HttpContext) -> bytes:
    """Lists every name that a request may give, aliases and routes included."""
    catalog = http.context.catalog
    names = [alias for alias, name in catalog.names.items() if catalog.states[name] != "failed"]
    data = [_describe(name, catalog) for name in [*names, *catalog.routes] if name != ANY_NAME]
    return dumps({"object": "list", "data": data})


async def retrieve_model(http: HttpContext) -> bytes:
    """Describes one model."""
    catalog, name = http.context.catalog, http.request.path_params["model"]
    catalog.resolve(name)
    return dumps(_describe(name, catalog))


def _describe(name: str, catalog: Catalog) -> dict[str, object]:
    return {"id": name, "object": "model", "created": catalog.created, "owned_by": "headway"}
