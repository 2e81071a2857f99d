"""Causal attention over a paged KV cache."""

import torch
from torch import Tensor

from server.kernels.interface import PAGE_TOKENS, AttentionConfig, AttentionMetadata, LayerCache


def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: LayerCache,
    config: AttentionConfig,
    metadata: AttentionMetadata,
    sinks: Tensor | None = None,
    selected_positions: Tensor | None = None,
) -> Tensor:
    """Stores `key` and `value`, then computes attention. Tensors are [tokens, heads, head_size].

    All stores come first, so a sequence may read pages that another writes in the same forward pass.
    `key` is None if another layer has stored to `cache`. `value` is None then, and in latent attention.
    `sinks`, float32 [heads], are logits that add to the softmax denominator. `selected_positions`, from
    `select_positions`, restrict the keys of each token in a layer without a window.
    """
    pages, offsets = metadata.cache_indices // PAGE_TOKENS, metadata.cache_indices % PAGE_TOKENS
    for tensor_cache, states in zip(cache, (key, value), strict=False):
        if states is not None:
            tensor_cache[pages, :, offsets] = states
    key_cache, value_cache = cache[0], cache[-1][..., : config.value_size]

    grouped = query.unflatten(1, (config.kv_head_count, -1)).float()
    output = grouped.new_empty((*grouped.shape[:-1], config.value_size))
    for first_token, token_count, table_start in metadata.tiles[metadata.tiles[:, 1] > 0].tolist():
        tile = slice(first_token, first_token + token_count)
        positions = metadata.positions[tile, None]
        window_starts = _compute_window_starts(positions, config)
        key_positions = torch.arange(int(window_starts[0]), int(positions[-1]) + 1, device=query.device)
        key_pages = metadata.page_tables[table_start + key_positions // PAGE_TOKENS]
        indices = (key_pages, slice(None), key_positions % PAGE_TOKENS)
        scores = torch.einsum("qhgd,khd->hgqk", grouped[tile], key_cache[indices].float()) * config.scale
        if config.softcap:
            scores = torch.tanh(scores / config.softcap) * config.softcap
        is_visible = (window_starts <= key_positions) & (key_positions <= positions)
        if selected_positions is not None:
            is_visible &= torch.stack([torch.isin(key_positions, row) for row in selected_positions[tile]])
        scores = scores.masked_fill(~is_visible, -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, True) - sinks.view(config.kv_head_count, -1, 1, 1)).sigmoid()
        output[tile] = torch.einsum("hgqk,khd->qhgd", weights, value_cache[indices].float())
    return output.flatten(1, 2).to(query.dtype)


def _compute_window_starts(positions: Tensor, config: AttentionConfig) -> Tensor:
    if not config.window:
        return torch.zeros_like(positions)
    if config.is_chunked:
        return positions - positions % config.window
    return (positions - config.window + 1).clamp(min=0)
