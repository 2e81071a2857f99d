"""`key_order` and `declared_keys_only`, against enumerated sentences and `jsonschema`."""

import itertools
import json
import random

import pytest

from grammar_engine import Grammar, Matcher, Vocabulary, get_byte_vocabulary
from schema_converter import KEY_ORDERS, SchemaError, schema_to_grammar
from tests.schema_converter.checks import check_walks
from tests.support.masks import SEEDS, ListedSentences, compare_masks_on_walk, get_allowed_tokens
from tests.support.random_schemas import generate_schema
from tests.support.schema_oracle import is_valid_document, is_valid_value

INTEGER = {"type": "integer"}
KEYS = ["b", "a", "ab", "c"]
VALUES = [1, 22]
NO_FINITE_VALUE = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/endless"}}


def make_object(keys, **keywords):
    return {"type": "object", "properties": dict.fromkeys(keys, INTEGER), **keywords}


def list_accepted(grammar, key_sequences):
    """Each key is one character, and has the value 1."""
    return [
        keys
        for keys in key_sequences
        if grammar.accepts("{" + ", ".join(f'"{key}": 1' for key in keys) + "}")
    ]


def make_finite_schema(generator):
    """Returns a schema whose instances have only `KEYS` and `VALUES`."""

    def sample_keys():
        return generator.sample(KEYS, generator.randint(1, 2))

    def make_branch():
        branch = {"required": sample_keys()} if generator.random() < 0.7 else {}
        if generator.random() < 0.6:
            branch["properties"] = {key: {"const": generator.choice(VALUES)} for key in sample_keys()}
        return branch

    declared = KEYS[: generator.randint(1, 4)]
    values = [{"enum": VALUES}] * 5 + [{"const": 22}, {"$ref": "#/$defs/endless"}]
    schema = {
        "$defs": {"endless": NO_FINITE_VALUE},
        "type": "object",
        "properties": {key: generator.choice(values) for key in declared},
        "required": [key for key in declared if generator.random() < 0.3],
        "propertyNames": {"enum": KEYS},
        "additionalProperties": generator.choice([False, {"enum": VALUES}, {"enum": VALUES}]),
    }
    keywords = {
        "minProperties": generator.randint(1, 3),
        "maxProperties": generator.randint(1, 3),
        "patternProperties": {"^c": {"const": 1}},
        "dependentRequired": {generator.choice(KEYS): sample_keys()},
        "oneOf": [make_branch(), make_branch()],
        "not": make_branch(),
    }
    return schema | {key: value for key, value in keywords.items() if generator.random() < 0.3}


def list_valid_instances(schema):
    instances = []
    for values in itertools.product([None, *VALUES], repeat=len(KEYS)):
        instance = {key: value for key, value in zip(KEYS, values, strict=True) if value}
        if is_valid_value(schema, instance):
            instances += map(dict, itertools.permutations(instance.items()))
    return instances


def serialize_compactly(instance):
    return json.dumps(instance, separators=(",", ":"))


def make_vocabulary(generator, texts):
    """Returns all bytes of `texts`, random substrings of them, and an EOS token."""
    tokens = {bytes([byte]) for text in texts for byte in text}
    for text in generator.choices(texts, k=150):
        start = generator.randrange(len(text))
        tokens.add(text[start : start + generator.randint(2, 14)])
    return Vocabulary([*sorted(tokens), b""], [len(tokens)])


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_equal_enumerated_sentences(seed):
    generator = random.Random(seed)
    all_keys = [dict.fromkeys(keys, value) for keys in itertools.permutations(KEYS) for value in VALUES]
    texts = [serialize_compactly(instance).encode() for instance in all_keys]
    vocabulary = make_vocabulary(generator, [*texts, b'{"a":1,"a":1,"c":1,"c":1}'])
    for _ in range(8):
        schema = make_finite_schema(generator)
        instances = list_valid_instances(schema)
        if not instances:
            with pytest.raises(SchemaError, match="no value satisfies"):
                schema_to_grammar(schema, key_order="any")
            continue
        sentences = list(map(serialize_compactly, instances))
        grammars = {order: schema_to_grammar(schema, "compact", key_order=order) for order in KEY_ORDERS}
        accepted = {order: set(filter(grammar.accepts, sentences)) for order, grammar in grammars.items()}
        assert accepted["any"] == set(sentences), schema
        assert accepted["declared"] <= accepted["required"], schema
        if "oneOf" not in schema and "not" not in schema:  # those may require more keys
            required = schema["required"]
            in_order = [
                instance for instance in instances if [key for key in instance if key in required] == required
            ]
            assert accepted["required"] == set(map(serialize_compactly, in_order)), schema
        for order, grammar in grammars.items():
            compare_masks_on_walk(generator, grammar, ListedSentences(accepted[order]), vocabulary, 14)
            for readable in (True, False):
                assert set(itertools.islice(grammar.sentences(seed, readable), 4)) <= accepted[order], schema
            prefix = generator.choice(sorted(accepted[order]))[: generator.randrange(12)]
            matcher = Matcher(grammar, get_byte_vocabulary())
            assert matcher.advance_bytes(prefix.encode())
            completed = prefix + bytes(matcher.shortest_ending(100)).decode()
            assert completed in accepted[order], schema
            if schema["additionalProperties"] is False and "patternProperties" not in schema:
                assert len(completed) == min(len(text) for text in accepted[order] if text.startswith(prefix))


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_of_open_objects_equal_byte_steps(seed):
    generator = random.Random(seed)
    schema = make_object("ba", required=generator.sample("ab", seed % 3))
    schema |= generator.choice(
        [{}, {"maxProperties": 3}, {"minProperties": 3}, {"dependentRequired": {"a": ["z"]}}]
    )
    grammar = schema_to_grammar(schema, "single_line", key_order=generator.choice(["required", "any"]))
    texts = [b'{"z":1,"z":1, "b":1,"a":1}', b'{"b":1,"":1,"":1,"az":1,"a":1,"a":1}', b'{"a":1,"b":1}']
    vocabulary = make_vocabulary(generator, texts)
    for _ in range(5):
        matcher = Matcher(grammar, vocabulary)
        for _ in range(12):
            tokens = vocabulary.token_bytes[:-1]
            expected = [token for token, text in enumerate(tokens) if matcher.fork().advance_bytes(text)]
            assert get_allowed_tokens(matcher, vocabulary) == expected + [len(tokens)] * matcher.is_complete
            if matcher.is_complete:
                break
            assert matcher.advance(generator.choice(expected))


@pytest.mark.parametrize("key_order", KEY_ORDERS)
def test_random_schemas_generate_valid_documents(key_order):
    for seed in range(5 * len(SEEDS)):
        generator = random.Random(f"{key_order}{seed}")
        schema = {"allOf": [make_object(["a", "é"]), generate_schema(generator, depth=2)]}
        try:
            schema_to_grammar(schema, key_order="declared")
        except SchemaError:
            continue
        grammar = schema_to_grammar(schema, key_order=key_order, declared_keys_only=seed % 2 == 0)
        check_walks(schema, grammar, generator, 3)
        for sentence in itertools.islice(grammar.sentences(seed, readable=False), 2):
            assert grammar.accepts(sentence), schema
            assert is_valid_document(schema, sentence), schema


@pytest.mark.parametrize(
    ("key_order", "expected"),
    [
        ("declared", ["abcd", "bd", "bdx"]),
        ("required", ["abcd", "bd", "bdx", "cbda", "xbaydc"]),
        ("any", ["abcd", "bd", "bdx", "cbda", "xbaydc", "db"]),
    ],
)
def test_key_order_selects_accepted_orders(key_order, expected):
    grammar = schema_to_grammar(make_object("abcd", required=["d", "b"]), key_order=key_order)
    candidates = ["abcd", "bd", "bdx", "cbda", "xbaydc", "db", "abda", "xbdx", "bdb", "ab"]
    assert list_accepted(grammar, candidates) == expected
    assert not grammar.accepts('{"b": 1, "d": 1, "a": "a declared key is not an extra key"}')


def test_unknown_key_order_is_rejected():
    with pytest.raises(ValueError, match="key_order must be one of required, any, declared, not 'sorted'"):
        schema_to_grammar({}, key_order="sorted")


@pytest.mark.parametrize("key_order", KEY_ORDERS)
def test_unique_items_cannot_repeat_by_reordering(key_order):
    grammar = schema_to_grammar({"items": make_object("ab"), "uniqueItems": True}, key_order=key_order)
    assert grammar.accepts('[{"a": 1, "b": 2}, {"a": 2, "b": 1}]')
    assert not grammar.accepts('[{"a": 1, "b": 2}, {"b": 2, "a": 1}]')


def test_both_encodings_of_a_key_are_one_key():
    grammar = schema_to_grammar(make_object("aé", additionalProperties=False))
    assert grammar.accepts(r'{"\u00e9": 1, "a": 1}')
    assert not grammar.accepts(r'{"\u00e9": 1, "a": 1, "é": 1}')
    assert grammar.mismatch('{"a": 1, "x').continuations == ('\\u00e9":', 'é":')


@pytest.mark.parametrize("keywords", [{}, {"maxProperties": 3}, {"dependentRequired": {"c": ["a"]}}])
def test_gbnf_has_the_declared_order(keywords):
    schema = make_object("abcd", required=["b"], additionalProperties=False, **keywords)
    candidates = ["".join(keys) for count in range(5) for keys in itertools.permutations("abcd", count)]
    expected = list_accepted(schema_to_grammar(schema, key_order="declared"), candidates)
    for key_order in ("required", "any"):
        printed = Grammar.from_gbnf(schema_to_grammar(schema, key_order=key_order).to_gbnf())
        assert list_accepted(printed, candidates) == expected


@pytest.mark.parametrize("keywords", [{}, {"minProperties": 3, "maxProperties": 4}])
def test_long_optional_runs_keep_the_declared_order(keywords):
    generator = random.Random(0)
    keys = [chr(code) for code in generator.sample(range(0x100, 0x200), 150)]
    schema = make_object(keys, required=[keys[100]], additionalProperties=False, **keywords)
    grammar = schema_to_grammar(schema, key_order="declared")
    for _ in range(200):
        indices = sorted([100, *generator.choices(range(150), k=generator.randrange(5))])
        indices[:2] = generator.sample(indices[:2], len(indices[:2]))
        is_valid = indices == sorted(set(indices)) and (not keywords or len(indices) in (3, 4))
        assert bool(list_accepted(grammar, [[keys[index] for index in indices]])) == is_valid
    check_walks(schema, grammar, generator, 20)


@pytest.mark.parametrize("key_order", KEY_ORDERS)
@pytest.mark.parametrize("keywords", [{}, {"dependentRequired": {"p0": ["p1"]}}])
def test_matching_work_is_linear_in_optional_properties(key_order, keywords):
    work = []
    for count in (1000, 10_000):
        keys = [f"p{index}" for index in range(count)]
        grammar = schema_to_grammar(make_object(keys, **keywords), key_order=key_order)
        assert grammar.accepts("{}")
        if key_order != "declared":
            random.Random(0).shuffle(keys)
        matcher, work_before = Matcher(grammar, get_byte_vocabulary()), get_byte_vocabulary().work_done
        for index, key in enumerate(keys):
            assert matcher.advance_bytes(f'{"," if index else "{"}"{key}":1'.encode())
        assert matcher.shortest_ending(10) == [ord("}")]
        work.append(get_byte_vocabulary().work_done - work_before)
    assert work[1] < 20 * work[0]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (make_object("a"), ["", "a"]),
        ({"type": "object"}, ["", "a", "ab", "abc", "x", "ax"]),
        ({"required": ["a"]}, ["a", "ab", "abc", "ax"]),
        ({"not": {"required": ["b"]}}, ["", "a", "x", "ax"]),
        (make_object("a", required=["b"]), ["ab"]),
        (make_object("a", additionalProperties=True), ["", "a", "ab", "abc", "x", "ax"]),
        (make_object("a", patternProperties={"^x": INTEGER}), ["", "a", "ab", "abc", "x", "ax"]),
        (
            {"allOf": [make_object("a"), {"$ref": "#/$defs/b"}], "$defs": {"b": make_object("b")}},
            ["", "a", "ab"],
        ),
        (make_object("a", anyOf=[make_object("b"), make_object("c")]), ["", "a", "ab", "abc"]),
        (make_object("ab", dependentRequired={"a": ["b"]}), ["", "ab"]),
        (make_object("ab", oneOf=[{"required": ["a", "b"]}, {"required": ["a"]}]), ["a"]),
        (make_object("ab", minProperties=1, maxProperties=2), ["a", "ab"]),
        (make_object("a", minProperties=2), ["ab", "abc", "ax"]),
        (
            {"oneOf": [make_object("a"), make_object("a", additionalProperties=False)]},
            ["ab", "abc", "x", "ax"],
        ),
    ],
)
def test_declared_keys_only_closes_objects_that_need_no_other_keys(schema, expected):
    for key_order in KEY_ORDERS:
        grammar = schema_to_grammar(schema, declared_keys_only=True, key_order=key_order)
        assert list_accepted(grammar, ["", "a", "ab", "abc", "x", "ax"]) == expected


def test_declared_keys_only_keeps_values_that_violate_another_branch():
    grammar = schema_to_grammar({"oneOf": [make_object("ab"), make_object("cd")]}, declared_keys_only=True)
    assert grammar.accepts('{"a": 1, "c": "not an integer"}')
    assert not grammar.accepts('{"a": 1, "c": 1}')


def test_large_count_of_optional_and_extra_keys_is_rejected():
    keys = [f"p{index}" for index in range(2000)]
    assert schema_to_grammar(make_object(keys, maxProperties=100)).accepts('{"p9": 1, "x": 1, "p1": 1}')
    with pytest.raises(SchemaError, match="steps"):
        schema_to_grammar(make_object(keys, maxProperties=2000))
