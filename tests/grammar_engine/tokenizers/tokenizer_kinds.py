"""Real tokenizers of each kind, and tiny ones configured like those that need a licence to download."""

import json
from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TEXTS = [
    "The quick brown fox, it's said, paid $1,234.50 -- didn't he? Yes!",
    '{"name": "Zoë", "tags": ["a", "b"]}\n\n\tindented  twice \r\n',
    "  leading and trailing  ",
    "Größe naïve Ελλάδα Привет, мир! مرحبا بالعالم שלום नमस्ते สวัสดี",
    "你好，世界。こんにちは、カタカナ 안녕하세요 𠮷",
    "👩🏽‍🚀 🇧🇷 e\u0301 ﬁ \x00 nul \x7f \u00a0 \ufffd",
    "<think>a ## b <0x41></think>",
]
REAL = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama3": "HuggingFaceTB/SmolLM3-3B",
    "granite": "ibm-granite/granite-3.3-2b-instruct",
    "t5": "google-t5/t5-small",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-cased",
}
BYTE_FALLBACK = ["llama2-like", "mistral-like", "unigram-fallback"]
KINDS = [*REAL, *BYTE_FALLBACK]


def train_sentencepiece(kind):
    """Trained on the first texts alone, so that the others fall back to bytes."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS[:4], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    learned = sorted(trained.get_vocab(), key=trained.token_to_id)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    if kind == "unigram-fallback":
        model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    else:
        merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
        vocab = {piece: token for token, piece in enumerate(pieces)}
        model = models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    if kind == "llama2-like":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def download_tokenizer_file(kind):
    return hf_hub_download(REAL[kind], "tokenizer.json")


def create_backend_tokenizer(kind):
    return Tokenizer.from_file(download_tokenizer_file(kind)) if kind in REAL else train_sentencepiece(kind)


get_backend_tokenizer = cache(create_backend_tokenizer)


@cache
def get_transformers_tokenizer(kind):
    if kind in REAL:
        return AutoTokenizer.from_pretrained(REAL[kind])
    return PreTrainedTokenizerFast(
        tokenizer_object=create_backend_tokenizer(kind), eos_token="</s>", unk_token="<unk>"
    )
