"""Finds a model's recurrent modules by their attributes, and replaces those whose outputs ours reproduce."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn

from server.kernels.backends import KernelBackend, load_reference_backend
from server.kernels.recurrent_interface import RecurrentCache, RecurrentChunk, RecurrentMetadata
from server.models.cache_specs import RecurrentCacheSpec
from server.models.interface import UnsupportedModelError
from server.models.layers import recurrent
from server.models.layers.recurrent import RecurrentBatch, RecurrentLayer

_LAYER_CLASSES: list[type[RecurrentLayer]] = [
    recurrent.GatedDeltaNet,
    recurrent.InterleavedGatedDeltaNet,
    recurrent.UnmergedGatedDeltaNet,
    recurrent.Mamba2,
    recurrent.GatedShortConvolution,
    recurrent.NgramConvolution,
    recurrent.NgramEmbedding,
]
_TRIAL_TOKEN_COUNT = 12


def replace_recurrent_layers(model: Any) -> tuple[RecurrentCacheSpec, ...]:
    """The model then needs a `recurrent_batch` argument, with a cache for each of the returned specs."""
    specs: list[RecurrentCacheSpec] = []
    verified_classes = set()
    for parent in model.modules():
        for module in parent.children():
            if (layer_class := _match_layer_class(module)) is None:
                continue
            if type(module) not in verified_classes:
                _verify_layer(layer_class(module, 0), module, model.dtype, model.device)
                verified_classes.add(type(module))
            layer = layer_class(module, len(specs))
            setattr(module, layer.method_name, layer)
            specs.append(layer.spec)
            if isinstance(layer, recurrent.GatedShortConvolution):
                parent.register_forward_pre_hook(_pass_batch_as_seq_idx, with_kwargs=True)
    return tuple(specs)


def allocate_recurrent_cache(
    spec: RecurrentCacheSpec,
    state_count: int,
    dtype: torch.dtype,
    device: torch.device,
    kernels: KernelBackend,
) -> RecurrentCache:
    """Uninitialised, so a CPU commits its memory only as it is used."""
    history_dtype = torch.int32 if spec.holds_token_ids else dtype
    history = torch.empty((state_count, *spec.history_shape), dtype=history_dtype, device=device)
    states = torch.empty((state_count, *spec.state_shape), dtype=torch.float32, device=device)
    return RecurrentCache(kernels.to_backend_array(history), kernels.to_backend_array(states))


def create_trial_batch(
    specs: Sequence[RecurrentCacheSpec],
    lengths: list[int],
    dtype: torch.dtype,
    device: torch.device,
    kernels: KernelBackend | None = None,
) -> RecurrentBatch:
    """New sequences of `lengths` tokens, at most a page each, so equal layers can share a cache."""
    kernels = kernels or load_reference_backend()
    chunks = [
        RecurrentChunk(sum(lengths[:index]), 0, length, index, 0, index, 0)
        for index, length in enumerate(lengths)
    ]
    chunk_indices = [index for index, length in enumerate(lengths) for _ in range(length)]
    arrays = (torch.tensor(values, dtype=torch.int32, device=device) for values in (chunks, chunk_indices))
    caches = {
        spec: allocate_recurrent_cache(spec, len(lengths), dtype, device, kernels) for spec in set(specs)
    }
    metadata = RecurrentMetadata(*map(kernels.to_backend_array, arrays))
    return RecurrentBatch(kernels, [caches[spec] for spec in specs], metadata)


def _match_layer_class(module: nn.Module) -> type[RecurrentLayer] | None:
    for layer_class in _LAYER_CLASSES:
        if all(hasattr(module, name) for name in layer_class.required_attributes):
            return layer_class
    return None


def _verify_layer(layer: RecurrentLayer, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Equal attributes do not prove equal arithmetic, so this compares the outputs for one sequence."""
    samples = torch.randn(
        (1, _TRIAL_TOKEN_COUNT, layer.trial_width), generator=torch.Generator().manual_seed(0)
    )
    inputs = layer.create_trial_inputs(samples.to(device, dtype))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would warn that its fallback kernels make the model slow
    try:
        expected = getattr(module, layer.method_name)(inputs, None).float()
    finally:
        transformers.logging.set_verbosity(verbosity)
    batch = create_trial_batch([layer.spec], [_TRIAL_TOKEN_COUNT], dtype, device)
    error = (layer(inputs, recurrent_batch=batch).float() - expected).norm()
    if not error <= (1e-3 if dtype == torch.float32 else 5e-2) * expected.norm():
        raise UnsupportedModelError(f"its {type(module).__name__} differs from every known recurrent layer")


def _pass_batch_as_seq_idx(
    _: nn.Module, arguments: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """In transformers 5.17, `seq_idx` is the only keyword argument that reaches a short convolution."""
    return arguments, {**options, "seq_idx": options["recurrent_batch"]}
