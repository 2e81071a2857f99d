"""Builds transformers' model with its matrices deferred: in their stored dtype, and not yet read."""

import re
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedModel,
)

from server.models.weight_files import WeightLoader, find_safetensors_files

# Parts of a weight's name that mark it as unused in text generation: encoders, draft heads, stored constants.
_UNUSED_WEIGHT_PARTS = {
    *("visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector", "mtp"),
    *("inv_freq", "masked_bias"),
}
_RANDOM_PERIOD = 1_000_003  # prime, so that the rows of a random matrix differ
_DEFAULT_INITIALIZER_RANGE = 0.02


def load_pretrained_module(name: str, revision: str | None, config: Any, loader: WeightLoader) -> Any:
    """transformers renames, converts and ties the weights."""
    skeleton = _build_skeleton(config, loader.dtype)
    source: dict[str, Any] = {"pretrained_model_name_or_path": name, "revision": revision}
    if paths := find_safetensors_files(name, revision):  # transformers reads other formats whole
        state_dict = {key: tensor for path in paths for key, tensor in loader.map_file(path).items()}
        source = {"pretrained_model_name_or_path": None, "state_dict": state_dict}

    def release_sources(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """A conversion, such as stacking the experts, reads its sources and allocates on the host."""
        if parameter.dim() > 1 and not parameter.is_meta and not loader.is_mapped(parameter):
            parameter.data = parameter.data.to(loader.device)
            loader.release_pages()

    with nn.modules.module.register_module_parameter_registration_hook(release_sources):
        module, report = type(skeleton).from_pretrained(
            **source,
            config=skeleton.config,
            generation_config=GenerationConfig(),
            dtype=loader.dtype,
            use_kernels=False,  # they would be downloaded from the hub
            output_loading_info=True,
        )
    _remove_encoders(module)
    # transformers fills missing weights with random numbers.
    if missing := sorted(module.state_dict().keys() & report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}.")
    if ignored := sorted(key for key in report["unexpected_keys"] if not _is_unused(key, config)):
        raise ValueError(
            f"its files have {len(ignored)} weights that {type(module).__name__} would ignore, such as "
            f"{ignored[0]}. It may be quantised in a format that is not supported."
        )
    return module


def create_random_module(config: Any, loader: WeightLoader) -> Any:
    """Matrices are bfloat16, as in most checkpoints, and repeat one block of random numbers."""
    torch.manual_seed(0)
    module = _build_skeleton(config, loader.dtype)
    _remove_encoders(module)
    deviation = getattr(config.get_text_config(), "initializer_range", None) or _DEFAULT_INITIALIZER_RANGE
    block = (deviation * torch.randn(2 * _RANDOM_PERIOD, device=loader.device)).bfloat16()

    def create_parameter(template: Tensor) -> nn.Parameter:
        if template.dim() < 2 or template.dtype != loader.dtype:
            return nn.Parameter(torch.zeros_like(template, device=loader.device), requires_grad=False)
        parameter = nn.Parameter(block.new_empty(template.shape), requires_grad=False)
        start = int(torch.randint(_RANDOM_PERIOD, ()))
        for part in parameter.view(-1).split(_RANDOM_PERIOD):
            part.copy_(block[start : start + len(part)])
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        return parameter

    parameters = {template: create_parameter(template) for template in module.parameters()}
    for submodule in module.modules():
        submodule._is_hf_initialized = False
        for name, template in list(submodule.named_parameters(recurse=False)):
            setattr(submodule, name, parameters[template])
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            setattr(submodule, name, torch.zeros_like(buffer, device=loader.device))
    module.initialize_weights()
    return module


def _build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """The model on the meta device."""
    auto_class: Any = AutoModelForImageTextToText if _is_multimodal(config) else AutoModelForCausalLM
    with torch.device("meta"):
        return auto_class.from_config(deepcopy(config), dtype=dtype, trust_remote_code=False)


def _is_multimodal(config: Any) -> bool:
    is_composite = config.get_text_config() is not config and not config.is_encoder_decoder
    return is_composite and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _remove_encoders(model: Any) -> None:
    """Removes the vision and audio towers: the submodels that neither contain the decoder nor are in it."""
    if not _is_multimodal(model.config):
        return
    decoder = model.get_decoder()
    ancestors = [
        module for module in model.modules() if module is not decoder and decoder in module.modules()
    ]
    for parent in ancestors:
        for name, child in parent.named_children():
            if isinstance(child, PreTrainedModel) and decoder not in child.modules():
                setattr(parent, name, None)


def _is_unused(key: str, config: Any) -> bool:
    text_config = config.get_text_config()
    if layer := re.search(r"(?:^|\.)layers\.(\d+)\.", key):
        # Multi-token prediction layers are numbered after the model's own.
        if int(layer[1]) >= getattr(text_config, "num_hidden_layers", float("inf")):
            return True
    elif key.endswith("lm_head.weight"):
        return any(getattr(source, "tie_word_embeddings", False) for source in (config, text_config))
    return not _UNUSED_WEIGHT_PARTS.isdisjoint(key.split("."))
