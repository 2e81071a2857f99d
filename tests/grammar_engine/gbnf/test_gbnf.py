"""GBNF's syntax, as texts that each grammar accepts and rejects, and its errors."""

import gc
import re

import pytest

from grammar_engine import Grammar, GrammarError, limits

LANGUAGES = {
    "escapes": (
        r'root ::= "\t\x41\u00e9\U0001F600\"\\\/\[" [\]\-\^]',
        ['\tAé😀"\\/[]', '\tAé😀"\\/[-'],
        ["t"],
    ),
    "classes": ("root ::= [a-c0] [^a-c] [+-] [-x]", ["0é+-", "b\n-x"], ["d0+-", "aa+-", "a0,x"]),
    "dot": ('root ::= . "|" .', ["😀|\n", "\0|é"], ["|", "ab|c"]),
    "shorthands": (r'root ::= \d [\w.]+ "\s" [^\D] \S', ["1a_. 2é"], ["da 2x", "1a-2x", "1a 2 "]),
    "across encoded lengths": (
        r"root ::= [\x7F-\U00010001]",
        ["\x7f", "\u07ff", "\u0800", "\ud7ff", "\ue000", "\uffff", "\U00010001"],
        ["~", "\U00010002", "\ud800"],
    ),
    "repetitions": (
        'root ::= "ab"{2} "c"{,2} "d"{2,} "e"{ 1 , 2 } "f"{0} "g"*+ "h"?',
        ["ababdde", "ababccdddeegggh"],
        ["abbdde", "ababcccdde", "ababde", "ababddeee", "ababddef"],
    ),
    "counted item may end at once": (
        'root ::= item{0,7}\nitem ::= "a" | "bc"',
        ["", "bc" * 7],
        ["a" * 8, "b"],
    ),
    "counted nullable item": ('root ::= ("a"? | "b"){2,3}', ["", "a", "bab"], ["abab"]),
    "empty alternatives": ('root ::= a (| "y" |) b\na ::= | "x"\nb ::= "z" |\n', ["", "xyz"], ["xx"]),
    "empty last alternative before a rule": ('root ::= "a" |\nother ::= "b"', ["a", ""], ["b"]),
    "continuation lines": (
        'root ::=\n  "a" |\n  "b"\n  # between\n  | ("c"\n "d" # inside\n)',
        ["a", "b", "cd"],
        ["", "c"],
    ),
    "comments": ('# "first\nroot ::= "#" [#] # last [', ["##"], ["#"]),
    "names": ('root ::= a_b a-b A 1\na_b ::= "1"\na-b ::= "2"\nA ::= "3"\n1 ::= "4"', ["1234"], ["2234"]),
    "left recursion": (
        'root ::= root "+" term | term\nterm ::= term "*" atom | atom\natom ::= [0-9] | "(" root ")"',
        ["1", "1+2*(3+4)*5"],
        ["1+", "+1", "(1"],
    ),
    "hidden left recursion": (
        'root ::= a\na ::= "-"? b "x" | "y"\nb ::= a | ""',
        ["x", "-yxx", "--xx"],
        ["-y"],
    ),
    "tail recursion": ('root ::= ("a" root | "b" ("c" root)?)?', ["", "aab", "bcabc"], ["bb", "c"]),
    "unproductive rule": ('root ::= "a" | "b" loop\nloop ::= "c" loop', ["a"], ["b", "bc"]),
    "a second definition that only adds": ('root ::= [a] | "b"\nroot ::= "b" | "a" | "c"', ["a", "c"], ["d"]),
    "a reversed range of punctuation": (r"root ::= [x\]-[]", ["x"], ["]", "-", "\\"]),
}

SAVED_FORMS = {
    "clean": lambda text: text + "\n",
    "no final newline": lambda text: text.rstrip("\n"),
    "CRLF and a byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "printed": lambda text: Grammar.from_gbnf(text).to_gbnf(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("name", LANGUAGES)
def test_grammar_accepts_expected_texts(name, form):
    source, accepted, rejected = LANGUAGES[name]
    grammar = Grammar.from_gbnf(SAVED_FORMS[form](source))
    assert [text for text in accepted + rejected if grammar.accepts(text)] == accepted


ERRORS = [
    ('root ::= "a" nam\nname ::= "b"', 1, 14, "'nam' is not defined (did you mean 'name'?)"),
    ('root ::= a\r\na ::= "x"\r\na ::= "y"', 3, 1, "'a' is already defined on line 2"),
    ('root ::= "x"\nroot ::= "x"', 2, 1, "already defined"),
    ('start ::= "a"', 1, 1, "no rule named 'root'"),
    ("", 1, 1, "no rule named 'root'"),
    ('root := "a"', 1, 6, """expected '::=' after the rule name 'root', at ':= "a"'"""),
    ('root ::= "é"{4,2}', 1, 13, "maximum 2 is below its minimum 4, at '{4,2}'"),
    ('root ::= "a"{x}', 1, 13, "expected a repetition"),
    ('root ::= "a"{,}', 1, 13, "expected a repetition"),
    ('root ::= "a"{' + "9" * 5000 + "}", 1, 13, "above the limit"),
    ('a ::= "x"\nroot ::= "(" root ")"', 2, 1, "no finite sentence"),
    ("root ::= []", 1, 1, "no finite sentence"),
    ('root ::= "a', 1, 10, "never closed"),
    ("root ::= [a-", 1, 10, "never closed"),
    ('root ::= ("a"\nnext ::= "b"', 1, 10, "never closed"),
    ('root ::= "a")', 1, 13, "unexpected ')'"),
    ("root ::= 'a'", 1, 10, "unexpected"),
    ("root ::= * a", 1, 10, "unexpected '*'"),
    ('root ::= "a"\n  "b"', 2, 3, "expected a rule name"),
    ("root ::= [z-a]", 1, 11, "is reversed"),
    (r'root ::= "\q"', 1, 11, "unknown escape"),
    ('root ::= "\\', 1, 11, "unknown escape"),
    (r'root ::= "\u12"', 1, 11, "needs 4 hexadecimal digits"),
    (r'root ::= "\U00110000"', 1, 11, "above U+10FFFF"),
    (r'root ::= "\ud83d"', 1, 11, "surrogate"),
    ("root ::= <[3-1]>", 1, 10, "token ids"),
    ("root ::= " + "(" * 99 + "root" + (")" + "?" * 99) * 99, 1, 1, "nested too deeply"),
    ("root ::=\n" + "|\n".join(f"<[{token}]>" for token in range(300)), 258, 1, "more than 256"),
    ("root ::= " + "(" * 100_000, 1, 210, "nested more than 200 deep"),
]


@pytest.mark.parametrize(("source", "line", "column", "message"), ERRORS, ids=range(len(ERRORS)))
def test_error_reports_source_location(source, line, column, message):
    with pytest.raises(GrammarError) as error:
        Grammar.from_gbnf(source)
    assert str(error.value).startswith(f"line {line}, column {column}: ")
    assert message in str(error.value)


def test_raw_carriage_return_in_class_or_literal_is_preserved():
    grammar = Grammar.from_gbnf('root ::= [^\r\n]+ end\nend ::= "\r\n"')
    assert grammar.accepts("a\r\n")
    assert not any(map(grammar.accepts, ["a\n", "a\rb\r\n"]))
    assert Grammar.from_gbnf('root ::= "a\r\nb" # saved with CRLF\r\n').accepts("a\nb")


def test_maximum_nesting_is_accepted():
    depth = limits.MAX_GBNF_NESTING
    grammar = Grammar.from_gbnf("root ::= " + '("a" ' * depth + "root" + ' | "b")' * depth)
    assert Grammar.from_gbnf(grammar.to_gbnf()).accepts("a" * (depth + 5) + "b")


def test_long_rule_chain_compiles():
    count = 20_000
    rules = [f'r{number} ::= r{number + 1} "a"' for number in range(count)]
    grammar = Grammar.from_gbnf("\n".join(["root ::= r0", *rules, f'r{count} ::= "b"']))
    assert grammar.accepts("b" + "a" * count)
    assert not grammar.accepts("b" + "a" * (count - 1))


def test_oversized_grammar_is_rejected():
    with pytest.raises(GrammarError, match="too large"):
        Grammar.from_gbnf(f'root ::= "{"a" * (limits.MAX_GRAMMAR_SIZE + 1)}"')
    with pytest.raises(GrammarError, match="longer than"):
        Grammar.from_gbnf(" " * (limits.MAX_GBNF_CHARACTERS + 1))


def test_printed_escape_before_hex_digit_is_unambiguous():
    grammar = Grammar.from_gbnf(r'root ::= [0-9-] "\x01a\x01z"')
    assert grammar.to_gbnf() == 'root ::= [\\u002D0-9] "\\u0001a\\x01z"\n'


def test_grammars_are_equal_by_content():
    first, second, other = (
        Grammar.from_gbnf(f"root ::= {body}") for body in ('"a"+', '"a"{1,} # same', '"a"*')
    )
    assert len({first, second, other}) == 2


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compilation_restores_gc_state(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        Grammar.from_gbnf('root ::= "a"')
        with pytest.raises(GrammarError):
            Grammar.from_gbnf("root ::= (")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("minimum", "maximum"), [(0, 2001), (0, 3000), (2001, 2001), (2500, None), (1, 2001), (2345, 5678)]
)
def test_large_counts_are_printed_in_blocks(minimum, maximum):
    text = Grammar.from_gbnf(f'root ::= ("a" | "bc"){{{minimum},{maximum or ""}}}').to_gbnf()
    assert max(map(int, re.findall(r"[{,](\d+)", text))) <= 2000
    grammar = Grammar.from_gbnf(text)
    for boundary in (1, 1000, 2000, 3000, minimum + 1000, minimum, maximum or 6000):
        for count in range(max(boundary - 1, 0), boundary + 2):
            assert grammar.accepts("a" * count) == (minimum <= count <= (maximum or count))


def test_printed_size_is_logarithmic_in_the_count():
    assert len(Grammar.from_gbnf("root ::= [a-z]{999999999,1999999999}").to_gbnf()) < 600


@pytest.mark.parametrize("source", ['("a"{0,50} "b"){0,50}', '("a"{0,2000} "b")?', '("a" "b"?){1500}'])
def test_operand_of_a_nested_repetition_is_printed_as_a_rule(source):
    """llama.cpp limits the product of a count and the rules generated inside its parentheses."""
    assert Grammar.from_gbnf(f"root ::= {source}").to_gbnf().startswith("root ::= repeated")
