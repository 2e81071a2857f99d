"""Renders a JSON Schema as an indented list of keys, for the prompt.

Models follow a schema best when it is shown as JSON, but small ones copy it wherever the grammar allows.
For those schemas, the outline has one line for each key: its name, type, constraints and description.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

_MAX_DEPTH = 32  # subschemas below this depth are shown as JSON
_INDENT = "  "
_KEY_SOURCES = ("properties", "$ref", "allOf", "anyOf", "oneOf")  # an object with none declares no keys
_HIDDEN_KEYWORDS = (
    *("$defs", "definitions"),
    *("$schema", "$id", "$comment", "discriminator", "title", "description", "required"),
)


class _Outline(NamedTuple):
    summary: str  # the type and its constraints, on one line
    description: str
    lines: list[str]  # the keys or alternatives, which are listed below the summary


def is_copyable(schema: Any) -> bool:
    """Whether an object of a valid output may have keys that also are keywords in the text of `schema`."""
    if isinstance(schema, dict) and schema.get("type") == "object" and schema.keys().isdisjoint(_KEY_SOURCES):
        return True
    pending = [schema]
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if node.get("additionalProperties") not in (None, False) or node.get("patternProperties"):
                return True
            members = node["properties"] if isinstance(node.get("properties"), dict) else {}
            if any(isinstance(node.get(key), str) and not _is_enum(members[key]) for key in members):
                return True
            pending += members.values()
            pending += [value for keyword, value in node.items() if keyword != "properties"]
    return False


def _is_enum(schema: Any) -> bool:
    return isinstance(schema, dict) and ("enum" in schema or "const" in schema)


def render_outline(schema: Any) -> str:
    """Accepts any JSON value. A referenced subschema is expanded at its first use only."""
    outline = _Renderer(schema).render(schema, "", 0)
    heading = outline.summary + (" with these keys:" if outline.lines and outline.summary == "object" else "")
    return "\n".join(filter(None, [heading, *outline.lines, outline.description]))


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Renderer:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._scopes: list[dict[str, Any]] = []  # the subschemas that enclose the current one
        # By `id`, the name of each referenced subschema that has been rendered. A later use has only that.
        self._names = {id(root): "the whole reply"}

    def render(self, schema: Any, key: str, depth: int) -> _Outline:
        """`key` is the name of the enclosing property."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _Outline("any value" if schema is True else _dump_json(schema), "", [])
        self._scopes.append(schema)
        # Each step removes the keywords that it has shown.
        keywords = {name: value for name, value in schema.items() if name not in _HIDDEN_KEYWORDS}
        parts = self._render_applicators(keywords, key, depth + 1)
        if own := self._render_type(schema, keywords, key, depth + 1):
            parts.insert(0, own)
        self._scopes.pop()

        summary = " and ".join(dict.fromkeys(part.summary for part in parts)) or "any value"
        constraints = [f"{name} {_dump_json(value)}" for name, value in keywords.items() if value is not None]
        descriptions = [_get_description(schema, key), *(part.description for part in parts)]
        return _Outline(
            ", ".join([summary, *constraints]),
            " ".join(dict.fromkeys(filter(None, descriptions))),
            [line for part in parts for line in part.lines],
        )

    def _render_applicators(self, keywords: dict[str, Any], key: str, depth: int) -> list[_Outline]:
        parts = []
        if (target := self._resolve_reference(keywords.get("$ref"))) is not None:
            name = keywords.pop("$ref").rpartition("/")[2]
            parts.append(self._render_reference(target, name, key, depth))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(keywords.get(keyword), list):
                branches = [self.render(branch, key, depth) for branch in keywords.pop(keyword)]
                parts += branches if keyword == "allOf" else [_join_alternatives(branches)]
        return parts

    def _resolve_reference(self, reference: Any) -> Any:
        """Returns the target of a JSON pointer, in the root or else in an enclosing subschema, or None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        steps = [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]
        for target in (self._root, *reversed(self._scopes)):
            with suppress(LookupError, TypeError, ValueError):
                for step in steps:
                    target = target[int(step) if isinstance(target, list) else step]
                return target
        return None

    def _render_reference(self, target: Any, name: str, key: str, depth: int) -> _Outline:
        if id(target) in self._names:
            return _Outline(f"same type as {self._names[id(target)]}", "", [])
        self._names[id(target)] = name
        outline = self.render(target, name, depth)
        return outline._replace(summary=f"{name} {outline.summary}") if key else outline

    def _render_type(
        self, schema: dict[str, Any], keywords: dict[str, Any], key: str, depth: int
    ) -> _Outline | None:
        declared = keywords.pop("type", None) or []
        types = list(map(str, declared if isinstance(declared, list) else [declared]))
        if "const" in keywords:
            return _Outline(_dump_json(keywords.pop("const")), "", [])
        if isinstance(keywords.get("enum"), list):
            return _Outline("one of " + ", ".join(map(_dump_json, keywords.pop("enum"))), "", [])
        if not types and ("properties" in keywords or "required" in schema):
            types = ["object"]
        if not types and "items" in keywords:
            types = ["array"]
        if keywords.pop("nullable", False) and types:
            types.append("null")
        branches = []
        for name in dict.fromkeys(types):
            if name == "object":
                branches.append(self._render_object(schema, keywords, key, depth))
            elif name == "array":
                branches.append(self._render_array(keywords, key, depth))
            else:
                branches.append(_Outline(name, "", []))
        return _join_alternatives(branches) if branches else None

    def _render_object(
        self, schema: dict[str, Any], keywords: dict[str, Any], key: str, depth: int
    ) -> _Outline:
        properties, required = keywords.pop("properties", None), schema.get("required")
        required_keys = dict.fromkeys(map(str, required if isinstance(required, list) else ()), True)
        members = properties if isinstance(properties, dict) else {}
        lines = []
        for name, member in (members | {k: True for k in required_keys if k not in members}).items():
            if member is not False:
                outline = self.render(member, name, depth)
                lines += _format_item(
                    _dump_json(name), outline, "" if name in required_keys else ", optional"
                )
        others = keywords.pop("additionalProperties", False)
        if others is False or others is None:
            return _Outline("object", "", lines)
        values = self.render(others, key, depth)
        if lines:
            return _Outline("object", "", lines + _format_item("any other key", values))
        summary = (
            f"object with one key for each item that is mentioned, and its {values.summary} as the value"
        )
        return values._replace(summary=summary)

    def _render_array(self, keywords: dict[str, Any], key: str, depth: int) -> _Outline:
        is_draft7_tuple = isinstance(keywords.get("items"), list)
        prefix = keywords.pop("items" if is_draft7_tuple else "prefixItems", None)
        rest = keywords.pop("additionalItems" if is_draft7_tuple else "items", None)
        items = self.render(rest, key, depth) if isinstance(rest, dict) else None
        if not isinstance(prefix, list):
            return items._replace(summary=f"array of {items.summary}") if items else _Outline("array", "", [])
        lines = []
        for number, item in enumerate(prefix, 1):
            lines += _format_item(f"item {number}", self.render(item, key, depth))
        return _Outline("array", "", lines + (_format_item("later items", items) if items else []))


def _get_description(schema: dict[str, Any], key: str) -> str:
    """Omits a title that repeats `key`, as pydantic generates one for every field."""
    title, description = schema.get("title"), schema.get("description")
    if isinstance(title, str) and _normalize_name(title) in (_normalize_name(key), ""):
        title = None
    texts = [text for text in (title if key else None, description) if isinstance(text, str)]
    return ": ".join(filter(None, texts))


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _join_alternatives(branches: list[_Outline]) -> _Outline:
    if sum(bool(branch.lines or branch.description) for branch in branches) > 1:
        items = [_format_item(f"alternative {number}", branch) for number, branch in enumerate(branches, 1)]
        return _Outline(
            "value that matches one of these alternatives", "", [line for item in items for line in item]
        )
    return _Outline(
        " or ".join(branch.summary for branch in branches),
        "".join(branch.description for branch in branches),
        [line for branch in branches for line in branch.lines],
    )


def _format_item(label: str, outline: _Outline, suffix: str = "") -> list[str]:
    heading = f"- {label} ({outline.summary}{suffix})"
    if outline.description:
        heading += f": {outline.description}"
    return [heading, *(_INDENT + line for line in outline.lines)]
