import keyword
import re
from itertools import islice

import pytest

import grammars
from grammar_engine import Matcher, get_byte_vocabulary
from tests.grammars.cases import CASES
from tests.grammars.reference_parsers import ORACLES

every_grammar = pytest.mark.parametrize("name", grammars.names())


def generate_sentences(name, seed, count):
    return list(islice(grammars.load(name).sentences(seed, readable=False), count))


@every_grammar
def test_accepted_and_rejected_texts(name):
    accepted, rejected = CASES[name]
    assert [text for text in accepted if not grammars.load(name).accepts(text)] == []
    assert [text for text in rejected if grammars.load(name).accepts(text)] == []


@pytest.mark.parametrize("name", ORACLES)
def test_reference_parser_accepts_random_sentences(name):
    for sentence in CASES[name][0] + generate_sentences(name, 0, 500):
        assert grammars.load(name).accepts(sentence)
        ORACLES[name](sentence)


@pytest.mark.parametrize(
    ("name", "template", "fold"),
    [("python", "{} = 1\n", str), ("c", "int {} = 1;", str), ("sql-select", "SELECT 1 AS {}", str.lower)],
)
def test_identifiers_exclude_only_reserved_words(name, template, fold):
    reserved = re.findall(r"\w+", re.search(r"They[\s#]+are:([^.]+)", grammars.read(name))[1])
    assert name != "python" or set(reserved) == set(keyword.kwlist)
    stems = {word[:length] for word in reserved for length in range(1, len(word) + 1)}
    for word in {stem + tail for stem in stems for tail in ("", "e", "S", "_1")} | set(map(str.upper, stems)):
        assert grammars.load(name).accepts(template.format(word)) == (fold(word) not in reserved), word


@every_grammar
def test_whitespace_is_bounded_outside_strings_and_comments(name):
    texts = generate_sentences(name, 1, 40) + CASES[name][0]
    for text in texts:
        matcher = Matcher(grammars.load(name), get_byte_vocabulary())
        before_long_string = text.partition('"""')[0]
        for line in before_long_string.splitlines(keepends=True):
            is_free_text = False
            for character in line:
                matcher.advance_bytes(character.encode())
                is_free_text |= name != "csv" and character in "\"'#/"
                runs = [b"\n", b" \n"] if is_free_text else [b"\n", b" \n", b" ", b"\t"]
                assert not any(matcher.advance_bytes(run * 70) for run in runs), text


@every_grammar
def test_file_has_header_comment_and_llama_cpp_syntax(name):
    text = grammars.read(name)
    assert text.startswith("# ")
    assert all(re.fullmatch("[a-z0-9-]+", rule) for rule in re.findall(r"(?m)^(\S+) *::=", text))
    assert set(re.findall(r"\\(.)", text)) <= set('xuUtrn\\"[]')


def test_names_lists_grammars_and_load_rejects_others():
    assert grammars.names() == sorted(CASES)
    with pytest.raises(ValueError, match=r"no grammar named '\.\./json'; there are arithmetic, c,"):
        grammars.load("../json")
