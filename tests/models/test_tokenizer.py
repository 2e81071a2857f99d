"""Mistral's tokenizers, as a small vocabulary with the layout of Tekken."""

import base64
import json

import pytest
from tokenizers import Regex, pre_tokenizers

from server.models.tokenizer import load_tokenizer

GPT4_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"
TEXT = "'The 12"


def save_tekken_file(directory, special_count=1000):
    tokens = [*(bytes([byte]) for byte in range(256)), b"'T", b"he", b"'The", b"12"]
    names = ["<unk>", "<s>", "</s>", "[INST]", *(f"<SPECIAL_{rank}>" for rank in range(4, special_count))]
    content = {
        "config": {
            "pattern": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|.",
            "default_vocab_size": special_count + len(tokens),
            "default_num_special_tokens": special_count,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)],
    }
    (directory / "tekken.json").write_text(json.dumps(content))
    (directory / "config.json").write_text('{"model_type": "mistral"}')


def test_tekken_file_alone_gives_special_tokens(tmp_path):
    save_tekken_file(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode("[INST]'The") == [1, 3, 1258]
    assert tokenizer.eos_token_id == 2


@pytest.mark.parametrize(
    ("special_count", "expected"), [(1000, ["'The", "Ġ", "1", "2"]), (10, ["'T", "he", "Ġ", "12"])]
)
def test_gpt4_pattern_is_replaced_only_in_a_tekken_vocabulary(tmp_path, special_count, expected):
    save_tekken_file(tmp_path, special_count)
    tokenizer = load_tokenizer(str(tmp_path))
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(GPT4_PATTERN), "isolated")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tekken.json").unlink()
    assert load_tokenizer(str(tmp_path)).tokenize(TEXT) == expected
