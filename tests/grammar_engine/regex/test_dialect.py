import pytest

from grammar_engine import Grammar, GrammarError


@pytest.mark.parametrize(
    ("pattern", "accepted", "rejected"),
    [
        (r"^left$|^right$", ["left", "right"], ["leftright", ""]),
        (r"a{2}b{1,}c{,2}d{1,2}?", ["aabd", "aabbbccdd"], ["abd", "aabcccd", "aabddd"]),
        (r"café+ ab?c{2}🚀🚀{x}", ["caféé acc🚀🚀{x}"], ["cafécafé acc🚀🚀{x}", "café cc🚀🚀{x}"]),
        (r"ab(?i:cd)ef", ["abCDef"], ["aBcdef", "abcdEf"]),
        (r"a{x}]", ["a{x}]"], ["a"]),
        (r"\d\w\s", ["1_ ", "0a\u00a0", "9Z\ufeff"], ["٣a ", "1é ", "1a\x1c"]),
        (r"\D\W\S", ["٣é\x1c"], ["1é.", "aa.", "a. "]),
        (r"[\w-.]+[a\-z][+-]", ["a-.-+"], ["ab+", "a,-+"]),
        (r"[^]|[]x", ["\n", "🚀"], ["x1", ""]),
        (r".", ["🚀", "\0"], ["\n", "\r", "\u2028", "ab"]),
        (r"\x41\u00e9\u{1F680}\ud83d\ude80\cJ\0[\b]\/", ["Aé🚀🚀\n\0\b/"], []),
        (r"\p{Lu}\P{L}\p{Script=Greek}[\p{Nd}x]", ["É1λ٣"], ["é1λ1", "ÉaΛ1", "É1a1"]),
        (r"(?<year>\d\d)(?P<x>a)(?:b)", ["24ab"], ["24a"]),
        (r"(?i)straße[^k]", ["STRAßEa"], ["straßeK"]),
        (r"a(?i:b)c(?s:.)", ["aBc\n"], ["AbC."]),
        (r"(?m)a$\n^b", ["a\nb"], ["ab"]),
        (r"\Aa\z", ["a"], ["Aaz"]),
        (r"(?!0+$)\d{1,3}", ["010"], ["0", "000"]),
        (r"(?=.*\d)(?=.*[a-z]).{3,}", ["a-1"], ["abc", "123", "a1"]),
        (r"[a-z-]+(?<!-)", ["a-b"], ["a-"]),
        (r".*\bcat\b.*", ["a cat.", "cat"], ["cats", "bobcat"]),
        (r"a{0,1000000000}", ["", "aaa"], ["b"]),
    ],
)
def test_pattern_matches_full_text(pattern, accepted, rejected):
    grammar = Grammar.from_regex(pattern)
    assert [text for text in accepted + rejected if grammar.accepts(text)] == accepted


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("ab(c", r"unclosed '\(' at position 2"),
        ("a[bc", r"unclosed '\[' at position 1"),
        ("ab)", r"unmatched '\)' at position 2"),
        ("a**", "nothing to repeat at position 2"),
        ("a{3,2}", "reversed at position 1"),
        ("[z-a]", "reversed at position 1"),
        (r"(a)\1", "backreferences are not supported at position 3"),
        (r"a\q", "unknown escape"),
        ("a\\", "a backslash ends the pattern"),
        (r"\p{Nonsense}", "unknown Unicode property"),
        (r"\u{110000}", "above U"),
        ("(?>a)", "unsupported kind of group"),
        ("(?<=a(?=b))b", "inside a lookbehind"),
        ("a{" + "9" * 5000 + "}", "more than 10 digits"),
        ("(" * 2000 + ")" * 2000, "nest deeper than"),
        ("(?=a)b", "no finite sentence"),
        ("(?=.)[ab]*a[ab]{30}", "more than"),
        ("(?=.)(a{1000}){1000}", "more than"),
    ],
)
def test_invalid_pattern_error_names_cause(pattern, message):
    with pytest.raises(GrammarError, match=message):
        Grammar.from_regex(pattern)
