"""`unevaluatedProperties` and `unevaluatedItems`.

Which properties or items are evaluated depends on which branches hold, so a subschema is split into cases.
A case may omit a branch that holds: it then evaluates a subset, and another case evaluates the full set.
"""

from typing import NamedTuple

from schema_converter.errors import UnlocatedError
from schema_converter.limits import MAX_NESTING, MAX_UNEVALUATED_CASES
from schema_converter.parser.dependencies import parse_dependencies, require_key
from schema_converter.parser.keywords import REFERENCES
from schema_converter.parser.subschema import Subschema
from schema_converter.parser.typed_keywords import get_item_keywords, parse_key_patterns
from schema_converter.type_constraints import (
    ANYTHING,
    AllOf,
    AnyOf,
    ArrayConstraint,
    ObjectConstraint,
    Schema,
    negate_schema,
    restrict_type,
)


class _Case(NamedTuple):
    """When all `conditions` hold, these properties or items are evaluated."""

    conditions: tuple[Schema, ...] = ()
    # Property names, or item indices.
    locations: tuple[str | int, ...] = ()
    # The keys, or the items, that satisfy any of these.
    matching: tuple[Schema, ...] = ()

    def merge_case(self, other: "_Case") -> "_Case":
        return _Case(
            self.conditions + other.conditions,
            self.locations + other.locations,
            self.matching + other.matching,
        )


_NOTHING_EVALUATED = [_Case()]


def parse_unevaluated(subschema: Subschema, keyword: str) -> Schema:
    rest = subschema.parse_schema(keyword)
    if rest is ANYTHING:
        return ANYTHING
    options = []
    # A foreign keyword must not exempt a property or an item from a keyword that the draft defines.
    is_native = not subschema.is_foreign(keyword)
    start = subschema.document.get_strict_node(subschema) if is_native else subschema
    for case in _CaseFinder(subschema, keyword).find_adjacent_cases(start, 0):
        constraint: ObjectConstraint | ArrayConstraint
        if keyword == "unevaluatedProperties":
            names = dict.fromkeys(map(str, case.locations), ANYTHING)
            constraint = ObjectConstraint(names, {}, ((negate_schema(AnyOf(case.matching)), rest),))
        else:
            constraint = ArrayConstraint([ANYTHING] * len(set(case.locations)), AnyOf([rest, *case.matching]))
        options.append(AllOf([*case.conditions, restrict_type(constraint)]))
    return AnyOf(options, subschema.source)


class _CaseFinder:
    def __init__(self, owner: Subschema, keyword: str) -> None:
        self._owner = owner
        self._keyword = keyword
        self._cached_cases: dict[Schema, list[_Case]] = {}

    def _find_cases(self, schema: Schema, depth: int) -> list[_Case]:
        if not isinstance(schema, Subschema):
            return _NOTHING_EVALUATED
        if self._keyword in schema.keywords:
            return [_Case(matching=(ANYTHING,))]
        if schema not in self._cached_cases:
            self._cached_cases[schema] = self.find_adjacent_cases(schema, depth + 1)
        return self._cached_cases[schema]

    def find_adjacent_cases(self, subschema: Subschema, depth: int) -> list[_Case]:
        if depth > MAX_NESTING:
            self._owner.raise_error(f"applicators nest deeper than {MAX_NESTING} levels", self._keyword)
        keywords = subschema.keywords

        def add_conditions(branch: Schema, *conditions: Schema) -> list[_Case]:
            return [_Case(conditions).merge_case(case) for case in self._find_cases(branch, depth)]

        # The result is the Cartesian product of these factors.
        factors = [
            add_conditions(subschema.resolve_target(keyword)) for keyword in REFERENCES if keyword in keywords
        ]
        if not (subschema.scope.ignores_ref_siblings and "$ref" in keywords):
            factors.append([self._build_local_case(subschema)])
            factors += [add_conditions(part) for part in subschema.parse_schemas("allOf")]
            factors += [
                _add_empty_case(add_conditions(branch, branch)) for branch in subschema.parse_schemas("anyOf")
            ]
            factors.append(
                _add_empty_case(
                    [
                        case
                        for branch in subschema.parse_schemas("oneOf")
                        for case in add_conditions(branch, branch)
                    ]
                )
            )
            factors += [
                _add_empty_case(add_conditions(needed, require_key(name)))
                for name, needed in parse_dependencies(subschema)[1]
            ]
        if "if" in keywords:
            condition = subschema.parse_schema("if")
            when_true = self._multiply_cases(
                [add_conditions(condition, condition), add_conditions(subschema.parse_schema("then"))]
            )
            factors.append(
                _add_empty_case(
                    when_true + add_conditions(subschema.parse_schema("else"), negate_schema(condition))
                )
            )
        return self._multiply_cases(factors)

    def _build_local_case(self, subschema: Subschema) -> _Case:
        source = subschema.values
        if self._keyword == "unevaluatedProperties":
            if "additionalProperties" in source:
                return _Case(matching=(ANYTHING,))
            return _Case((), tuple(subschema.get_mapping("properties")), tuple(parse_key_patterns(subschema)))
        first_items, other_items = get_item_keywords(subschema)
        if other_items in source:
            return _Case(matching=(ANYTHING,))
        # In 2019-09, `contains` evaluates no item.
        has_contains = "contains" in source and subschema.scope.draft != 2019
        contained = (subschema.parse_schema("contains"),) if has_contains else ()
        prefix_length = len(subschema.get_array(first_items)) if first_items else 0
        if subschema.is_foreign("prefixItems"):
            prefix_length = max(prefix_length, len(subschema.get_array("prefixItems")))
        return _Case((), tuple(range(prefix_length)), contained)

    def _multiply_cases(self, factors: list[list[_Case]]) -> list[_Case]:
        cases = _NOTHING_EVALUATED
        for factor in factors:
            if len(cases) * len(factor) > MAX_UNEVALUATED_CASES:
                reason = f"{self._keyword} depends on more than {MAX_UNEVALUATED_CASES:,} sets of branches"
                raise UnlocatedError(reason, self._owner.source, self._keyword)
            cases = [case.merge_case(other) for case in cases for other in factor]
        return cases


def _add_empty_case(cases: list[_Case]) -> list[_Case]:
    return _NOTHING_EVALUATED + [case for case in cases if case.locations or case.matching]
