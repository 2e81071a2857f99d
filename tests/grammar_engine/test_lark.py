"""`Grammar.from_lark`, against the `lark` package's Earley parser with the `dynamic_complete` lexer."""

import itertools
import random
import re
from contextlib import suppress

import lark
import pytest

from grammar_engine import Grammar, GrammarError, LarkError
from grammar_engine.lark.common import COMMON_TERMINALS
from tests.support.lark_grammars import PATCH, PATCH_GRAMMAR


def list_texts(alphabet, max_length):
    lengths = range(max_length + 1)
    return ["".join(parts) for length in lengths for parts in itertools.product(alphabet, repeat=length)]


def assert_agrees_with_lark(source, texts):
    """Returns the number of accepted texts."""
    oracle = lark.Lark(source, lexer="dynamic_complete", ambiguity="forest")
    grammar = Grammar.from_lark(source)
    accepted_count = 0
    for text in texts:
        try:
            oracle.parse(text)
            expected = True
        except lark.UnexpectedInput:
            expected = False
        assert grammar.accepts(text) == expected, (source, text)
        accepted_count += expected
    return accepted_count


def generate_body(rng, depth):
    if not depth:
        atoms = ['"a"', '"ab"', '"B"i', '" b"', '"a".."b"', "/[a ]b?/", "/a+/", "A", "_B", "item", "start"]
        return rng.choice(atoms)
    first, second = generate_body(rng, depth - 1), generate_body(rng, rng.randrange(depth))
    operator = rng.choice(["*", "+", "?", "~2", " ~ 0..2"])
    return rng.choice([f"{first} {second}", f"({first} | {second})", f"({first}){operator}", f"[{first}] A"])


def test_random_grammars_agree_with_lark():
    rng = random.Random(0)
    texts = list_texts("ab #\n", 4)
    accepted_count = 0
    for _ in range(40):
        ignored = rng.sample(['" "', "/[ \\n]+/", "/#.*/"], rng.randrange(3))
        source = (
            f'?start: {generate_body(rng, 2)} -> first\n  // a comment\n  | "b" item\n'
            f'!item.2: {generate_body(rng, 2)} | "a"\nA.3: "a" _B?\n_B: "b"~1..2\n'
        ) + "".join(f"%ignore {terminal}\n" for terminal in ignored)
        sentences = itertools.islice(Grammar.from_lark(source).sentences(0), 10)
        samples = [
            *list_texts("ab", 3),
            *rng.sample(texts, 40),
            *(text for text in sentences if len(text) < 12),
        ]
        with suppress(lark.GrammarError):  # it rejects optional parts that expand to equal alternatives
            accepted_count += assert_agrees_with_lark(source, samples)
    assert accepted_count > 400


@pytest.mark.parametrize("name", COMMON_TERMINALS)
def test_common_terminal_agrees_with_lark(name):
    source = f"start: {name}\n%import common.{name}"
    pattern = re.compile(lark.Lark(source).get_terminal(name).pattern.to_regexp())
    grammar = Grammar.from_lark(source)
    alphabet = {"ESCAPED_STRING": '"\\a\n', "C_COMMENT": "/*a"}.get(name)
    texts = list_texts(alphabet, 6) if alphabet else list_texts("1.e-", 4) + list_texts("aG_+#/ \t\f\r\n", 2)
    for text in [*texts, *itertools.islice(grammar.sentences(0, readable=False), 20)]:
        match = pattern.match(text)
        assert grammar.accepts(text) == bool(match and match[0] == text), text


@pytest.mark.parametrize(
    "pattern",
    [
        *(r".", r"(?s:.)", r"\d", r"\w", r"\s", r"[^\W\d]", r"(?a:\w)", r"[]a]", r"[^]a]", r"a{,2}", r"\101"),
        *(r"(?i:k)", r"(?i:[^a-z])", r"(?P<name>a)|\N{DIGIT ONE}", r"(?x: a \  b )", r"a{", r"\a|\/", r"[[]"),
    ],
)
@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_regex_dialect_is_python(pattern):
    grammar = Grammar.from_lark(f"start: /{pattern}/")
    for text in [*"aAkK\u212a1٣é_][/ \a\r\n\x1c\x85\u2028\ufeff", "", "aa", "aaa", "a b", "a{"]:
        assert grammar.accepts(text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("source", "accepted", "rejected"),
    [
        (r'start: "\x41\u00e9\n\"\\\d"', ['Aé\n"\\\\d'], ['Aé\n"\\d']),
        ("start: /a.b/is", ["A\nB"], ["ab"]),
        ("start: /a # comment\n b/x", ["ab"], ["a b"]),
        ('start: /".*?"/+', ['"a""b"'], ['"a"b"']),
        ('start: S\nS: "<" INNER ">" | /x+/\nINNER: /.*?/', ["<a>", "xx"], ["<a>>"]),
        ("start: N W\n%import common.INT -> N\n%import common (WORD, WS)\nW: WS WORD", ["1 a"], ["1a"]),
        ('start: "a" \\\n "b" # comment\n\n | "#" "//" |', ["ab", "#//", ""], ["a"]),
        ('start: "a" "b"\n%import common.SH_COMMENT\n%ignore SH_COMMENT\n%ignore "\\n"', ["a#\nb#"], ["a#b"]),
    ],
)
def test_syntax_agrees_with_lark(source, accepted, rejected):
    assert assert_agrees_with_lark(source, accepted) == len(accepted)
    assert assert_agrees_with_lark(source, rejected) == 0


@pytest.mark.parametrize(
    ("source", "accepted", "rejected"),
    [
        ('start: my-rule{2,3} "b"{,1}\nmy-rule: "a"', ["aa", "aaab"], ["a", "aabb"]),
        (r"start: /\p{Lu}[\p{Greek}0]\\p/", ["Éα\\p", "A0\\p"], ["éα\\p"]),
        ('start: "a" /b*/ "" "c"\n%ignore " "', ["ac", " a b c "], ["a b b c"]),
        ('start: (\n"a"\n"b"\n)', ["ab"], ["a"]),
    ],
)
def test_extensions_of_lark(source, accepted, rejected):
    assert list(filter(Grammar.from_lark(source).accepts, accepted + rejected)) == accepted


def test_patch_grammar_with_bom_and_crlf():
    grammar = Grammar.from_lark(PATCH_GRAMMAR)
    assert Grammar.from_lark("\ufeff" + PATCH_GRAMMAR.replace("\n", "\r\n")) == grammar
    assert grammar.accepts(PATCH)
    assert Grammar.from_gbnf(grammar.to_gbnf()).accepts(PATCH)
    assert grammar.mismatch(PATCH.replace("\n-", "\n?")).line == 7


@pytest.mark.parametrize(
    ("source", "line", "column", "message"),
    [
        ('rule: "a"', 1, 1, "no rule named 'start'"),
        ('start: iten\nitem: "a"', 1, 8, "did you mean 'item'"),
        ("start: INT", 1, 8, "%import common.INT"),
        ("\nstart: start", 2, 1, "no finite sentence"),
        ('start: "a"\nstart: "b"', 2, 1, "already defined on line 1"),
        ('start: A\nA: "a" A?', 2, 1, "recursive"),
        ("start: A\nA: start", 2, 4, "cannot use the rule"),
        ('start: ("a"\nb: "b"', 1, 8, "never closed"),
        ('start: "a', 1, 8, "never closed"),
        ('start: "a"~3..2', 1, 11, "below its minimum"),
        ('start: "b".."a"', 1, 8, "ascending"),
        (r'start: "\ud800"', 1, 8, "surrogate"),
        ("start: Name", 1, 8, "lowercase"),
        ("start: /(/", 1, 8, "invalid regular expression"),
        ("start: /a(?!b)/", 1, 8, "lookarounds"),
        ("start: /^a/", 1, 8, "anchors"),
        (r"start: /(a)\1/", 1, 8, "backreferences"),
        ("start: /[[:alpha:]]/", 1, 8, "POSIX"),
        ("start: /a+.*?b/", 1, 8, "lazy quantifier"),
        ("start: %json {}", 1, 8, "%json is not supported"),
        ("%declare A", 1, 1, "%declare is not supported"),
        ("%import python.NAME", 1, 9, "'common'"),
        ("%import common.NAME", 1, 16, "no terminal 'NAME'"),
        ('start: pair{"a"}', 1, 12, "templates"),
        ("start[lazy]: /a/", 1, 6, "rule options"),
        ("start: <think>", 1, 8, "special tokens"),
        pytest.param("start: " + "(" * 101, 1, 108, "nested more than 100", id="nested groups"),
        pytest.param("start: /" + "(" * 5000 + "/", 1, 8, "nested", id="nested regex"),
    ],
)
def test_error_has_line_and_column(source, line, column, message):
    with pytest.raises(LarkError, match=message) as caught:
        Grammar.from_lark(source)
    assert (caught.value.line, caught.value.column) == (line, column)


def test_size_limits():
    with pytest.raises(GrammarError, match="longer than 1,000,000"):
        Grammar.from_lark('start: "a"'.ljust(1_000_001))
    doubling = "".join(f"T{index}: T{index + 1} T{index + 1}\n" for index in range(40))
    with pytest.raises(LarkError, match="expand to more than"):
        Grammar.from_lark(f'start: T0\n{doubling}T40: "a"')
