"""`dependencies`, and the two keywords that later drafts split it into."""

from schema_converter.parser.keywords import DEPENDENCIES
from schema_converter.parser.subschema import Subschema
from schema_converter.type_constraints import ObjectConstraint, Schema, negate_schema


def parse_dependencies(subschema: Subschema) -> tuple[list[tuple[str, str]], list[tuple[str, Schema]]]:
    """Pairs of a property and another that it needs, and of a property and a schema that it needs."""
    needed_names, needed_schemas = [], []
    for keyword in DEPENDENCIES:
        for name, needed in subschema.get_mapping(keyword).items():
            is_list = isinstance(needed, list | tuple)
            if keyword == "dependentRequired" or (keyword == "dependencies" and is_list):
                needed_names += [(name, other) for other in subschema.parse_names(needed, keyword, name)]
            else:
                needed_schemas.append((name, subschema.parse_child(needed, keyword, name)))
    return needed_names, needed_schemas


def require_key(name: str) -> Schema:
    """Returns the schema of the objects that have the property `name`."""
    return Schema([ObjectConstraint({}, {name: None})])


def forbid_key(name: str) -> Schema:
    """Returns the schema of all values except the objects that have the property `name`."""
    return negate_schema(require_key(name))
