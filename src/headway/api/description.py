"""The OpenAPI description of routes that parse their own bodies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from headway.api.routes import Route


def describe(description: dict[str, Any], families: Mapping[str, Sequence[Route]]) -> None:
    """Adds the routes to FastAPI's description of the rest."""
    routes = [(family, route) for family, members in families.items() for route in members]
    schemas, components = msgspec.json.schema_components(
        [route.body for _, route in routes], ref_template="#/components/schemas/{name}"
    )
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    components |= description.get("components", {}).get("schemas", {})
    description["components"] = {"schemas": components, "securitySchemes": bearer}
    description["security"] = [{"bearer": []}, {}]
    for (family, route), schema in zip(routes, schemas, strict=True):
        path = route.path.replace(":path", "")
        operation: dict[str, Any] = {
            "tags": [family],
            "summary": route.handler.__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {
                "200": {"description": "The answer."},
                "default": {"description": f"An error, in the shape that {family} clients expect."},
            },
        }
        if route.body is not None:
            content = {"application/json": {"schema": schema}}
            operation["requestBody"] = {"required": True, "content": content}
        description["paths"].setdefault(path, {})[route.method.lower()] = operation
