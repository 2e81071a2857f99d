import json
import random

import pytest
from transformers import AutoTokenizer

from grammar_engine import Grammar, Matcher, TokenBudget, TokenBudgetError, Vocabulary, WorkLimitError
from schema_converter import schema_to_grammar
from tests.support.masks import get_allowed_tokens

TEXT = "The customer wrote a long letter about the delivery, which arrived late and damaged. " * 3
STATUSES = ["ok", "late", "awaiting_customer_confirmation"]
VALUES = {"amount": 98750, "rate": -12.375, "status": STATUSES[-1], "due": "2031-11-28", "paid": False}
VALUE_SCHEMAS = {
    "amount": {"type": "integer"},
    "rate": {"type": ["number", "null"]},
    "status": {"enum": STATUSES},
    "due": {"type": "string", "format": "date"},
    "paid": {"type": "boolean"},
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary.from_tokenizer(tokenizer)


def create_object_grammar(properties, optional=(), **keywords):
    required = [key for key in properties if key not in optional]
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return schema_to_grammar(schema | keywords)


def generate_text(grammar, vocabulary, tokenizer, token_count, script, resume_marker):
    """Samples the tokens of `script`. After a substitution, resumes at `resume_marker` if it can."""
    matcher = Matcher(grammar, vocabulary)
    budget = TokenBudget(matcher, token_count)
    pending, output = tokenizer.encode(script), b""
    while budget.remaining_count and not matcher.is_finished and (pending or not matcher.is_complete):
        sampled = pending[0] if pending else matcher.shortest_ending(4096)[0]
        token = budget.advance(sampled)
        output += vocabulary.token_bytes[token]
        if token == sampled and pending:
            del pending[0]
            continue
        marker_index = script.index(resume_marker)
        for start in range(marker_index, min(marker_index + 16, len(script))):
            probe = matcher.fork()
            if probe.advance_bytes(script[start:].encode()) and probe.is_complete:
                pending = tokenizer.encode(script[start:])
                break
        else:
            pending = []
    assert grammar.accepts(output.decode())
    return output.decode()


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
@pytest.mark.parametrize(
    ("schema", "value", "empty_value", "terminator"),
    [
        ({"type": "string"}, TEXT, "", '"'),
        ({"type": "string", "maxLength": 400}, TEXT, "", '"'),
        ({"type": "array", "items": {"type": "integer"}}, [7] * 40, [], "]"),
        ({"type": "array", "items": {"type": "string"}}, TEXT.split()[:20], [], "]"),
    ],
    ids=["string", "bounded_string", "integers", "strings"],
)
def test_free_text_is_shortened_before_values(
    tokenizer, vocabulary, separators, schema, value, empty_value, terminator
):
    grammar = create_object_grammar({"note": schema, **VALUE_SCHEMAS})
    script = json.dumps({"note": value, **VALUES}, separators=separators)
    marker = f'{terminator}{separators[0]}"amount"'
    min_count = len(tokenizer.encode(json.dumps({"note": empty_value, **VALUES}, separators=separators))) + 2
    full_count = len(tokenizer.encode(script))
    note_lengths = []
    for token_count in range(len(Matcher(grammar, vocabulary).shortest_ending(100)), full_count + 70):
        text = generate_text(grammar, vocabulary, tokenizer, token_count, script, marker)
        if token_count >= min_count:
            output = json.loads(text)
            note_lengths.append(len(output.pop("note")))
            assert output == VALUES, token_count
    assert text == script
    assert any(0 < length < len(value) for length in note_lengths)


@pytest.mark.parametrize("is_declared", [True, False])
def test_optional_key_is_dropped_before_values(tokenizer, vocabulary, is_declared):
    properties = {"id": {"type": "integer"}, "note": {"type": "string"}, **VALUE_SCHEMAS}
    if not is_declared:
        del properties["note"]
    grammar = create_object_grammar(properties, optional=["note"], additionalProperties=not is_declared)
    script = json.dumps({"id": 1, "note": TEXT, **VALUES})
    min_count = len(tokenizer.encode(json.dumps({"id": 1, "note": "", **VALUES}))) + 2
    for token_count in range(min_count, min_count + 100, 3):
        output = json.loads(generate_text(grammar, vocabulary, tokenizer, token_count, script, '", "amount"'))
        assert output.items() >= VALUES.items(), token_count


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar.from_gbnf(r'root ::= [^\n]* "\nTotal: " [0-9]+ " (" ("no" | "approximately") ")"'),
        Grammar.from_regex(r"[a-zA-Z,. ]+\nTotal: \d+ \((no|approximately)\)"),
    ],
    ids=["gbnf", "regex"],
)
def test_values_are_reserved_outside_json(tokenizer, vocabulary, grammar):
    suffix = "\nTotal: 98750 (approximately)"
    for token_count in range(len(tokenizer.encode(suffix)) + 1, 100):
        text = generate_text(grammar, vocabulary, tokenizer, token_count, TEXT + suffix, suffix)
        assert text.endswith(suffix), token_count
    assert text == TEXT + suffix


def test_final_free_text_uses_whole_budget_and_ends_with_end_token(tokenizer, vocabulary):
    matcher = Matcher(Grammar.from_gbnf("root ::= .*"), vocabulary)
    budget, tokens = TokenBudget(matcher, 5), tokenizer.encode(TEXT)[:6]
    assert list(map(budget.advance, tokens)) == [*tokens[:5], vocabulary.end_tokens[0]]


@pytest.mark.parametrize(("length", "token_count", "needed_count"), [(10, 9, 10), (5000, 9, None)])
def test_insufficient_budget_reports_needed_count(vocabulary, length, token_count, needed_count):
    matcher = Matcher(Grammar.from_gbnf(f"root ::= [0-9]{{{length}}}"), vocabulary)
    with pytest.raises(TokenBudgetError, match=f"token_count is {token_count}") as raised:
        TokenBudget(matcher, token_count)
    assert raised.value.needed_count == needed_count


def test_ending_too_long_to_cache_is_followed():
    vocabulary = Vocabulary([b"a", b"a" * 100, b""], 2)
    matcher = Matcher(Grammar.from_gbnf('root ::= "a"{80000}'), vocabulary)
    budget = TokenBudget(matcher, 800)
    assert [budget.advance(0) for _ in range(2)] == [1, 1]
    assert len(matcher.shortest_ending(800)) == budget.remaining_count == 798


RANDOM_WALK_GRAMMARS = [
    Grammar.from_gbnf('root ::= "(" root ("," root)* ")" | [0-9]+ | "ab"{3,9}'),
    Grammar.from_gbnf('root ::= !<[97]>* <[97]> "é"'),
    schema_to_grammar({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 12}),
    schema_to_grammar({"type": "object", "minProperties": 2, "required": ["ab"]}),
    create_object_grammar(VALUE_SCHEMAS, optional=["rate", "due"]),
]


@pytest.mark.parametrize("grammar", RANDOM_WALK_GRAMMARS, ids=range(len(RANDOM_WALK_GRAMMARS)))
def test_random_walk_completes_across_collections_and_rebinds(grammar):
    token_bytes = [*(bytes([byte]) for byte in range(256)), b"ab", b'":', b'","', b"))", b"true", b""]
    first_vocabulary = Vocabulary(token_bytes, len(token_bytes) - 1)
    vocabularies = [first_vocabulary, first_vocabulary.with_own_store()]
    rng = random.Random(0)
    for _ in range(12):
        matcher, tokens = Matcher(grammar, vocabulary := rng.choice(vocabularies)), []
        token_count = len(matcher.shortest_ending(200)) + rng.randrange(60)
        budget = TokenBudget(matcher, token_count)
        while len(tokens) < token_count and not matcher.is_finished:
            choices = [token for token in get_allowed_tokens(matcher, vocabulary) if token_bytes[token]]
            tokens.append(budget.advance(rng.choice(choices)))
            if rng.random() < 0.02:
                vocabulary.arena_manager.collect_garbage()
            if rng.random() < 0.05:
                matcher = Matcher(grammar, vocabulary := rng.choice(vocabularies))
                assert all(map(matcher.advance, tokens))
                budget.rebind(matcher)
        assert matcher.is_complete


def test_work_limit_error_changes_nothing():
    vocabulary = Vocabulary([b"a", b"b", b""], 2)
    matcher = Matcher(Grammar.from_gbnf('root ::= "a" "b"{500} | "b"'), vocabulary)
    budget = TokenBudget(matcher, 2000)
    vocabulary.configure_arena(max_step_work=2000, fail_fast=True)
    with pytest.raises(WorkLimitError):
        budget.advance(0)
    assert (budget.remaining_count, get_allowed_tokens(matcher, vocabulary)) == (2000, [0, 1])
    vocabulary.configure_arena()
    assert budget.advance(0) == 0


def test_work_per_token_is_independent_of_key_count(tokenizer, vocabulary):
    def measure_work_per_token(key_count):
        keys = [f"field_{key_count}_{index}" for index in range(key_count)]
        matcher = Matcher(create_object_grammar({key: {"type": "integer"} for key in keys}), vocabulary)
        tokens = tokenizer.encode(json.dumps(dict.fromkeys(keys, 42)))
        initial_work = vocabulary.work_done
        budget = TokenBudget(matcher, len(tokens))
        assert list(map(budget.advance, tokens)) == tokens
        return (vocabulary.work_done - initial_work) / len(tokens)

    assert measure_work_per_token(600) < 2 * measure_work_per_token(60)
