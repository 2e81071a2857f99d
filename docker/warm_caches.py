"""Fills numba's cache while the image is built, by running a constrained request on tiny random models.

The code is for the builder's processor. On another, numba compiles again, once, into the cache's volume.
"""

import tempfile

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine

tokens = [*pre_tokenizers.ByteLevel.alphabet(), "<end>"]
tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
tokenizer.decoder = decoders.ByteLevel()
options = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
options |= {"num_attention_heads": 2, "num_key_value_heads": 2}
options |= {"vocab_size": len(tokens), "eos_token_id": len(tokens) - 1}
# Together they use the dense, head norm and expert kernels.
models_options = {"llama": {}, "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32}}

for model_type, model_options in models_options.items():
    with tempfile.TemporaryDirectory() as directory:
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[-1]).save_pretrained(directory)
        AutoConfig.for_model(model_type, **options, **model_options).save_pretrained(directory)
        start_engine(EngineConfig(directory, "cpu", random_weights=True, kv_cache_tokens=256))
