import json
import random

import pydantic
import pytest

from grammar_engine import Grammar
from schema_converter import schema_to_grammar
from schema_converter.formats import FORMATS
from tests.schema_converter.checks import Text, check_schema
from tests.support.schema_oracle import sample_document


def make_string(**keywords):
    return {"type": "string", **keywords}


def test_unconstrained_string_accepts_all_escapes_except_lone_surrogates():
    check_schema(
        make_string(),
        [Text(r'"\u0061\/\uD83D\ude80\b"'), "\0\x7f語"],
        [Text(r'"\ud83d"'), Text(r'"\ude80\ud83d"'), Text('"\t"'), Text(r'"\x41"')],
    )


def test_lengths_count_code_points():
    check_schema(
        make_string(minLength=2, maxLength=3), ['"\n', "🚀語é", Text(r'"\ud83d\ude80a"')], ["🚀", "abcd"]
    )
    check_schema(make_string(minLength=1, maxLength=10**30), ["a"], [""])


def test_patterns_search_the_decoded_string():
    check_schema(make_string(pattern=r"ID-\d+"), ["an ID-7 here\n"], ["ID-"])
    check_schema(make_string(pattern='^a.*"$'), ['a\\\t"'], [Text('"a""'), 'a\n"'])
    check_schema(make_string(pattern="^a|b$"), ["ax", "xb"], ["xax"])


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_constrained_string_accepts_raw_and_escaped_encodings(ensure_ascii):
    value = {"é🚀\x7f": "ü🚀", "k": "語\x01"}
    schema = {"properties": {"é🚀\x7f": {"pattern": "^[à-ü][🚀-🚅]$"}, "k": {"enum": ["語\x01"]}}}
    assert schema_to_grammar({**schema, "required": list(value)}).accepts(
        json.dumps(value, ensure_ascii=ensure_ascii)
    )


def test_patterns_combine_with_lengths_and_formats():
    check_schema(make_string(pattern="^x[a-z]+$", minLength=3, maxLength=4), ["xab", "xabc"], ["xa", "xabcd"])
    check_schema(
        make_string(pattern="^(ab)+$", minLength=3, maxLength=7), ["abab", "ababab"], ["ab", "abababab"]
    )
    check_schema(make_string(pattern="é", maxLength=1_000_000), ["aéa"], ["a"])
    check_schema(
        make_string(format="uri", pattern="^https:", maxLength=12),
        ["https://a.io"],
        ["http://a.io", "https://ab.io"],
    )


def test_lookaheads_of_decimal_and_email_types():
    decimal = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
    check_schema(make_string(pattern=decimal + "$"), ["123.45", "-0.50"], ["", "+.", "1234", "1.234"])
    email = r"^(?!\.)(?!.*\.\.)[\w.]*\w@([a-z]+\.)+[a-z]{2,}$"
    check_schema(make_string(pattern=email, format="email"), ["a.b@c.de"], ["a..b@c.de", ".a@c.de"])


FORMAT_CASES = {
    "date": (
        ["2024-02-29", "2000-02-29", "0001-12-31"],
        ["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"],
    ),
    "time": (["23:59:59.5+05:30", "00:00:00Z"], ["23:59:60Z", "24:00:00Z", "12:00:00"]),
    "date-time": (["2024-01-05T10:00:00Z"], ["2024-01-05", "2024-02-30T10:00:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT36H", "P2W"], ["P", "PT", "P1H", "P1W2D"]),
    "email": (["a.b+c@example.org", '"a b"@[127.0.0.1]'], ["a", "a@", ".a@b.c", "a@-b.c"]),
    "idn-email": (["é@example.org"], ["é"]),
    "hostname": (["a-b.example.org", "a" * 63], ["-a", "a" * 64, "xn--a", ".".join(["a" * 63] * 4)]),
    "idn-hostname": (["example.org"], ["a_b"]),
    "ipv4": (["192.0.2.255"], ["192.0.2.256", "1.2.3", "01.2.3.4"]),
    "ipv6": (
        ["::", "1::8", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"],
        ["1:2:3:4:5:6:7", "1::2::3", "1:2:3:4::5:6:7:8"],
    ),
    "uri": (["https://u@[::1]:80/a%20b?q#f", "urn:a:b"], ["/a", "http://a b", "a:%zz"]),
    "uri-reference": (["../a?b", "", "a:b"], ["a b", "1:b"]),
    "iri": (["http://é.org/語"], ["語"]),
    "iri-reference": (["語#é"], ["\\"]),
    "uri-template": (["/a/{id}{?q,n:3}"], ["/a/{id"]),
    "uuid": (["0a1b2c3d-0000-4000-8000-00000000ABCD"], ["0a1b2c3d"]),
    "json-pointer": (["", "/a~0/1"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "2/a"], ["01", "/a"]),
    "regex": ([r"^(a|[a-z]+)\.\d{2,4}$"], ["(a", "*a", "[z-a]"]),
    **{
        f"uuid{version}": (
            [f"0a1b2c3d-0000-{version}000-b000-00000000abcd"],
            ["0a1b2c3d-0000-0000-b000-00000000abcd", f"0a1b2c3d-0000-{version}000-c000-00000000abcd"],
        )
        for version in range(1, 9)
    },
    "ipv4interface": (["10.1.2.3/8", "10.1.2.3"], ["10.1.2.3/33"]),
    "ipv6interface": (["2001:db8::1/64", "::1"], ["::1/129"]),
    "ipv4network": (["10.0.0.0/8", "172.16.0.0/12", "0.0.0.0/0", "1.2.3.4"], ["10.0.0.1/8", "172.17.0.0/12"]),
    "ipv6network": (
        ["2001:db8::/32", "fe80::/10", "fc00::/7", "::/0", "::1/128"],
        ["2001:db8::/28", "::1/64"],
    ),
    "ipvanyaddress": (["1.2.3.4", "::1"], ["1.2.3.4/8"]),
    "ipvanyinterface": (["1.2.3.4/8", "::1/64"], ["host"]),
    "ipvanynetwork": (["1.0.0.0/8", "2001:db8:0:1::/64"], ["1.2.3.4/8"]),
    "name-email": (
        ["Ada Byron <a@example.org>", "José <j@example.org>", "a@example.org"],
        ["Ada", "Ada <a>"],
    ),
    "multi-host-uri": (["postgres://u:p@a:5432,b:5433/db?x=1"], ["a,b", "postgres://a b"]),
    "fraction": (["-1/3", "2", "0.5"], ["1/0", "half"]),
    "base64": (["", "YQ==", "YWI=", "+/+/"], ["YQ", "a b"]),
    "base64url": (["YQ==", "YQ", "-_-_"], ["Y", "+/+/"]),
    "jwt": (["eyJhbGciOiJIUzI1NiJ9.e30.c2ln"], ["token"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_format_is_enforced(name):
    check_schema(make_string(format=name), *FORMAT_CASES[name], walks=4 if "iri" in name else 30)


def test_unknown_formats_are_annotations():
    check_schema(make_string(format="colour"), ["anything"], [1])


def test_negated_format_excludes_strings_that_lax_validators_accept():
    check_schema({"type": "string", "not": {"format": "email"}}, ["plain"], ["a@b.c", "@"])
    check_schema({"oneOf": [{"enum": ["@", "none"]}, make_string(format="email")]}, ["none", "a@b.c"], ["@"])


@pytest.mark.parametrize(
    "annotation",
    [pydantic.UUID1, pydantic.UUID4, pydantic.UUID7, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork],
)
def test_pydantic_parses_generated_strings(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    grammar, generator = schema_to_grammar(adapter.json_schema()), random.Random(0)
    for _ in range(60):
        adapter.validate_json(sample_document(grammar, generator))


LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
LONGEST_HOSTNAME = ".".join(["a" * 63] * 4)[:253]


@pytest.mark.parametrize(
    ("lookahead", "keywords"),
    [("(?=.{1,253}$)", {}), (r"(?=.{1,253}\.?$)", {"format": "hostname"}), ("(?!.{254})", {})],
)
def test_length_lookahead_combines_with_counted_labels(lookahead, keywords):
    schema = make_string(pattern=rf"^{lookahead}{LABEL}(?:\.{LABEL})*$", **keywords)
    check_schema(schema, ["db.example.org", LONGEST_HOSTNAME], [LONGEST_HOSTNAME + "a", "a" * 64, "a..b", ""])


def test_regex_grammar_enforces_a_length_lookahead():
    grammar = Grammar.from_regex(rf"(?=.{{3,253}}$){LABEL}(?:\.{LABEL})*")
    texts = ["ab", "abc", LONGEST_HOSTNAME, LONGEST_HOSTNAME + "a"]
    assert list(map(grammar.accepts, texts)) == [False, True, True, False]


def test_email_with_counted_pattern():
    schema = make_string(format="email", pattern=r"^[^\s@]{1,64}@[^\s@]{1,255}$")
    check_schema(
        schema, ["a" * 64 + "@example.org"], ["a" * 65 + "@example.org", "a@" + LONGEST_HOSTNAME + ".abc"]
    )


def test_one_of_over_a_format_with_a_large_max_length():
    branches = [make_string(format="uri"), make_string(format="uri", pattern="^data:", maxLength=20_971_520)]
    check_schema({"oneOf": branches}, ["https://example.org"], ["data:a", "a b"])


def test_counted_wildcard_that_may_start_at_many_offsets():
    schema = make_string(pattern=r"^(?=.{1,255}$)(.{1,63}\.){1,127}(?![0-9]*$)[a-z0-9-]+$")
    check_schema(schema, ["a.b.org", "a" * 63 + "." + "b" * 63 + ".c"], ["a" * 64 + ".org", "a.123"])
