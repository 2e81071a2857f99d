"""The context length that a model's position embeddings support."""

import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any

_DEFAULT_MAX_CONTEXT = 2048


def get_max_context(config: Any) -> int:
    """YaRN extends the context: users enable it in config.json without raising `max_position_embeddings`."""
    length = getattr(config, "max_position_embeddings", None) or _DEFAULT_MAX_CONTEXT
    scaled_lengths = [
        int(parameters.get("original_max_position_embeddings", length) * (parameters.get("factor") or 1))
        for parameters in _find_rope_parameters(config, "yarn")
    ]
    return max([length, *scaled_lengths])


def freeze_rotary_frequencies(model: Any) -> int:
    """Returns the context length up to which transformers would leave the frequencies unchanged.

    Past it, "dynamic" and "longrope" embeddings switch by the max position in the batch: one request would
    change the others, and the comparison would synchronise the host with the GPU.
    """
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if {"dynamic", "longrope"} & set(rope_type.values() if isinstance(rope_type, dict) else [rope_type]):
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)  # a decorator switches
    config = model.config.get_text_config()
    limits = [
        parameters["original_max_position_embeddings"]
        for parameters in _find_rope_parameters(config, "longrope")
    ]
    return min([get_max_context(config), *limits])


def _find_rope_parameters(config: Any, rope_type: str) -> Iterator[dict[str, Any]]:
    """`rope_parameters` is one set of parameters, or one set for each layer type."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope_parameters, *rope_parameters.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == rope_type:
            yield parameters
