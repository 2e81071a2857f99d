import pytest

from schema_converter import SchemaError, schema_to_grammar
from tests.schema_converter.checks import check_schema

INTEGER = {"type": "integer"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"a/b~ c": {"anyOf": [False, INTEGER]}}, "$ref": "#/$defs/a~1b~0%20c/anyOf/1"},
        {"$defs": {"n": {"$anchor": "n", **INTEGER}}, "$ref": "#n"},
        {"$defs": {"n": {"$dynamicAnchor": "n", **INTEGER}}, "$dynamicRef": "#n"},
        {"$id": "urn:example:a", "$defs": {"n": INTEGER}, "$ref": "urn:example:a#/$defs/n"},
        {
            "$id": "https://example.org/a/root.json",
            "$defs": {"n": False, "b": {"$id": "b.json", "$defs": {"n": INTEGER}, "$ref": "#/$defs/n"}},
            "$ref": "/a/b.json",
        },
        {"$schema": DRAFT_7, "definitions": {"n": {"$id": "#n", **INTEGER}}, "allOf": [{"$ref": "#n"}]},
        {
            "$schema": DRAFT_4,
            "definitions": {"n": {"id": "n.json", **INTEGER}},
            "allOf": [{"$ref": "n.json"}],
        },
    ],
)
def test_reference_forms_resolve(schema):
    check_schema(schema, [1], ["a"])


def test_siblings_apply_unless_an_old_draft_is_declared():
    schema = {"definitions": {"n": INTEGER}, "$ref": "#/definitions/n", "maximum": 6}
    check_schema(schema, [6], [7, "a"])
    check_schema({"$schema": DRAFT_7, **schema}, [7], ["a"])


def test_recursion_has_no_depth_limit():
    tree = []
    for _ in range(300):
        tree = [tree]
    check_schema({"type": "array", "items": {"$ref": "#"}}, [tree], [[[[1]]]])


def test_a_union_may_refer_to_itself_from_a_required_property():
    def node(tag):
        properties = {"of": {"$ref": "#"}, "tag": {"const": tag}}
        return {"type": "object", "properties": properties, "required": ["of", "tag"]}

    value = {"of": {"of": 1, "tag": "a"}, "tag": "b"}
    check_schema({"oneOf": [node("a"), node("b"), INTEGER]}, [value], [{"of": "", "tag": "a"}])


def test_unused_definitions_are_not_parsed():
    assert schema_to_grammar({"$defs": {"broken": {"pattern": "("}}, **INTEGER}).accepts("1")


def test_root_type_restricts_the_resolved_root_only():
    node = {"type": ["object", "null"], "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}
    schema = {"$schema": DRAFT_7, "definitions": {"node": node}, "$ref": "#/definitions/node"}
    grammar = schema_to_grammar(schema, root_type="object")
    assert grammar.accepts('{"next": {"next": null}}')
    assert not grammar.accepts("null")
    assert not schema_to_grammar(True, root_type="object").accepts("1")
    with pytest.raises(SchemaError, match="no value satisfies"):
        schema_to_grammar(INTEGER, root_type="object")


@pytest.mark.parametrize(
    "uri",
    [
        DRAFT_4,
        DRAFT_7,
        "https://json-schema.org/draft-06/schema",
        "https://json-schema.org/draft/2019-09/schema",
        "https://json-schema.org/draft/2020-12/schema",
    ],
)
def test_reference_to_metaschema_resolves(uri):
    accepted = [{}, {"type": "string"}, {"properties": {"a": {"minLength": 1}}}]
    rejected = [5, {"type": "text"}, {"properties": {"a": {"minLength": -1}}}]
    check_schema({"$ref": uri}, accepted, rejected, walks=0)


def test_reference_into_metaschema_resolves():
    check_schema({"$ref": f"{DRAFT_7}/definitions/nonNegativeInteger"}, [0], [-1])
    # Entered directly, a vocabulary's dynamic references resolve to that vocabulary alone.
    applicator = {"$ref": "https://json-schema.org/draft/2020-12/meta/applicator"}
    check_schema(applicator, [{"not": {"type": 5}}], [{"not": {"not": 5}}], walks=0)


def test_nested_definitions_resolve_to_the_innermost_owner():
    def embed_definition(item):
        return {"$defs": {"X": item}, "type": "array", "items": {"$ref": "#/$defs/X"}}

    properties = {"a": embed_definition(INTEGER), "b": embed_definition({"type": "null"})}
    check_schema({"properties": properties}, [{"a": [1], "b": [None]}], [{"a": [None]}, {"b": [1]}], walks=0)
    check_schema({"$defs": {"X": {"const": 0}}, "properties": properties}, [{"b": [0]}], [{"b": [None]}])
    sibling = {"a": embed_definition(INTEGER), "b": {"$ref": "#/$defs/X"}}
    check_schema({"properties": sibling}, [{"b": 1}], [{"b": None}], walks=0)
