"""Tiny versions of the model families with recurrent layers, as arguments of `save_family`."""

from tests.support.model_families import EXPERTS

DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
QWEN3_5 = {
    **DELTA_NET,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
QWEN_EXPERTS = {**EXPERTS, "shared_expert_intermediate_size": 32}
QWEN4 = {
    **QWEN3_5,
    "rope_parameters": {**QWEN3_5["rope_parameters"], "partial_rotary_factor": 0.25},
    "output_gate_type": "sigmoid",
    "hc_lowrank": 8,
    "indexer_n_heads": 16,  # with few, ReLU makes blocks tie at a score of zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 2}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
FALCON_H1 = {
    **MAMBA2,
    "mamba_d_ssm": 128,
    "mamba_n_groups": 2,
    "ssm_in_multiplier": 0.7,
    "ssm_multipliers": [0.5, 1.0, 1.5, 0.8, 1.2],
}
LFM = {"layer_types": ["conv", "full_attention"]}

RECURRENT_FAMILIES = {
    "qwen3-next": ("qwen3_next", {**DELTA_NET, **QWEN_EXPERTS, "head_dim": 32}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4-moe": ("qwen4_moe_text", {**QWEN4, **QWEN_EXPERTS, **NGRAMS}),
    "olmo-hybrid": ("olmo_hybrid", DELTA_NET),
    "granite4-hybrid": (
        "granitemoehybrid",
        {
            **MAMBA2,
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 32,
        },
    ),
    "nemotron-h": (
        "nemotron_h",
        {
            "num_hidden_layers": ...,
            "hybrid_override_pattern": "M-*M",
            "head_dim": 16,
            "mamba_num_heads": 12,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 1,
            "chunk_size": 16,
        },
    ),
    "bamba": ("bamba", {**MAMBA2, "mamba_n_groups": 2, "attn_layer_indices": [1]}),
    "falcon-h1": ("falcon_h1", {**FALCON_H1, "mamba_rms_norm": True}),
    "falcon-h1-without-norm": ("falcon_h1", {**FALCON_H1, "mamba_rms_norm": False}),
    "mamba2": ("mamba2", {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}),
    "lfm2": ("lfm2", {**LFM, "conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm3": (
        "lfm3",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "sliding_attention", "full_attention"],
            "sliding_window": 9,
        },
    ),
}
