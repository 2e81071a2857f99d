"""The shapes of published models, as directories for random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.models import CHAT_TEMPLATE, DEFAULT_TOKENIZER
from benchmarks.server_process import TOKENIZER_MODEL

_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GRANITE_MOE = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
    "logits_scaling": 6.0,
}
HYBRID_SHAPE = "qwen3.5-0.8b"
# The tokenizer's name, and the config's options.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    HYBRID_SHAPE: (DEFAULT_TOKENIZER, _QWEN3_5),
    "granite-moe-1b": (TOKENIZER_MODEL, _GRANITE_MOE),
}


@contextmanager
def create_model_directory(shape: str) -> Iterator[str]:
    tokenizer_name, options = SHAPES[shape]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.chat_template = CHAT_TEMPLATE
    config = transformers.AutoConfig.for_model(
        **options, tie_word_embeddings=True, max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id
    )
    with tempfile.TemporaryDirectory() as directory:
        config.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        _pad_vocabulary(Path(directory, "tokenizer.json"), tokenizer.get_vocab(), config.vocab_size)
        yield directory


def _pad_vocabulary(path: Path, vocabulary: dict[str, int], size: int) -> None:
    """The output head skips ids that have no token, which would understate its time."""
    content = json.loads(path.read_bytes())
    content["model"]["vocab"] = vocabulary | {f"pad{index}": index for index in range(len(vocabulary), size)}
    path.write_text(json.dumps(content))


def count_active_bytes(directory: str) -> float:
    """Of the bfloat16 weights that one token reads. The tied embedding table counts once, as the head."""
    config = transformers.AutoConfig.from_pretrained(directory)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expert_share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    return 2 * sum(
        weight.numel() * (expert_share if ".experts." in name else 1)
        for name, weight in model.named_parameters()
    )
