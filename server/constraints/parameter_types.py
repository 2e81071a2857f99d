"""Finds the JSON types of a tool's parameters, for syntaxes that do not quote strings.

The grammar and the parser both use the result, so they agree on what is a string. An inexact result can only
remove values from the grammar. This avoids the schema solver, which is too slow for the front end.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from server.constraints.specs import Tool

_ALL_TYPES = frozenset(("string", "number", "boolean", "null", "array", "object"))
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_MAX_DEPTH = 32


def find_parameter_types(tool: Tool) -> dict[str | None, frozenset[str]]:
    """Maps each declared key to its possible types, and None to those of any other key."""
    if tool.is_custom:
        return {None: frozenset(["string"])}
    root = json.loads(tool.parameters or "{}")
    finder = _TypeFinder(root)
    branches = list(finder.iterate_branches(root))
    types: dict[str | None, frozenset[str]] = {None: _ALL_TYPES}
    if len(branches) == 1 and "patternProperties" not in branches[0]:
        types[None] = finder.find_types(branches[0].get("additionalProperties"))
    # The root's own properties hold in every branch.
    unconditional = {} if "$ref" in branches[0] else _get_properties(root)
    for branch in branches:
        for key, schema in _get_properties(branch).items():
            types[key] = types.get(key, frozenset()) | finder.find_types(schema)
    for key, schema in unconditional.items():
        types[key] &= finder.find_types(schema)
    return types


def _get_properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _get_list(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


class _TypeFinder:
    """Tolerates invalid schemas, whose errors the converter reports."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._types: dict[int, frozenset[str]] = {}

    def iterate_branches(self, root: Any) -> Iterator[dict[str, Any]]:
        """Yields `root` and the subschemas that apply to the same value."""
        pending: list[Any] = [root if isinstance(root, dict) else {}]
        seen = set()
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending += [self._resolve_reference(schema), schema.get("then"), schema.get("else")]
                pending += [part for key in ("allOf", "anyOf", "oneOf") for part in _get_list(schema, key)]

    def find_types(self, schema: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _ALL_TYPES
        if id(schema) not in self._types:
            self._types[id(schema)] = _ALL_TYPES  # for a reference cycle
            self._types[id(schema)] = self._intersect_keywords(schema, depth + 1)
        return self._types[id(schema)]

    def _intersect_keywords(self, schema: dict[str, Any], depth: int) -> frozenset[str]:
        types = _ALL_TYPES
        if "type" in schema:
            names = _get_list(schema, "type") or [schema["type"]]
            types &= {"number" if name == "integer" else str(name) for name in names}
        if values := [schema["const"]] if "const" in schema else _get_list(schema, "enum"):
            types &= {_TYPE_NAMES.get(type(value), "number") for value in values}
        for part in (self._resolve_reference(schema), *_get_list(schema, "allOf")):
            types &= self.find_types(part, depth)
        for keyword in ("anyOf", "oneOf"):
            if parts := _get_list(schema, keyword):
                types &= {name for part in parts for name in self.find_types(part, depth)}
        return types | {"null"} if schema.get("nullable") is True else types

    def _resolve_reference(self, schema: dict[str, Any]) -> Any:
        reference, target = schema.get("$ref"), self._root
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        for segment in unquote(reference[2:]).split("/"):
            key = segment.replace("~1", "/").replace("~0", "~")
            members = dict(enumerate(target)) if isinstance(target, list) else target
            if not isinstance(members, dict):
                return None
            target = members.get(int(key) if isinstance(target, list) and key.isdecimal() else key)
        return target
