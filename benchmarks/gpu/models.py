"""Model directories for timing with random weights: a config, and a real tokenizer of 128k tokens."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import transformers

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # Llama 3's vocabulary
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "8b": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
_CPU_SHAPE = {**_LLAMA, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
# With no system prompt and no reasoning, so that prompts and outputs are those of the workload alone.
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}assistant:"
)


@dataclass(frozen=True)
class Target:
    device: str
    tokenizer: str

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @contextmanager
    def create_model_directory(self, shape: str) -> Iterator[str]:
        """A CPU gets a small shape, whichever is requested."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer)
        tokenizer.chat_template = CHAT_TEMPLATE
        config = transformers.LlamaConfig(
            **(_CPU_SHAPE if self.is_cpu else SHAPES[shape]),
            max_position_embeddings=1024 if self.is_cpu else 32768,
            eos_token_id=tokenizer.eos_token_id,
        )
        with tempfile.TemporaryDirectory() as directory:
            config.save_pretrained(directory)
            tokenizer.save_pretrained(directory)
            yield directory
