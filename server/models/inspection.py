"""Finds out how a transformers model attends, and rejects one that the paged path cannot reproduce.

No list of model names is involved: one forward pass with a stub attention function records each call's
shapes, mask and options. `isolation_check` then tests that tokens interact nowhere else.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from server.kernels.interface import AttentionConfig
from server.models.cache_specs import RecurrentCacheSpec
from server.models.context_length import freeze_rotary_frequencies
from server.models.interface import ModelSpec, UnsupportedModelError
from server.models.layers.attention import PagedAttention, extract_query_temperature
from server.models.layers.indexed_attention import extract_block_indexer
from server.models.layers.latent_attention import extract_latent_projections
from server.models.layers.recurrent_replacement import create_trial_batch, replace_recurrent_layers

_PROBE = "gramserve_probe"
_PROBE_TOKENS = [3, 4, 5]
_INDEXED_LAYER_TYPES = {"indexed_attention", "qwen_sparse_attention"}  # the second is transformers 5.17's
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", *_INDEXED_LAYER_TYPES}
_HYBRID_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "mlp", "moe"}


@dataclass(frozen=True, slots=True)
class Inspection:
    spec: ModelSpec
    attention_layers: list[PagedAttention]  # in the order of the calls to the attention function


@dataclass(frozen=True, slots=True)
class _CausalMask:
    """Replaces the mask tensor, because some models state only there that a layer has a window."""

    window: int = 0
    is_chunked: bool = False

    def __getitem__(self, index: object) -> Self:
        """Models slice the mask when they skip tokens whose logits are not requested."""
        return self


def inspect_model(model: Any) -> Inspection:
    """Also prepares the model's rotary embeddings, attention and recurrent modules for packed sequences."""
    try:
        recurrent_specs = replace_recurrent_layers(model)
        _check_config(model, is_hybrid=bool(recurrent_specs))
        max_context = freeze_rotary_frequencies(model)
        probe = _AttentionProbe(model, max_context)
        set_attention_implementation(model, _PROBE)
        logits = _run_probe(model, probe, recurrent_specs)
        if probe.layers:
            _check_position_origin(model, probe.first_key, recurrent_specs)
    except UnsupportedModelError:
        raise
    except Exception as error:  # whatever the model's code raises, it cannot run on the paged path
        raise UnsupportedModelError(f"a trial forward pass failed with {error!r}") from error
    # Other indexers may select all keys of a sequence as short as the probe's, and so leave no trace.
    indexed_count = sum(layer_type in _INDEXED_LAYER_TYPES for layer_type in _get_layer_types(model))
    if indexed_count > sum(layer.indexer is not None for layer in probe.layers):
        raise UnsupportedModelError("its attention has an indexer of an unknown kind")
    if not probe.layers and not recurrent_specs:
        raise UnsupportedModelError("it has no attention that uses transformers' attention interface")
    cache_specs = tuple(layer.cache_spec for layer in probe.layers if layer.writes_cache)
    spec = ModelSpec(cache_specs, logits.shape[-1], max_context, recurrent_specs=recurrent_specs)
    return Inspection(spec, probe.layers)


def set_attention_implementation(model: Any, name: str) -> None:
    model.config.get_text_config()._attn_implementation = model.config._attn_implementation = name


def _run_probe(
    model: Any, probe: object, recurrent_specs: tuple[RecurrentCacheSpec, ...], **inputs: Tensor
) -> Tensor:
    """Returns the logits. `probe.record_call` replaces the attention function."""
    token_ids = torch.tensor([_PROBE_TOKENS], device=model.device)
    recurrent_batch = create_trial_batch(recurrent_specs, [len(_PROBE_TOKENS)], model.dtype, model.device)
    output = model(
        input_ids=token_ids, use_cache=False, attention_probe=probe, recurrent_batch=recurrent_batch, **inputs
    )
    if sorted(recurrent_batch.used_cache_indices) != list(range(len(recurrent_specs))):
        raise UnsupportedModelError("it does not call each recurrent layer exactly once")
    return output.logits


def _check_position_origin(
    model: Any, expected_key: Tensor, recurrent_specs: tuple[RecurrentCacheSpec, ...]
) -> None:
    """Rejects a model whose default positions do not start at 0, such as RoBERTa. Stops at its first key."""

    class PositionsMatchError(Exception):
        pass

    def compare_key(module: nn.Module, query: Tensor, key: Tensor, *_: object, **__: object) -> None:
        if (key - expected_key).float().norm() > 1e-2 * expected_key.float().norm():
            raise UnsupportedModelError("its position_ids do not start at 0")
        raise PositionsMatchError

    position_ids = torch.arange(len(_PROBE_TOKENS), device=model.device)[None]
    with suppress(PositionsMatchError):
        _run_probe(
            model, SimpleNamespace(record_call=compare_key), recurrent_specs, position_ids=position_ids
        )


def _get_layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _check_config(model: Any, is_hybrid: bool) -> None:
    known_types = _LAYER_TYPES | _HYBRID_LAYER_TYPES if is_hybrid else _LAYER_TYPES
    if unknown_types := set(_get_layer_types(model)) - known_types:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(unknown_types))}")
    # The flag belongs to the class, so `layer_types` overrides it.
    if getattr(model, "_is_stateful", False) and not is_hybrid and not _get_layer_types(model):
        raise UnsupportedModelError("it has recurrent layers of an unknown kind")
    if not model._can_set_attn_implementation():
        raise UnsupportedModelError("its attention bypasses transformers' attention interface")


class _AttentionProbe:
    """Builds a `PagedAttention` for each call of the attention function."""

    def __init__(self, model: Any, max_context: int) -> None:
        self.layers: list[PagedAttention] = []
        dtype, device = model.dtype, model.device
        self._extracted_parts = {
            module: (
                extract_query_temperature(module),
                extract_latent_projections(module, dtype, device),
                extract_block_indexer(module, model, max_context),
            )
            for module in list(model.modules())
        }
        # By cache index. Holding the tensors keeps their addresses unique.
        self._cached_states: list[tuple[Tensor, Tensor, object]] = []

    @property
    def first_key(self) -> Tensor:
        return self._cached_states[0][0]

    def record_call(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **options: object,
    ) -> Tensor:
        """Returns zeros in the shape of the attention output."""
        temperature, latent, indexer = self._extracted_parts[module]
        known_names = {"position_ids", "logits_to_keep"}
        if indexer:  # `extract_block_indexer` has made placeholders of the mask and the indices
            mask, known_names = _CausalMask(), {*known_names, "indices"}
        if names := [name for name in options.keys() - known_names if isinstance(options[name], Tensor)]:
            raise UnsupportedModelError(f"its attention uses {', '.join(sorted(names))}")
        if not isinstance(mask, _CausalMask) or not getattr(module, "is_causal", True):
            raise UnsupportedModelError("its attention mask is not causal, sliding or chunked")
        _, head_count, token_count, query_size = query.shape
        _, kv_head_count, _, head_size = key.shape
        if {states.shape[:3] for states in (key, value)} != {(1, kv_head_count, len(_PROBE_TOKENS))}:
            raise UnsupportedModelError("its attention does not have one key and one value for each token")
        config = AttentionConfig(
            head_count,
            kv_head_count,
            head_size,
            scale=query_size**-0.5 if scaling is None else float(scaling),
            window=mask.window,
            softcap=float(softcap or 0),
            value_size=value.shape[3],
            is_chunked=mask.is_chunked,
            is_latent=latent is not None,
        )
        cache_count = len(self._cached_states)
        cache_index = self._assign_cache_index(key, value, mask)
        sinks = None if s_aux is None else s_aux.detach().float().reshape(head_count).clone()
        self.layers.append(
            PagedAttention(
                config, cache_index, cache_index == cache_count, sinks, temperature, latent, indexer
            )
        )
        output_size = latent.value_weight.shape[2] if latent else config.value_size
        return query.new_zeros((1, token_count, head_count, output_size))

    def _assign_cache_index(self, key: Tensor, value: Tensor, mask: _CausalMask) -> int:
        """Layers that pass the same keys and values, with the same mask, share a cache."""
        for index, (cached_key, cached_value, cached_mask) in enumerate(self._cached_states):
            if key.is_set_to(cached_key) and value.is_set_to(cached_value) and mask == cached_mask:
                return index
        self._cached_states.append((key, value, mask))
        return len(self._cached_states) - 1


def _probe_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    attention_probe: _AttentionProbe | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_probe is None:
        raise UnsupportedModelError("its layers do not pass keyword arguments to their attention")
    return attention_probe.record_call(module, query, key, value, attention_mask, **options), None


def _probe_mask(
    mask_function: Callable[..., Tensor],
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> _CausalMask | None:
    def is_visible(query_index: int, key_index: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query_index, key_index], device=device)))

    # transformers sets `use_vmap` when a model adds its own rule to the mask.
    if use_vmap or is_visible(0, 1):
        return None
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return _CausalMask(local_size, is_chunked=not is_visible(local_size, local_size - 1))
    return _CausalMask(local_size or 0)


AttentionInterface.register(_PROBE, _probe_attention)
AttentionMaskInterface.register(_PROBE, _probe_mask)
