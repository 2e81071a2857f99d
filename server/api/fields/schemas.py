"""Normalizes the forms in which a request may contain a JSON Schema."""

import json
import threading
from typing import Any

from server.api.encoding import to_json_preemptibly
from server.api.parsing import make_field_error, read_json
from server.constraints.wrapped_schemas import unwrap_envelope

ANY_OBJECT = '{"type":"object"}'
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def serialize_schema(schema: Any, param: str) -> str:
    """Compact JSON with its keys in the caller's order. vLLM's and SGLang's clients may send a string."""
    if isinstance(schema, str):
        schema = read_json(schema.encode(), param)
    schema = unwrap_envelope(schema)
    if not isinstance(schema, dict | bool):
        raise make_field_error(param, "a schema is an object or a boolean")
    try:
        # A large body is parsed in another thread, where the C encoder would hold the GIL for too long.
        is_large = threading.current_thread() is not threading.main_thread()
        return to_json_preemptibly(schema, _ENCODER) if is_large else _ENCODER.encode(schema)
    except ValueError:
        raise make_field_error(param, "the schema has a number too large for a 64-bit float") from None
