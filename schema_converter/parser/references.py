"""Drafts, base URIs and `$ref`. Nothing is ever fetched."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from referencing import Registry, Specification
from referencing import jsonschema as specifications
from referencing.exceptions import Unresolvable

from schema_converter.errors import Path, UnlocatedError, iterate_containers
from schema_converter.parser.keywords import find_foreign_keywords
from schema_converter.parser.metaschemas import find_metaschema

_OLD_DRAFT = re.compile(r"json-schema\.org/draft-0([0-7])/")
_DATED_DRAFT = re.compile(r"json-schema\.org/draft/(2019|2020)-")
_LATEST_DRAFT = 2020
_DEFINITIONS = ("$defs", "definitions")
# The base URI for relative identifiers.
_DOCUMENT_URI = "https://schema.invalid/root"
_MISSING = object()


class Scope(NamedTuple):
    """A schema resource: the document, or a subschema with an identifier of its own."""

    root: Any
    uri: str
    draft: int
    # Whether `$schema` names the draft.
    has_declared_draft: bool = False
    # Inside a metaschema, the URI of the first one entered: the target of its dynamic references.
    metaschema_uri: str | None = None

    @property
    def ignores_ref_siblings(self) -> bool:
        return self.draft <= 7

    def enter_subschema(self, subschema: dict[str, Any]) -> "Scope":
        identifier = subschema.get("id" if self.draft == 4 else "$id")
        if not isinstance(identifier, str) or identifier[:1] in ("", "#") or subschema is self.root:
            return self
        if self.ignores_ref_siblings and "$ref" in subschema:
            return self
        try:
            uri = urldefrag(urljoin(self.uri, identifier)).url
        except ValueError:
            raise UnlocatedError(f"the identifier {identifier!r} is not a URI", subschema) from None
        return _apply_declared_draft(self._replace(root=subschema, uri=uri))


class Target(NamedTuple):
    schema: Any
    scope: Scope
    # False if the same reference may have another target elsewhere in its resource.
    is_cacheable: bool = True


def _apply_declared_draft(scope: Scope) -> Scope:
    """Sets the draft from the `$schema` of `scope.root`, if it has one."""
    uri = scope.root.get("$schema")
    if not uri:
        return scope
    match = _OLD_DRAFT.search(str(uri)) or _DATED_DRAFT.search(str(uri))
    draft = int(match[1]) if match else _LATEST_DRAFT
    if draft < 4:
        raise UnlocatedError("drafts before 4 are not supported", scope.root, "$schema")
    return scope._replace(draft=4 if draft == 5 else draft, has_declared_draft=bool(match))


class References:
    def __init__(self, document: Any) -> None:
        self._document = document
        scope = Scope(document, _DOCUMENT_URI, _LATEST_DRAFT)
        if isinstance(document, dict):
            scope = _apply_declared_draft(scope)._replace(root=None).enter_subschema(document)
        self.root_scope = scope._replace(root=document)

    def resolve(self, subschema: dict[str, Any], keyword: str, scope: Scope) -> Target:
        """The target of a reference keyword, and the scope that contains it."""
        reference = subschema[keyword]
        is_cacheable = True
        if keyword != "$ref" and scope.metaschema_uri:
            target, target_scope = _resolve_in_metaschema(scope.metaschema_uri, scope)
        elif reference[:2] in ("#", "#/"):
            steps = _parse_pointer(reference)
            target, target_scope = _follow_pointer(scope, steps)
            if target is _MISSING:
                # Some generators put an id on every subschema, but still resolve pointers from the root.
                target, target_scope = _follow_pointer(self.root_scope, steps)
            if target is _MISSING:
                target, target_scope = self._resolve_nested_definition(subschema, keyword, steps)
                is_cacheable = False
        else:
            target, target_scope = (
                (_MISSING, scope) if scope.metaschema_uri else self._look_up_reference(reference, scope)
            )
            if target is _MISSING:
                target, target_scope = _resolve_in_metaschema(reference, scope)
        if not isinstance(target, dict | bool):
            reason = f"{keyword} {reference!r} names no schema in this document, and nothing is fetched"
            raise UnlocatedError(reason, subschema, keyword)
        if keyword != "$ref" and self._depends_on_path(keyword, reference, target):
            raise UnlocatedError(
                f"{keyword} with several possible targets is not supported", subschema, keyword
            )
        return Target(target, target_scope, is_cacheable)

    @cached_property
    def has_foreign_keywords(self) -> bool:
        """Whether some object has a keyword that its draft lacks. Data and property names may count too."""
        objects, pending, visited = [], [self._document], set()
        drafts = {self.root_scope.draft}
        for value in pending:
            if id(value) not in visited:
                visited.add(id(value))
                if isinstance(value, dict):
                    objects.append(value)
                    value = value.values()
                pending += [member for member in value if isinstance(member, dict | list | tuple)]
        for value in objects:
            if "$schema" in value:
                with suppress(UnlocatedError):
                    drafts.add(_apply_declared_draft(self.root_scope._replace(root=value)).draft)
        return any(find_foreign_keywords(value, draft) for draft in drafts for value in objects)

    def _resolve_nested_definition(
        self, subschema: dict[str, Any], keyword: str, steps: list[str]
    ) -> tuple[Any, Scope]:
        """A schema that was pasted into a property keeps its `$defs` there, and its pointers unchanged.

        The innermost enclosing object with the definition wins, or else the only one in the document.
        """
        owners = self._definition_owners.get(tuple(steps[:2]), set())
        path = self._paths.get(id(subschema), ())
        enclosing = (path[:length] for length in range(len(path), 0, -1))
        owner = next((prefix for prefix in enclosing if prefix in owners), None)
        if owner is None and len(owners) > 1:
            reason = f"{keyword} {subschema[keyword]!r} is ambiguous: {len(owners)} nested schemas define it"
            raise UnlocatedError(reason, subschema, keyword)
        return _follow_pointer(self.root_scope, (*(owner or next(iter(owners), ())), *steps))

    @cached_property
    def _definition_owners(self) -> dict[tuple[str, ...], set[Path]]:
        """For each ("$defs" or "definitions", name), the paths of the objects that have that definition."""
        owners: dict[tuple[str, ...], set[Path]] = defaultdict(set)
        for path, container in iterate_containers(self._document):
            for keyword in _DEFINITIONS:
                if isinstance(container, dict) and isinstance(container.get(keyword), dict):
                    for name in container[keyword]:
                        owners[keyword, name].add(path)
        return owners

    def _look_up_reference(self, reference: str, scope: Scope) -> tuple[Any, Scope]:
        for registry in self._registries:
            try:
                target = registry.resolver(scope.uri).lookup(reference).contents
            except (Unresolvable, LookupError, TypeError, ValueError):
                continue
            return target, _follow_pointer(self.root_scope, self._paths.get(id(target), ()))[1]
        return _MISSING, scope

    @cached_property
    def _paths(self) -> dict[int, Path]:
        return {id(container): path for path, container in iterate_containers(self._document)}

    @cached_property
    def _registries(self) -> list[Registry[Any]]:
        """One registry per candidate draft: documents without `$schema` often use an older one."""
        drafts: list[Specification[Any]] = [specifications.DRAFT202012, specifications.DRAFT7]
        if self.root_scope.draft <= 7:
            drafts = [specifications.DRAFT4 if self.root_scope.draft == 4 else specifications.DRAFT7]
        registries = []
        for draft in drafts:
            resource = draft.create_resource(self._document)
            try:
                registries.append(Registry().with_resource(_DOCUMENT_URI, resource).crawl())
            except (AttributeError, TypeError, ValueError):
                continue  # The document is not valid in this draft.
        return registries

    def _depends_on_path(self, keyword: str, reference: str, target: Any) -> bool:
        """Whether a dynamic reference could be rebound. Otherwise it is a plain one."""
        anchor = keyword.replace("Ref", "Anchor")
        name = reference.partition("#")[2] if keyword == "$dynamicRef" else True
        if not isinstance(target, dict) or target.get(anchor) != name:
            return False
        return any(
            isinstance(other, dict) and other is not target and other.get(anchor) == name
            for _, other in iterate_containers(self._document)
        )


def _parse_pointer(fragment: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/")[1:]]


def _resolve_in_metaschema(reference: str, scope: Scope) -> tuple[Any, Scope]:
    try:
        uri, fragment = urldefrag(urljoin(scope.uri, reference))
    except ValueError:
        return _MISSING, scope
    metaschema = find_metaschema(uri)
    if metaschema is None:
        return _MISSING, scope
    uri, root = metaschema
    scope = _apply_declared_draft(Scope(root, uri, _LATEST_DRAFT, True, scope.metaschema_uri or uri))
    if fragment[:1] not in ("", "/") and fragment != root.get("$dynamicAnchor"):
        return _MISSING, scope
    return _follow_pointer(scope, _parse_pointer(fragment))


def _follow_pointer(scope: Scope, steps: Iterable[str | int]) -> tuple[Any, Scope]:
    value = scope.root
    for step in steps:
        if isinstance(value, dict):
            scope = scope.enter_subschema(value)
            value = value.get(step, _MISSING)
        elif isinstance(value, list | tuple) and str(step).isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _MISSING, scope
    return value, scope
