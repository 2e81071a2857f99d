"""Chunked tokenization against one call of the same tokenizer."""

import random

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from server.chat.prompt import chunked_tokenizer
from server.chat.prompt.chunked_tokenizer import ChunkedTokenizer, SegmentTooLongError
from tests.support.server_process import MODEL

FRAGMENTS = [
    *("the", " rope", "'s", "'ll", " ", "\n", "\r\n", "\t", "1", "2024", ".", "!", "_", "a", "A"),
    *("e\u0301", "日本語", "。", "🙂", "<|im_end|>", "</s>", "<", "|"),
]


def load_backend(name):
    backend = AutoTokenizer.from_pretrained(MODEL if name == "prepend" else name).backend_tokenizer
    if name == "prepend":  # like Llama 2: a space before every text
        backend.normalizer = normalizers.Prepend(" ")
    return backend


@pytest.mark.parametrize("name", [MODEL, "google-t5/t5-small", "prepend"])
def test_chunks_concatenate_to_the_tokens_of_one_call(monkeypatch, name):
    monkeypatch.setattr(chunked_tokenizer, "CHUNK_CHARACTERS", 300)
    backend, rng = load_backend(name), random.Random(0)
    chunked, chunk_count = ChunkedTokenizer(backend), 0
    for _ in range(30):
        text = "".join(rng.choice(FRAGMENTS) * rng.choices([1, 3, 333], [80, 19, 1])[0] for _ in range(500))
        chunks = list(chunked.iter_chunks(text))
        tokens = [token for chunk in chunks for token in chunk]
        assert chunked.special_prefix + tokens + chunked.special_suffix == backend.encode(text).ids
        chunk_count += len(chunks)
    assert chunk_count > 200


@pytest.mark.parametrize("unit", ["a", " ", "7", "日", "=-"])
def test_segment_is_rejected_only_if_it_exceeds_the_token_limit(tokenizer, unit):
    chunked, text = ChunkedTokenizer(tokenizer.backend_tokenizer), unit * 70_000
    tokens = tokenizer.backend_tokenizer.encode(text).ids
    assert list(chunked.iter_chunks(text, max_segment_tokens=len(tokens))) == [tokens]
    with pytest.raises(SegmentTooLongError):
        next(chunked.iter_chunks(text * 100, max_segment_tokens=len(tokens)))
