"""Adds request bodies to the OpenAPI document, since the routes parse them without FastAPI."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

_REFERENCE = "#/components/schemas/{model}"


def describe_request_body(body: type[BaseModel]) -> dict[str, Any]:
    """Returns a route's `openapi_extra`."""
    schema = body.model_json_schema(ref_template=_REFERENCE)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def register_body_schemas(app: FastAPI) -> None:
    """Moves the request body schemas to `components`. Call it after adding the last route."""
    document = app.openapi()
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for operations in document["paths"].values():
        body = operations.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json")
        if body and "title" in (schema := body["schema"]):
            schemas.update(schema.pop("$defs", {}), **{schema["title"]: schema})
            body["schema"] = {"$ref": _REFERENCE.format(model=schema["title"])}
