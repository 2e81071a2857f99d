"""One schema object, with validated access to its keywords."""

from collections.abc import Sequence
from itertools import repeat
from math import isfinite
from typing import Any, NoReturn, cast

from grammar_engine.errors import GrammarError
from schema_converter.caches import shared_cache
from schema_converter.errors import UnlocatedError
from schema_converter.formats import FORMATS
from schema_converter.languages import Language, build_pattern_language
from schema_converter.parser.keywords import (
    CONSTRAINING_KEYWORDS,
    find_foreign_keywords,
    remove_unset_keywords,
)
from schema_converter.parser.references import References, Scope
from schema_converter.type_constraints import ANY_BY_TYPE, ANY_INTEGER, ANYTHING, NO_VALUE, AllOf, Schema

TYPE_CONSTRAINTS = {**ANY_BY_TYPE, "integer": ANY_INTEGER}


class Document:
    """Maps each schema object to one node, however it is referenced.

    A foreign keyword, one that the document's draft does not define, is enforced because its author
    intended it. That narrows a subschema, and so would widen its complement. Wherever a subschema is
    negated, its *strict* node is used: a second node, which ignores foreign keywords as a validator of the
    draft does.
    """

    def __init__(self, root: Any, *, root_type: str | None = None) -> None:
        """`root_type` restricts the top-level value to one JSON type. References to `#` are unaffected."""
        if root_type is not None and root_type not in TYPE_CONSTRAINTS:
            raise ValueError(f"root_type must be one of {', '.join(TYPE_CONSTRAINTS)}, not {root_type!r}")
        self._references = References(root)
        self._nodes: dict[tuple[int, bool, str | None], Schema] = {}
        self._targets: dict[tuple[int, bool, str | None, str, str], Schema] = {}
        self.root = self.get_node(root, self._references.root_scope)
        if root_type is not None:
            self.root = AllOf([Schema([TYPE_CONSTRAINTS[root_type]]), self.root], root)

    @property
    def has_foreign_keywords(self) -> bool:
        return self._references.has_foreign_keywords

    def get_node(
        self, raw: dict[str, Any] | bool, scope: Scope, is_strict: bool = False, skip_reference: bool = True
    ) -> Schema:
        """Most subschemas give only a type or a reference, and need no node of their own."""
        if isinstance(raw, bool):
            return ANYTHING if raw else NO_VALUE
        values = remove_unset_keywords(raw)
        if is_strict and (foreign := find_foreign_keywords(values, scope.enter_subschema(raw).draft)):
            values = {keyword: value for keyword, value in values.items() if keyword not in foreign}
        keywords = CONSTRAINING_KEYWORDS.intersection(values)
        if "format" in keywords and isinstance(raw["format"], str) and raw["format"] not in FORMATS:
            keywords.remove("format")
        if not keywords:
            return ANYTHING
        if len(keywords) == 1 and "type" in keywords and (plain := _get_plain_type(raw["type"])):
            return plain
        scope = scope.enter_subschema(raw)
        if scope.has_declared_draft:
            # OpenAPI's keyword admits `null`, which no validator of a JSON Schema draft does.
            keywords.discard("nullable")
        if "$ref" in keywords:
            if scope.ignores_ref_siblings:
                keywords, values = {"$ref"}, {"$ref": raw["$ref"]}
            if len(keywords) == 1 and skip_reference:
                return self.resolve_target(raw, "$ref", scope, is_strict)
        key = (id(raw), is_strict, scope.metaschema_uri)
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = Subschema(raw, values, keywords, scope, self, is_strict)
        return node

    def get_strict_node(self, subschema: "Subschema") -> "Subschema":
        """`subschema` must have a keyword of its own draft other than `type` and `$ref`."""
        if not self.has_foreign_keywords:
            return subschema
        return cast(Subschema, self.get_node(subschema.source, subschema.scope, True))

    def resolve_target(self, raw: dict[str, Any], keyword: str, scope: Scope, is_strict: bool) -> Schema:
        reference = raw[keyword]
        if not isinstance(reference, str):
            raise UnlocatedError(f"{keyword} must be a string", raw, keyword)
        key = (id(scope.root), is_strict, scope.metaschema_uri, keyword, reference)
        node = self._targets.get(key)
        if node is None:
            target = self._references.resolve(raw, keyword, scope)
            # A chain of references may be a cycle, which the solver reports.
            node = self.get_node(target.schema, target.scope, is_strict, skip_reference=False)
            if target.is_cacheable:
                self._targets[key] = node
            if isinstance(node, Subschema) and node.name is None:
                node.name = reference.rpartition("/")[2].lstrip("#") or "document"
        return node


def _get_plain_type(names: object) -> Schema | None:
    if isinstance(names, str):
        return _build_plain_type(names)
    return _build_plain_type(*names) if isinstance(names, list) and _are_all_strings(names) else None


@shared_cache
def _build_plain_type(*names: str) -> Schema | None:
    constraints = [TYPE_CONSTRAINTS[name] for name in names if name in TYPE_CONSTRAINTS]
    return (
        Schema(constraints)
        if len({constraint.json_type for constraint in constraints}) == len(names)
        else None
    )


class Subschema(Schema):
    """A node whose keywords are parsed when it is first solved."""

    __slots__ = ("definition", "document", "is_strict", "keywords", "scope", "values")
    source: dict[str, Any]

    def __init__(
        self,
        raw: dict[str, Any],
        values: dict[str, Any],
        keywords: set[str],
        scope: Scope,
        document: Document,
        is_strict: bool,
    ) -> None:
        super().__init__(None, raw)
        # `raw` without the keywords that this node ignores.
        self.values = values
        self.keywords = keywords
        self.scope = scope
        self.document = document
        self.is_strict = is_strict
        self.definition: Schema | None = None

    def get_strict_view(self) -> "Subschema":
        """The same keywords with strict nodes as children, for reading the children that are negated."""
        if self.is_strict or not self.document.has_foreign_keywords:
            return self
        return Subschema(self.source, self.values, self.keywords, self.scope, self.document, True)

    def is_foreign(self, keyword: str) -> bool:
        return keyword in find_foreign_keywords(self.values, self.scope.draft)

    def raise_error(self, reason: str, *path: str | int) -> NoReturn:
        raise UnlocatedError(reason, self.source, *path)

    def parse_child(self, raw: object, *path: str | int) -> Schema:
        if isinstance(raw, dict | bool):
            return self.document.get_node(raw, self.scope, self.is_strict)
        if raw != []:  # PHP serializes `{}` as `[]`.
            self.raise_error("a schema must be an object or a boolean", *path)
        return ANYTHING

    def parse_schema(self, keyword: str) -> Schema:
        return self.parse_child(self.values[keyword], keyword) if keyword in self.values else ANYTHING

    def parse_schemas(self, keyword: str) -> list[Schema]:
        if keyword not in self.values:
            return []
        return [self.parse_child(raw, keyword, index) for index, raw in enumerate(self.get_array(keyword))]

    def parse_named_schemas(self, keyword: str) -> dict[str, Schema]:
        return {name: self.parse_child(raw, keyword, name) for name, raw in self.get_mapping(keyword).items()}

    def resolve_target(self, keyword: str) -> Schema:
        return self.document.resolve_target(self.source, keyword, self.scope, self.is_strict)

    def get_array(self, keyword: str) -> Sequence[Any]:
        value = self.values.get(keyword, ())
        if not isinstance(value, list | tuple):
            self.raise_error(f"{keyword} must be an array", keyword)
        return value

    def get_mapping(self, keyword: str) -> dict[str, Any]:
        value = self.values.get(keyword, {})
        if not isinstance(value, dict) or not _are_all_strings(value):
            self.raise_error(f"{keyword} must be an object", keyword)
        return value

    def parse_names(self, value: object, *path: str) -> dict[str, None]:
        if value is None or value == {}:
            return {}
        if not isinstance(value, list | tuple) or not _are_all_strings(value):
            self.raise_error(f"{path[0]} must list property names in an array", *path)
        return dict.fromkeys(value)

    def get_string(self, keyword: str) -> str:
        value = self.values[keyword]
        if not isinstance(value, str):
            self.raise_error(f"{keyword} must be a string", keyword)
        return value

    def get_flag(self, keyword: str) -> bool:
        value = self.values.get(keyword, False)
        if not isinstance(value, bool):
            self.raise_error(f"{keyword} must be true or false", keyword)
        return value

    def get_number(self, keyword: str) -> int | float:
        value = self.values[keyword]
        if not is_number(value):
            self.raise_error(f"{keyword} must be a number that a double can hold", keyword)
        return value

    def get_count(self, keyword: str) -> int | None:
        if keyword not in self.values:
            return None
        value = self.values[keyword]
        if not is_number(value) or value < 0 or value % 1:
            self.raise_error(f"{keyword} must be a non-negative integer", keyword)
        return int(value)

    def parse_pattern(self, pattern: str, *path: str) -> Language:
        try:
            return build_pattern_language(pattern)
        except GrammarError as error:
            self.raise_error(f"{path[0]} cannot be enforced: {error}", *path)


def is_number(value: object) -> bool:
    try:
        return isinstance(value, int | float) and not isinstance(value, bool) and isfinite(value)
    except OverflowError:
        return False


def _are_all_strings(values: Any) -> bool:
    return all(map(isinstance, values, repeat(str)))
