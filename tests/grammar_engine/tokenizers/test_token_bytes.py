import random
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models

from grammar_engine import Grammar, Matcher, Vocabulary
from grammar_engine.tokenizers.token_bytes import get_backend, read_token_table
from tests.grammar_engine.tokenizers.tokenizer_kinds import (
    BYTE_FALLBACK,
    KINDS,
    TEXTS,
    create_backend_tokenizer,
    get_backend_tokenizer,
    get_transformers_tokenizer,
)
from tests.support.masks import get_allowed_tokens

ANY_TEXT = Grammar.from_gbnf("root ::= .*")


@cache
def get_vocabulary(kind):
    return Vocabulary.from_tokenizer(get_backend_tokenizer(kind))


def assert_bytes_join_to_decoded_text(tokenizer, table):
    backend = get_backend(tokenizer)
    options = {} if backend is tokenizer else {"clean_up_tokenization_spaces": False}
    rng = random.Random(0)
    mixtures = ["".join(rng.choices("".join(TEXTS), k=30)) for _ in range(50)]
    for text in TEXTS + mixtures:
        tokens = backend.encode(text, add_special_tokens=False).ids
        joined = b"".join(table.token_bytes[token] for token in tokens).decode()
        decoded = tokenizer.decode(tokens, skip_special_tokens=True, **options)
        assert (joined.removeprefix(" ") if table.strips_leading_space else joined) == decoded


@pytest.mark.parametrize(
    "load", [get_backend_tokenizer, get_transformers_tokenizer], ids=["tokenizers", "transformers"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_bytes_join_to_what_the_tokenizer_decodes(kind, load):
    table = read_token_table(load(kind))
    assert table.strips_leading_space == (kind not in ("gpt2", "smollm2", "llama3", "granite"))
    assert_bytes_join_to_decoded_text(load(kind), table)


@pytest.mark.parametrize("kind", KINDS)
def test_random_tokens_decode_to_their_bytes(kind):
    tokenizer, vocabulary = get_backend_tokenizer(kind), get_vocabulary(kind)
    word = vocabulary.canonical_token(b"a")
    tokens = random.Random(0).sample(range(vocabulary.size), min(vocabulary.size, 3000))
    for token, decoded in zip(
        tokens, tokenizer.decode_batch([[word, token_id] for token_id in tokens]), strict=True
    ):
        assert decoded.removeprefix("##") == "a" + vocabulary.token_bytes[token].decode(errors="replace")


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_never_match_text(kind):
    vocabulary = get_vocabulary(kind)
    special = {
        token
        for token, added in get_backend_tokenizer(kind).get_added_tokens_decoder().items()
        if added.special
    }
    assert vocabulary.end_tokens
    assert special.intersection(get_allowed_tokens(Matcher(ANY_TEXT, vocabulary), vocabulary)) == set(
        vocabulary.end_tokens
    )
    assert not any(vocabulary.token_bytes[token] for token in special)


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("a", -1.0), ("<unk>", 0.0)], unk_id=1),
        models.BPE({"a": 0, "<unk>": 1}, [], unk_token="<unk>"),
        models.WordPiece({"a": 0, "[UNK]": 1}),
        models.WordLevel({"a": 0, "?": 1}, unk_token="?"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_unknown_token_never_matches_text_though_it_is_not_marked_special(model):
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoders.Fuse()
    assert read_token_table(tokenizer).token_bytes == [b"a", b""]


@pytest.mark.parametrize("kind", ["llama3", *BYTE_FALLBACK])
def test_matcher_accepts_tokens_that_split_characters(kind):
    vocabulary = get_vocabulary(kind)
    for text in TEXTS:
        matcher = Matcher(ANY_TEXT, vocabulary)
        assert all(
            map(matcher.advance, get_backend_tokenizer(kind).encode(text, add_special_tokens=False).ids)
        )
        assert matcher.is_complete
    assert not Matcher(ANY_TEXT, vocabulary).advance(vocabulary.canonical_token(b"\x80"))
    assert Matcher(Grammar.from_gbnf(r'root ::= "\x00"'), vocabulary).advance(
        vocabulary.canonical_token(b"\0")
    )


@pytest.mark.parametrize("kind", ["bert", *BYTE_FALLBACK])
def test_duplicates_are_all_allowed_and_the_canonical_one_is_the_encoders(kind):
    vocabulary = get_vocabulary(kind)
    counts = Counter(filter(None, vocabulary.token_bytes))
    shared = [text for text, count in counts.items() if count > 1]
    assert shared
    for text in shared:
        duplicates = [token for token, piece in enumerate(vocabulary.token_bytes) if piece == text]
        literal = Grammar.from_gbnf(f'root ::= "\\x{text[0]:02X}"')
        assert get_allowed_tokens(Matcher(literal, vocabulary), vocabulary) == duplicates
        encoded = get_backend_tokenizer(kind).encode("你" + text.decode(), add_special_tokens=False).ids
        assert vocabulary.canonical_token(text) == encoded[-1]


def test_canonical_token_need_not_have_min_or_max_id():
    tokenizer = Tokenizer(models.BPE({"a": 0, "_": 1, " ": 2, "▁": 3}, []))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Replace("_", " ")])
    assert Vocabulary.from_tokenizer(tokenizer, ()).canonical_token(b" ") == 2


def test_byte_level_added_tokens_match_their_text():
    tokenizer = create_backend_tokenizer("gpt2")
    tokenizer.add_tokens(["naïveté", "two words", "日本", " the", "Ġcat"])
    tokenizer.add_special_tokens(["<|tool|>"])
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    text = "naïveté in two words, the cat of 日本"
    assert b"".join(vocabulary.token_bytes[token] for token in tokenizer.encode(text).ids) == text.encode()
    assert vocabulary.canonical_token(b" the") == tokenizer.encode(" the").ids[0] > 50256
    assert vocabulary.token_bytes[vocabulary.token_named("<|tool|>")] == b""


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("kind", BYTE_FALLBACK)
def test_sentencepiece_added_tokens_match_decoded_text(kind, normalized):
    tokenizer = create_backend_tokenizer(kind)
    tokenizer.add_tokens(
        [AddedToken(name, normalized=normalized) for name in ("<think>", "brown fox", "世界")]
    )
    assert_bytes_join_to_decoded_text(tokenizer, read_token_table(tokenizer))


def test_unused_ids_have_no_text():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 2, "c": 5}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert read_token_table(tokenizer).token_bytes == [b"a", b"", b"b", b"", b"", b"c"]


def test_end_tokens_and_size_are_applied_and_validated():
    tokenizer = get_transformers_tokenizer("mistral-like")
    assert Vocabulary.from_tokenizer(tokenizer).end_tokens == (tokenizer.eos_token_id,)
    assert Vocabulary.from_tokenizer(tokenizer, end_tokens=0).end_tokens == (0,)
    wide = Vocabulary.from_tokenizer(tokenizer, [1, 2], size=1000)
    assert (wide.size, len(wide.new_bitmask())) == (1000, 32)
    assert max(get_allowed_tokens(Matcher(ANY_TEXT, wide), wide)) == len(tokenizer) - 1
    with pytest.raises(ValueError, match="end token 1000 is not among"):
        Vocabulary.from_tokenizer(tokenizer, [1000])
    with pytest.raises(ValueError, match="size must be positive"):
        Vocabulary.from_tokenizer(tokenizer, size=-1)
    with pytest.raises(ValueError, match="pass end_tokens"):
        Vocabulary.from_tokenizer(Tokenizer(models.BPE({"a": 0}, [])))
    with pytest.raises(TypeError, match="str is not a tokenizers"):
        Vocabulary.from_tokenizer("openai-community/gpt2")


def test_only_the_logits_processor_imports_torch():
    program = (
        "import sys, grammars, grammar_engine.tokenizers.tiktoken_conversion, server.cli.tokenizer\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_suppressed_tokens_match_no_text():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2, "c": 3}, []))
    tokenizer.decoder = decoders.ByteLevel()
    vocabulary = Vocabulary.from_tokenizer(tokenizer, 3, suppressed_tokens=[2, -4, 99])
    matcher = Matcher(Grammar.from_gbnf('root ::= "ab"'), vocabulary)
    assert get_allowed_tokens(matcher, vocabulary) == [0]
    assert not matcher.advance(2)
    assert matcher.shortest_ending(2) == [0, 1]
