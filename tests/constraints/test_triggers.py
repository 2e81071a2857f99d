"""Lazy grammars and structural tags, and the restriction that they rest on, against regular expressions."""

import itertools
import random
import re

import pytest

from grammar_engine import Grammar, GrammarError
from grammar_engine.restriction import exclude_prefix, remove_prefix, require_prefix
from server.constraints.builders import build_grammar
from server.constraints.builders.subgrammars import build_source_expression
from server.constraints.specs import AnyText, Constraint, LazyGrammar, StructuralTags, Tag, Trigger
from server.errors import RequestError
from tests.support.fake_models import (
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_schema_constraint,
)

TEXTS = ["".join(letters) for length in range(6) for letters in itertools.product("abc", repeat=length)]


def get_language(grammar):
    return set(filter(grammar.accepts, TEXTS))


def get_expression_language(expression):
    try:
        return get_language(Grammar(expression))
    except GrammarError:
        return set()


def make_lazy_grammar(gbnf, *triggers):
    return LazyGrammar(gbnf, tuple(Trigger(*trigger) for trigger in triggers), "grammar")


def generate_rule_body(rng, depth):
    if not depth:
        return rng.choice(['"a"', '"ab"', '"bca"', '""', "[ab]", "[bc]", "root", "other"])
    first, second = generate_rule_body(rng, depth - 1), generate_rule_body(rng, rng.randrange(depth))
    return rng.choice(
        [f"{first} {second}", f"({first} | {second})", f"({first}){rng.choice(['*', '?', '{2,3}'])}"]
    )


def test_restricted_grammar_has_just_the_sentences_with_the_prefix():
    rng = random.Random(0)
    for _ in range(40):
        gbnf = f'root ::= {generate_rule_body(rng, 3)} | "c"\nother ::= {generate_rule_body(rng, 2)}'
        start = "".join(rng.choices("abc", k=rng.randint(1, 3)))
        expression = build_source_expression(Constraint("gbnf", gbnf, ""))
        prefix = build_source_expression(Constraint("regex", start, ""))
        grammar = Grammar.from_gbnf(gbnf)
        sentences = get_language(grammar)
        with_start = {text for text in sentences if text.startswith(start)}
        assert get_expression_language(require_prefix(expression, prefix)) == with_start, gbnf
        assert get_expression_language(exclude_prefix(expression, prefix)) == sentences - with_start, gbnf
        assert get_expression_language(remove_prefix(expression, start)) == {
            text for text in TEXTS if grammar.accepts(start + text)
        }


@pytest.mark.parametrize("words", [["a"], ["aa"], ["ab", "ba"], ["aba", "c"]])
def test_lazy_grammar_applies_from_the_first_trigger(words):
    def is_allowed(text):
        first = re.search("|".join(words), text)
        return not first or re.fullmatch("[abc]{1,3}b", text[first.start() :])

    source = make_lazy_grammar('root ::= [abc]{1,3} "b"', *(("word", word) for word in words))
    assert get_language(build_grammar(source)) == set(filter(is_allowed, TEXTS))


@pytest.mark.parametrize(
    ("trigger", "allowed", "rejected"),
    [
        (("pattern", r"<f\d"), ["x <f", "x <f1>"], ["<f1", "<f1> x", "<f1 <f1>"]),
        (("pattern", r"x|go: (<f)"), ["<f", "go: <f2>"], ["go: <f", "x"]),
        (("anchored_pattern", r"\s*(<f)[\s\S]*"), ["x <f", " <f1>"], [" <fx"]),
        (("anchored_pattern", r"[\s\S]*?(<f)[\s\S]*"), ["x <f1>"], ["x <fx"]),
    ],
)
def test_pattern_starts_the_grammar_at_its_first_group(trigger, allowed, rejected):
    grammar = build_grammar(make_lazy_grammar('root ::= "<f" [0-9] ">"', trigger))
    assert list(filter(grammar.accepts, allowed + rejected)) == allowed


@pytest.mark.parametrize(("family", "name"), [("granite", "<|tool_call|>"), ("smol", "<tool_call>")])
@pytest.mark.parametrize("syntax", ['"{name}"', "{name}", "<[{token}]>"])
def test_token_trigger_matches_a_token_terminal_or_a_literal(family, name, syntax):
    (token,) = get_fake_model(family).encode(name)
    for trigger in (("token", token), ("word", name)):
        spec = make_chat_spec(
            make_lazy_grammar(f"root ::= {syntax.format(name=name, token=token)} [0-9]", trigger)
        )
        assert [get_fake_model(family).allows(spec, text) for text in ("Hi", f"Hi{name}1", f"Hi{name}x")] == [
            True,
            True,
            False,
        ]


@pytest.mark.parametrize("at_least_one", [False, True])
@pytest.mark.parametrize("stop_after_first", [False, True])
def test_every_trigger_starts_a_complete_tag(at_least_one, stop_after_first):
    tags = (Tag("aa", Constraint("regex", "b?", ""), ("c",)), Tag("aac", AnyText(), ("b",)))
    text, tag = "(?:(?!aa).)*", "(?:aab?c|aac[ac]*b)"
    first = tag if at_least_one else f"(?:{text}{tag})"
    pattern = first if stop_after_first else f"{first}(?:{text}{tag})*{text}"
    expected = filter(re.compile(pattern if at_least_one else f"{text}|{pattern}").fullmatch, TEXTS)
    source = StructuralTags(tags, ("aa",), "", at_least_one, stop_after_first)
    assert get_language(build_grammar(source)) == set(expected)


def test_hundreds_of_tags_and_triggers():
    tags = tuple(
        Tag(
            f"<function=tool_{n}>",
            make_schema_constraint(make_closed_object(a={"const": n})),
            ("</function>",),
        )
        for n in range(300)
    )
    grammar = build_grammar(StructuralTags(tags, tuple(tag.begin for tag in tags), ""))
    assert [grammar.accepts(f'So <function=tool_7>{{"a":{n}}}</function>.') for n in (7, 8)] == [True, False]


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (make_lazy_grammar('root ::= "a"'), "at least one trigger"),
        (
            make_lazy_grammar('root ::= "a"', ("word", "b")),
            "no sentence of the grammar starts with the trigger 'b'",
        ),
        (make_lazy_grammar('root ::= "a"', ("token", 10**6)), "cannot be a trigger"),
        (make_lazy_grammar('root ::= "a"', ("pattern", "(a")), r"in the trigger '\(a'"),
        (make_lazy_grammar('root ::= "a"', ("pattern", "(?:(a)|b)")), "inside another"),
        (make_lazy_grammar("root ::= a", ("word", "a")), "line 1"),
        (
            StructuralTags((Tag("<a>", AnyText(), (".",)),), ("<b",), "tags"),
            "'<a>' does not start with a trigger",
        ),
        (
            StructuralTags((Tag("<a>", make_schema_constraint(False), (".",)),), ("<",), "tags"),
            "of the tag '<a>'",
        ),
    ],
)
def test_errors_name_their_cause(constraint, message):
    with pytest.raises(RequestError, match=message):
        get_fake_model("plain").start(make_chat_spec(constraint))
