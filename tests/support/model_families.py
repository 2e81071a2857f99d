"""Tiny versions of the model families that are compared with transformers, on a CPU and on a GPU."""

import copy
import itertools

import pytest
import torch
import transformers

from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from tests.support.engine_harness import (
    TINY,
    compute_reference_logits,
    make_prompt,
    make_request,
    measure_logprob_error,
    run_requests,
    save_byte_tokenizer,
    save_tiny_model,
)

ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

SUPPORTED = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-sizes": ("llama", {"hidden_size": 72, "intermediate_size": 50, "hidden_act": "gelu"}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", {"attention_multiplier": 0.1, "logits_scaling": 2.0, "residual_multiplier": 0.5}),
    "gemma2": ("gemma2", {**ALTERNATING, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", ALTERNATING),
    "gemma3-with-vision": ("gemma3", {"text_config": {**TINY, **ALTERNATING}, "vision_config": VISION}),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", {**EXPERTS, "use_sliding_window": True, "sliding_window": 9}),
}

ROUTED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ONE_EXPERT_GROUP = {**ROUTED_EXPERTS, "n_group": 1, "topk_group": 1}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
# Queries are scaled from position 16 on.
QUERY_SCALING = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
QUERY_SCALING |= {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3}
SHARED_KV = {
    **ALTERNATING,
    "num_hidden_layers": 4,
    "layer_types": ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "hidden_size_per_layer_input": 8,
}
LLAMA4 = {
    "head_dim": 16,
    "intermediate_size_mlp": 48,
    "num_local_experts": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 20,
    "floor_scale": 8,
    "attn_scale": 0.5,
    "vision_config": {**VISION, "image_size": 28, "projector_input_dim": 16, "projector_output_dim": 16},
}
MISTRAL4 = {
    **LATENT,
    **ROUTED_EXPERTS,
    "text_model_type": "mistral4",
    "rope_parameters": QUERY_SCALING,
    "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 8, "image_size": 28},
}
QWEN_VL = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 64,
    },
}
INDEXED = {
    "head_dim": 32,
    "layer_types": ["full_attention"] * 2,
    "rope_parameters": {
        **QWEN_VL["rope_parameters"],
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
    },
    "hc_lowrank": 8,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}

# Arguments of `save_family`, by the attention feature that they test.
ATTENTION_FAMILIES = {
    "sinks": ("gpt_oss", {**ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "sinks-and-smaller-values": (
        "mimo_v2_flash",
        {**ALTERNATING, **ROUTED_EXPERTS, "head_dim": 48, "v_head_dim": 16, "num_key_value_heads": 1},
    ),
    "chunks-and-query-temperature": ("llama4", LLAMA4),
    "query-scaling": ("ministral3", {"head_dim": 16, "rope_parameters": QUERY_SCALING}),
    "multimodal-rope": ("qwen3_vl", QWEN_VL),
    "shared-kv-and-two-head-sizes": ("gemma4_text", {**SHARED_KV, "global_head_dim": 48}),
    "shared-kv": ("gemma3n_text", {**SHARED_KV, "laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4}),
    "two-calls-in-a-layer": ("diffllama", {}),
    "latent": ("deepseek_v3", {**LATENT, **ONE_EXPERT_GROUP, "first_k_dense_replace": 1}),
    "latent-and-query-scaling": ("mistral3", MISTRAL4),
    "latent-without-experts": ("minicpm3", LATENT),
    "indexed": ("qwen4_text", INDEXED),
    "indexed-with-experts": ("qwen4_exp_text", {**INDEXED, **EXPERTS, "shared_expert_intermediate_size": 32}),
}


def compare_with_transformers(directory, name, device, dtype):
    """Returns the engine, and the largest error in its logprobs over a batch with a chunked prompt."""
    model_type, changes = SUPPORTED[name]
    model = save_tiny_model(directory, model_type, **changes)
    engine = start_engine(
        EngineConfig(str(directory), device, dtype, max_step_tokens=24, kv_cache_tokens=256)
    )
    requests = [
        make_request(seed, make_prompt(size, seed), seed=seed, top_logprobs=5)
        for seed, size in enumerate([5, 50, 17])
    ]
    completions = zip(requests, run_requests(engine, requests), strict=True)
    return engine, max(
        measure_logprob_error(model, item.prompt_tokens, completion) for item, completion in completions
    )


def _get_model_class(config):
    is_text_only = config.get_text_config() is config
    return transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText


def save_family(directory, model_type, vision_config=None, wrapper_options=None, **text_options):
    """Saves a tiny random checkpoint, or skips the test if the installed transformers lacks `model_type`.

    With a `vision_config`, `model_type` names the multimodal wrapper, and `text_model_type` may name the
    text model. An option whose value is `...` is removed from `TINY`.
    """
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {model_type}")
    options = {"tie_word_embeddings": False, **TINY, **text_options}
    options = {name: value for name, value in options.items() if value is not ...}
    if vision_config is not None:
        if "text_model_type" in options:
            options["model_type"] = options.pop("text_model_type")
        options = {"text_config": options, "vision_config": vision_config, **(wrapper_options or {})}
        options["tie_word_embeddings"] = False
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    config.initializer_range = TINY["initializer_range"]
    torch.manual_seed(0)
    model = _get_model_class(config).from_config(config, dtype=torch.float32).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # slow decay, so that the logits depend on old recurrent state
            parameter.uniform_(0.02, 0.2).log_()
        elif parameter.dim() == 1 or not parameter.any():  # initialised to a constant
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    save_byte_tokenizer(directory)
    return directory


def save_attention_family(directory, name):
    model_type, options = ATTENTION_FAMILIES[name]
    return save_family(directory, model_type, **options)


def check_family(directory, device=None, is_paged=True, tolerance=2e-3):
    """Asserts transformers' greedy float32 tokens and logprobs in every mode, and returns the engine.

    `device` is a `Device`, by default the CPU. `is_paged` also asserts that preemption, a prefix hit and
    both accepted and rejected drafts occurred.
    """
    config = transformers.AutoConfig.from_pretrained(directory)
    reference = _get_model_class(config).from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    options = {"max_step_tokens": 40, "kv_cache_tokens": 128, "max_sequences": 4}
    engine = start_engine(EngineConfig(str(directory), "cpu", "float32", **options), device)
    token_count = len(transformers.AutoTokenizer.from_pretrained(directory))
    request_ids = itertools.count()

    def generate_and_compare(mode, prompts, max_tokens):
        sampling = {"min_tokens": max_tokens, "temperature": 0, "top_logprobs": 3}
        requests = [make_request(next(request_ids), prompt, max_tokens, **sampling) for prompt in prompts]
        completions = run_requests(engine, requests)
        for prompt, completion in zip(prompts, completions, strict=True):
            assert len(completion.tokens) == max_tokens, f"{mode}: {completion.finish_reason}"
            logits = compute_reference_logits(reference, prompt, completion.tokens)[:, :token_count]
            logits = logits.index_fill(1, torch.tensor(engine.info.end_tokens), -torch.inf)
            _assert_greedy(f"{mode}, {len(prompt)} prompt tokens", completion, logits, tolerance)
        return completions

    _replace_drafts(engine, lambda tokens: [])
    generate_and_compare("batched", [make_prompt(length, length) for length in (1, 9, 22)], 4)

    prompt = make_prompt(53)
    (completion,) = generate_and_compare("chunked", [prompt], 14)
    expected_tokens = prompt + completion.tokens
    prompts = [prompt, expected_tokens + make_prompt(3, 1)]
    completions = generate_and_compare("prefix hit", prompts, 3)
    assert not is_paged or any(completion.cached_tokens for completion in completions)

    generate_and_compare("preemption", [make_prompt(length, length) for length in (29, 30, 31)], 38)
    has_only_windows = all(group.window for group in engine.scheduler.cache.groups)  # then no sequence grows
    assert not is_paged or has_only_windows or engine.stats.preemptions > 0

    def get_draft(tokens):
        """0 to 3 correct tokens, then 2 arbitrary ones."""
        return [*expected_tokens[len(tokens) : len(tokens) + (len(tokens) + 1) % 4], 7, 8]

    _replace_drafts(engine, get_draft)
    generate_and_compare("drafts", [prompt, make_prompt(13, 2)], 14)
    assert not is_paged or 0 < engine.stats.kept_draft_tokens < engine.stats.drafted_tokens
    return engine


def _assert_greedy(description, completion, logits, tolerance):
    """Of tokens whose logprobs are within `tolerance` of the max, any may be the argmax."""
    rows = zip(logits.log_softmax(1), completion.tokens, completion.logprobs, strict=True)
    for index, (expected, token, logprobs) in enumerate(rows):
        location = f"{description}, output token {index}"
        assert expected.max() - expected[token] < tolerance, f"{location}: {token} != {expected.argmax()}"
        error = max(abs(logprob - expected[top_token].item()) for top_token, logprob in logprobs.top)
        assert error < tolerance, f"{location}: logprob error {error}"


def _replace_drafts(engine, get_draft):
    """Makes every step verify `get_draft(tokens of the sequence)`."""
    if (proposer := engine.proposer) is None:
        return

    def propose_draft(slot, max_length, sequence_count):
        draft = get_draft(engine.scheduler.batch.get_tokens(slot).tolist())[:max_length]
        proposer.drafted_token_count += len(draft)
        return draft

    proposer.should_draft, proposer.propose_draft = lambda: bool(get_draft([])), propose_draft
