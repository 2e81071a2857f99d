from tests.schema_converter.checks import Text, check_schema

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def make_object(properties=None, **keywords):
    return {"type": "object", "properties": properties or {}, **keywords}


def test_required_keys_follow_their_declared_order():
    schema = make_object({"why": STRING, "hint": STRING, "answer": INTEGER}, required=["answer", "why"])
    check_schema(
        {**schema, "additionalProperties": False},
        [{"why": "", "hint": "", "answer": 1}, {"why": "", "answer": 1}],
        [{"answer": 1, "why": ""}, {"why": ""}, Text('{"why": "", "answer": 1,}')],
    )


def test_extra_keys_duplicate_no_key_in_any_encoding():
    check_schema(
        make_object({"id": INTEGER, "é": INTEGER}, additionalProperties=STRING),
        [{}, {"id": 1, "i": "", "idx": ""}, {"x\ny": "", "id": 1}],
        [
            {"id": ""},
            {"é": ""},
            *map(Text, [r'{"\u0069d": ""}', r'{"\u00E9": ""}', '{"id": 1, "id": 1}', '{"x": "", "x": ""}']),
            Text('{"x": "", "id": 1, "x": ""}'),
        ],
    )


def test_extra_keys_do_not_replace_a_required_key():
    check_schema(
        make_object({"id": INTEGER}, required=["id", "other"]),
        [{"id": 1, "other": 1, "x": 1}, {"x": 1, "id": 1, "other": 1}],
        [{"x": 1, "id": 1}],
    )


def test_unsatisfiable_properties_are_omitted():
    check_schema(
        make_object({"a": False, "b": {"enum": []}, "\ud800": {}, "c": {}}), [{"c": 1}], [{"a": 1}, {"b": 1}]
    )


def test_pattern_properties_apply_together_and_to_declared_keys():
    patterns = {"^n": INTEGER, "x$": {"minimum": 5}}
    check_schema(
        make_object({"nx": {"maximum": 6}}, patternProperties=patterns, additionalProperties=False),
        [{"nx": 5}, {"n1": 0, "n2": 0}, {"ax": "a"}, {"nax": 5}, {"n": 1, "ax": 5}, {"ax": 5, "n": 1}],
        [{"nx": 4}, {"nx": 7}, {"nax": 4}, {"nax": 5.5}, {"other": 1}],
    )


def test_property_names_is_enforced():
    check_schema(make_object(propertyNames={"pattern": "^[a-z]{2}$"}), [{"en": 1, "fr": 2}], [{"eng": 1}])
    listed = make_object({"c": {}}, propertyNames={"enum": ["a", "b"]})
    check_schema(listed, [{"a": 1, "b": 2}, {"b": 1, "a": 2}], [{"c": 1}, Text('{"a": 1, "a": 1}')])
    check_schema(
        make_object({"a": INTEGER}, propertyNames={"pattern": "^[ab]$"}), [{"a": 1, "b": ""}], [{"a": ""}]
    )


def test_property_counts_are_enforced():
    schema = make_object({"a": INTEGER, "b": INTEGER}, minProperties=2, maxProperties=3)
    check_schema(
        schema,
        [{"a": 1, "b": 1}, {"b": 1, "x": 1, "y": 1}, {"x": 1, "y": 1}],
        [{"a": 1}, Text('{"x": 1, "x": 2}'), {"a": 1, "b": 1, "x": 1, "y": 1}],
    )
    check_schema(make_object(minProperties=1), [{"a": 1}], [{}])
    classes = make_object(patternProperties={"^[ab]$": INTEGER, "^c$": STRING}, additionalProperties=False)
    check_schema({**classes, "minProperties": 3}, [{"b": 1, "a": 1, "c": ""}], [{"a": 1, "b": 1}])


def test_dependencies_are_enforced():
    properties = {"a": INTEGER, "b": INTEGER}
    check_schema(
        make_object(properties, dependentRequired={"b": ["a"]}), [{"a": 1}, {"a": 1, "b": 1}], [{"b": 1}]
    )
    needs_small_b = {"a": {"properties": {"b": {"maximum": 1}}}}
    check_schema(
        make_object(properties, dependentSchemas=needs_small_b),
        [{"b": 2}, {"a": 1, "b": 1}],
        [{"a": 1, "b": 2}],
    )
    old = make_object(properties, dependencies={"b": ["a"], **needs_small_b})
    check_schema(
        {"$schema": "http://json-schema.org/draft-07/schema#", **old},
        [{"a": 1}],
        [{"b": 1}, {"a": 1, "b": 2}],
    )


def test_unevaluated_properties_is_enforced():
    branches = [{"properties": {"b": INTEGER}}, {"properties": {"c": INTEGER}}]
    check_schema(
        make_object({"a": {}}, anyOf=branches, unevaluatedProperties=False),
        [{"a": 1, "b": 1, "c": 1}, {"c": 1}],
        [{"b": 1, "c": ""}, {"d": 1}],
    )
