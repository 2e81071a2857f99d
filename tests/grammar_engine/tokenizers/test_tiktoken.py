import base64
import json

import pytest
import tiktoken
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from grammar_engine import Vocabulary
from grammar_engine.tokenizers.token_bytes import read_token_table
from server.cli import main
from tests.grammar_engine.tokenizers.tokenizer_kinds import (
    TEXTS,
    download_tokenizer_file,
    get_backend_tokenizer,
)

# Possessive counts and `$` mean something else to tokenizers.
CL100K_STYLE = r"'(?i:[sdmt])|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++|\s++$|\s*[\r\n]|\s"
BYTE_LINES = [f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256)]
MAP_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPLIT_AS_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_tokenizer_command(*arguments):
    assert main(["tokenizer", *map(str, arguments)]) == 0


def train_tokenizer(pre_tokenizer=SPLIT_AS_GPT2):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*TEXTS, "1234567 " * 9, "a   \n  1" * 9], trainer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens(["<|tool|>"])
    return tokenizer


def load_with_tiktoken(path):
    ranks = {
        base64.b64decode(text): int(rank) for text, rank in map(str.split, path.read_text().splitlines())
    }
    settings = json.loads(path.with_suffix(".tiktoken.json").read_bytes())
    return tiktoken.Encoding(
        "test", pat_str=settings["pat_str"], mergeable_ranks=ranks, special_tokens=settings["special_tokens"]
    )


def assert_round_trip(source, original, directory):
    run_tokenizer_command("convert", source, "model.tiktoken")
    run_tokenizer_command("convert", "model.tiktoken", "back.json")
    encoding, restored = load_with_tiktoken(directory / "model.tiktoken"), Tokenizer.from_file("back.json")
    vocabulary = Vocabulary.from_tiktoken("model.tiktoken")
    for text in [*TEXTS, "one<|endoftext|>two <|tool|>"]:
        tokens = original.encode(text).ids
        assert encoding.encode(text, allowed_special="all") == restored.encode(text).ids == tokens
        assert b"".join(vocabulary.token_bytes[token] for token in tokens).decode() == original.decode(tokens)
    assert (
        vocabulary.token_bytes
        == read_token_table(restored).token_bytes
        == read_token_table(original).token_bytes
    )
    assert vocabulary.end_tokens == (original.token_to_id("<|endoftext|>"),)


def test_real_tokenizer_round_trips(tmp_path):
    assert_round_trip(download_tokenizer_file("gpt2"), get_backend_tokenizer("gpt2"), tmp_path)


@pytest.mark.parametrize(
    "steps",
    [
        [SPLIT_AS_GPT2],
        [MAP_BYTES],
        [pre_tokenizers.Digits(individual_digits=True), SPLIT_AS_GPT2],
        [pre_tokenizers.Split(Regex(r"\p{L}+|\p{N}{1,3}|[\s\S]"), "isolated"), MAP_BYTES],
        [pre_tokenizers.Split(Regex(r"\p{L}+|[\s\S]"), "removed", invert=True), MAP_BYTES],
    ],
    ids=["gpt2", "unsplit", "digits", "isolated", "inverted"],
)
def test_pre_tokenizer_round_trips(steps, tmp_path):
    tokenizer = train_tokenizer(pre_tokenizers.Sequence(steps))
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    assert_round_trip(tmp_path, tokenizer, tmp_path)


def test_a_bare_rank_file_takes_its_pattern_and_special_tokens_from_options(tmp_path):
    train_tokenizer().save("tokenizer.json")
    run_tokenizer_command("convert", "tokenizer.json", "ranks")
    (tmp_path / "ranks.json").unlink()
    with pytest.raises(SystemExit, match="give --pattern"):
        run_tokenizer_command("convert", "ranks", "back.json")
    run_tokenizer_command(
        "convert", "ranks", "back.json", "--pattern", CL100K_STYLE, "--special", "<|a=b|>=900"
    )
    restored = Tokenizer.from_file("back.json")
    assert [piece for piece, _ in restored.pre_tokenizer.pre_tokenize_str("1234567")] == ["123", "456", "7"]
    assert restored.encode("<|a=b|>").ids == [900]
    for pattern, cause in [("(", "cannot read its split pattern"), (r"\w+", "would encode .* differently")]:
        with pytest.raises(SystemExit, match=cause):
            run_tokenizer_command("convert", "ranks", "other.json", "--pattern", pattern)


def add_unreachable_token(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    tokenizer.model = models.BPE(model["vocab"] | {"zebra": 500}, list(map(tuple, model["merges"])))


def reverse_merges(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    tokenizer.model = models.BPE(model["vocab"], list(map(tuple, reversed(model["merges"]))))


def make_stage_setter(name, stage):
    return lambda tokenizer: setattr(tokenizer, name, stage)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (make_stage_setter("normalizer", normalizers.NFC()), r"normalizes text \(NFC\)"),
        (make_stage_setter("pre_tokenizer", pre_tokenizers.ByteLevel()), "space before each text"),
        (make_stage_setter("pre_tokenizer", pre_tokenizers.Whitespace()), "not one split pattern"),
        (make_stage_setter("decoder", decoders.Metaspace()), "decoder is not ByteLevel"),
        (
            lambda tokenizer: tokenizer.add_tokens([AddedToken("<m>", lstrip=True)]),
            "'<m>' depends on the text",
        ),
        (reverse_merges, "in the order of the ids"),
        (add_unreachable_token, "would encode .*zebr.* differently"),
    ],
)
def test_inexpressible_tokenizer_is_rejected(change, cause, tmp_path):
    tokenizer = train_tokenizer()
    change(tokenizer)
    tokenizer.save("tokenizer.json")
    with pytest.raises(SystemExit, match=cause):
        run_tokenizer_command("convert", "tokenizer.json", "model.tiktoken")
    assert [path.name for path in tmp_path.iterdir()] == ["tokenizer.json"]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("t5", "Unigram"), ("bert", "WordPiece"), ("llama2-like", "byte_fallback"), ("smollm2", "byte 0x04")],
)
def test_unsupported_model_is_rejected(kind, cause):
    get_backend_tokenizer(kind).save("tokenizer.json")
    with pytest.raises(SystemExit, match=cause):
        run_tokenizer_command("convert", "tokenizer.json", "model.tiktoken")


def test_sample_file_is_verified(tmp_path):
    split = pre_tokenizers.Split(Regex("[^☃]"), "isolated")  # tiktoken drops what its pattern skips
    train_tokenizer(pre_tokenizers.Sequence([split, MAP_BYTES])).save("tokenizer.json")
    (tmp_path / "sample.txt").write_text("a ☃ melts", "utf-8")
    run_tokenizer_command("convert", "tokenizer.json", "model.tiktoken")
    with pytest.raises(SystemExit, match="☃"):
        run_tokenizer_command("convert", "tokenizer.json", "other.tiktoken", "--sample", "sample.txt")


def test_files_are_replaced_only_on_request(tmp_path):
    train_tokenizer().save("tokenizer.json")
    (tmp_path / "model.tiktoken.json").write_text("mine")
    with pytest.raises(SystemExit, match=r"model\.tiktoken\.json exists"):
        run_tokenizer_command("convert", "tokenizer.json", "model.tiktoken")
    with pytest.raises(SystemExit, match="other format"):
        run_tokenizer_command("convert", "tokenizer.json", "tokenizer.json", "--force")
    with pytest.raises(SystemExit, match="is the source"):
        run_tokenizer_command("convert", "tokenizer.json", "tokenizer", "--force")
    assert (tmp_path / "model.tiktoken.json").read_text() == "mine"
    run_tokenizer_command("convert", "tokenizer.json", "model.tiktoken", "--force")
    assert Vocabulary.from_tiktoken("model.tiktoken").token_named("<think>") == 400


def test_inspect_describes_tokenizer(capsys):
    get_backend_tokenizer("llama2-like").save("tokenizer.json")
    run_tokenizer_command("inspect", "tokenizer.json", "--text", "你</s>")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"model: BPE", "strips a leading space: yes", "bytes with no token: none"} <= set(lines)
    assert lines[-4:] == [r"231 b'\xe4'", r"192 b'\xbd'", r"163 b'\xa0'", "2 </s>"]
    with pytest.raises(SystemExit, match=r"cannot load a tokenizer from absent\.json"):
        run_tokenizer_command("inspect", "absent.json")


def test_inspect_describes_rank_file(tmp_path, capsys):
    (tmp_path / "ranks").write_text("\n".join(BYTE_LINES))
    run_tokenizer_command(
        "inspect", "ranks", "--pattern", ".", "--special", "<|endoftext|>=300", "--text", "a"
    )
    assert capsys.readouterr().out.split()[-4:] == ["<|endoftext|>", "(300)", "97", "'a'"]


def test_rank_file_with_bom_and_crlf_loads(tmp_path):
    path = tmp_path / "ranks"
    path.write_text("\n".join([*BYTE_LINES, "", "= 256", "YWI= 258"]), "utf-8-sig", newline="\r\n")
    vocabulary = Vocabulary.from_tiktoken(path, {"<|endoftext|>": 260})
    assert vocabulary.token_bytes == [*(bytes([byte]) for byte in range(256)), b"", b"", b"ab", b"", b""]
    assert vocabulary.end_tokens == (260,)


@pytest.mark.parametrize(
    ("ranks", "settings", "cause"),
    [
        ("", None, "lists no tokens"),
        ("YQ== 0\nYg==\n", None, "line 2: expected a token in base64"),
        ("YQ= 0\n", None, "line 1: Incorrect padding"),
        ("YQ== 0\nYQ== 1\n", None, "line 2: b'a' is listed twice"),
        ("YQ== 0\nYg== 0\n", None, "b'a' and b'b' both have the id 0"),
        ("YQ== 999999999\n", None, "ids run from 0"),
        ("YQ== 0\n", "{", "is not JSON"),
        ("YQ== 0\n", "[]", "expected .*special_tokens"),
        ("YQ== 0\n", '{"special_tokens": {"<s>": "1"}}', "the id of '<s>' is '1'"),
    ],
)
def test_invalid_rank_file_error_names_cause(ranks, settings, cause, tmp_path):
    (tmp_path / "ranks").write_text(ranks)
    if settings:
        (tmp_path / "ranks.json").write_text(settings)
    with pytest.raises(ValueError, match=cause):
        Vocabulary.from_tiktoken("ranks", end_tokens=())
