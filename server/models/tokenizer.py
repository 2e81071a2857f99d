"""Loads a model's tokenizer, the same way for the front end and the engine. Imports no torch."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

# Mistral's Tekken vocabularies have 1000 special tokens, and then the bytes in order.
_TEKKEN_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 1000: "Ā", 1065: "A", 1255: "ÿ"}
_UPPER, _LOWER, _PREFIX = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    r"[^\r\n\p{L}\p{N}]?",
)
_TEKKEN_PATTERN = (
    rf"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer  # takes a second, which the front end overlaps with other work

    # `fix_mistral_regex=True` goes by the model's type and hub tags, so it would also change other
    # vocabularies. Either value keeps transformers from choosing mistral-common's tokenizer class.
    tokenizer = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, fix_mistral_regex=False
    )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and all(
        backend.id_to_token(index) == text for index, text in _TEKKEN_TOKENS.items()
    ):
        _repair_tekken(tokenizer)
    return tokenizer


def _repair_tekken(tokenizer: Any) -> None:
    # Several of Mistral's tokenizer.json files have GPT-4's pattern, which splits off contractions.
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if isinstance(pre_tokenizer, pre_tokenizers.Sequence) and b"'s|'t|'re" in pre_tokenizer[0].__getstate__():
        pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated")
    if tokenizer.bos_token is None and tokenizer.eos_token is None:  # converted from tekken.json alone
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True
