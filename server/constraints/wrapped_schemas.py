"""Detects a schema that is nested under a key that JSON Schema does not define.

The specification ignores unknown keys, so `{"name": "x", "schema": {...}}` would allow any JSON value.
"""

import json
from typing import Any

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ENVELOPE_KEYS = {"name", "description", "strict", "type", "schema", "json_schema"}
# With one of these, a root has a structure of its own, and its unknown keys are annotations.
_STRUCTURAL_KEYWORDS = {
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"),
    *("properties", "patternProperties", "additionalProperties", "items", "prefixItems"),
}
# The other keywords whose value may be an object.
_OBJECT_VALUED_KEYWORDS = {
    *("$defs", "definitions", "default", "example", "discriminator", "xml", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "unevaluatedProperties"),
    *("contains", "additionalItems", "unevaluatedItems", "contentSchema"),
}


def is_schema_like(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.get("type") in _JSON_TYPES or not _STRUCTURAL_KEYWORDS.isdisjoint(value)
    )


def unwrap_envelope(value: Any) -> Any:
    """Returns the schema inside a `response_format` or its `json_schema`, and any other `value` unchanged."""
    while (
        isinstance(value, dict)
        and value.keys() <= _ENVELOPE_KEYS
        and value.get("type") in (None, "json_schema", "json_object")
        and len(wrapper_keys := value.keys() & {"schema", "json_schema"}) == 1
    ):
        value = value[wrapper_keys.pop()]
    return value


def reject_wrapped_schema(source: str) -> None:
    """Raises SchemaError if the root of `source` has no structure, but an unknown key holds a schema."""
    from schema_converter import SchemaError

    try:
        root = json.loads(source.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return  # the converter reports the location
    if not isinstance(root, dict) or not _STRUCTURAL_KEYWORDS.isdisjoint(root):
        return
    if root.get("type", "object") != "object":
        return
    for key, value in root.items():
        if key in _OBJECT_VALUED_KEYWORDS or key.startswith("x-"):
            continue
        if is_schema_like(value) or unwrap_envelope(value) is not value:
            raise SchemaError(
                f"{key!r} is not a JSON Schema keyword, so the schema under it would not be enforced; "
                "pass that schema itself, or declare it in `properties`",
                "#/" + key.replace("~", "~0").replace("/", "~1"),
            )
