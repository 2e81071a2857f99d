"""`const` and `enum`."""

from collections.abc import Iterable
from typing import Any

from schema_converter.limits import MAX_NESTING
from schema_converter.parser.subschema import Subschema, is_number
from schema_converter.type_constraints import (
    CLOSED,
    NO_VALUE,
    ArrayConstraint,
    Constants,
    ObjectConstraint,
    Schema,
    TypeConstraint,
    normalize_number,
)


def _parse_number(value: int | float, subschema: Subschema) -> int | float:
    number = normalize_number(value)
    # In draft 4 an integer has no exponent, so `1e23` must be generated in full.
    needs_digits = subschema.scope.draft == 4 and subschema.values.get("type") == "integer"
    return int(number) if needs_digits and isinstance(number, int) else number


def parse_constants(subschema: Subschema, keyword: str) -> Schema:
    def build_schema(values: Iterable[Any], depth: int) -> Schema:
        if depth > MAX_NESTING:
            subschema.raise_error(f"{keyword} nests deeper than {MAX_NESTING} levels", keyword)
        scalars: dict[str, dict[Any, None]] = {"string": {}, "number": {}, "boolean": {}, "null": {}}
        constraints: list[TypeConstraint] = []
        for value in values:
            if isinstance(value, str):
                scalars["string"][value] = None
            elif value is None or isinstance(value, bool):
                scalars["null" if value is None else "boolean"][value] = None
            elif is_number(value):
                scalars["number"][_parse_number(value, subschema)] = None
            elif isinstance(value, list | tuple):
                items = [build_schema([item], depth + 1) for item in value]
                constraints.append(ArrayConstraint(items, NO_VALUE, len(items), len(items)))
            elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
                members = {key: build_schema([member], depth + 1) for key, member in value.items()}
                constraints.append(ObjectConstraint(members, dict.fromkeys(members), CLOSED))
            else:
                subschema.raise_error(f"{keyword} contains {value!r:.40}, which is not a JSON value", keyword)
        constraints += [Constants(json_type, found) for json_type, found in scalars.items() if found]
        return Schema(constraints, subschema.source)

    return build_schema(subschema.get_array("enum") if keyword == "enum" else [subschema.source["const"]], 0)
