"""Rejects or ignores the request fields that the wire models do not declare.

Clients and proxies add their own fields, and most can be ignored. A field that would change the output, or a
misspelled `grammar`, must not be silently dropped from a successful request.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from server.errors import RequestError

_CONSTRAINTS = ("choice", "format", "schema", "text")
_CONSTRAINT_PREFIX = "guided_"
_OTHER_FEATURES = (
    # Those of other routes
    "chat_template_kwargs", "continue_final_message", "echo", "functions", "instructions", "logprobs",
    "previous_response_id", "reasoning", "reasoning_effort", "tools", "top_logprobs",
    # OpenAI
    "audio", "moderation", "suffix", "web_search_options",
    # llama.cpp
    "dry_multiplier", "dynatemp_range", "lora", "min_keep", "mirostat", "n_indent", "post_sampling_probs",
    "response_fields", "samplers", "t_max_predict_ms", "xtc_probability", "image_data", "input_extra",
    "input_prefix", "input_suffix", "reasoning_budget_end_tag", "reasoning_budget_end_tags",
    "reasoning_budget_message", "reasoning_budget_start_tag", "reasoning_control",
    # vLLM and SGLang
    "allowed_token_ids", "bad_words", "chat_template", "custom_logit_processor", "documents",
    "logits_processors", "lora_path", "prompt_embeds", "return_token_ids", "return_tokens_as_token_ids",
    "stop_regex", "truncate_prompt_tokens", "use_beam_search", "custom_params", "ec_transfer_params",
    "input_embeds", "input_ids", "kv_transfer_params", "logprob_token_ids", "min_new_tokens",
    "repetition_detection", "return_hidden_states", "return_logprob", "return_prompt_text",
    "return_prompt_token_ids", "return_routed_experts", "session_params", "token_ids_logprob",
    "top_logprobs_num", "vllm_xargs", "watermark", "watermarking",
    # Others
    "max_new_tokens", "stop_sequences", "system", "top_a",
    # Wrappers whose contents belong at the top level
    "extra_body", "extra_params", "options", "sampling_params",
)  # fmt: skip

# Maps each field to its no-op values, which clients send when they always include the field.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OTHER_FEATURES, (False, "", [], {})),
    **dict.fromkeys(_CONSTRAINTS, (False, "", [])),  # {} is a schema
    # For these, false and 0 also change the output.
    **dict.fromkeys(("add_special_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("enable_thinking", "max_thinking_tokens", "thinking", "thinking_token_budget"), ()),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), (-1,)),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parse_special": (True,),
    "reasoning_format": ("auto", "deepseek"),
    "separate_reasoning": (True,),
    "skip_special_tokens": (True,),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
}

# No-op fields whose names are close enough to a supported field to look like a misspelling.
_IGNORED_FIELDS = ("include", "max_tool_calls", "prompt_cache_retention", "return_tokens", "stream_reasoning")


def check_extra_fields(
    extras: Mapping[str, Any], supported: Collection[str], unsupported_here: Collection[str]
) -> None:
    unsupported = [
        name
        for name, value in extras.items()
        if _changes_output(name, value) or (value and name in unsupported_here)
    ]
    if unsupported:
        message = f"Not supported: {', '.join(f'`{name}`' for name in unsupported)}."
        if any(name in _CONSTRAINTS or name.startswith(_CONSTRAINT_PREFIX) for name in unsupported):
            message += " Constrain the output with `response_format` or `grammar`."
        raise RequestError(message, unsupported[0], "unsupported_parameter")
    for name in extras:
        is_known = name in _UNSUPPORTED or name in _IGNORED_FIELDS
        if not is_known and (suggestion := _find_similar_field(name[:64], tuple(supported))):
            raise RequestError(
                f"Unknown field `{name}`. Did you mean `{suggestion}`?", name, "unknown_parameter"
            )


def _changes_output(name: str, value: Any) -> bool:
    if name == "adaptive_target":  # any negative value disables this sampler
        return not (isinstance(value, int | float) and value < 0)
    return value not in _UNSUPPORTED[name] if name in _UNSUPPORTED else name.startswith(_CONSTRAINT_PREFIX)


@lru_cache(maxsize=1024)
def _find_similar_field(name: str, supported: tuple[str, ...]) -> str | None:
    return next(iter(get_close_matches(name.lower(), supported, n=1, cutoff=0.82)), None)
