"""Qwen4's sparse attention: an indexer selects the blocks of consecutive tokens that each token reads."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from server.kernels.backends import KernelBackend
from server.kernels.interface import PAGE_TOKENS, Array, AttentionMetadata, IndexerConfig, LayerCache

_INDEXER_ATTRIBUTES = ("index_qk_proj", "q_layernorm", "k_layernorm", "token_budget", "compress_ratio")


class BlockIndexer:
    """Caches each token's index key, and the pooled key of each complete block.

    A block is pooled whenever its last token is computed, so a rejected draft needs no rollback.
    """

    def __init__(self, indexer: Any, rotary_embedding: nn.Module, max_context: int) -> None:
        block_tokens, size = indexer.compress_ratio, indexer.index_head_dim
        self._config = IndexerConfig(block_tokens, indexer.token_budget // block_tokens, max_context)
        # A page of the second tensor is viewed as [PAGE_TOKENS / block_tokens, size].
        self.cache_shapes = ((1, size), (1, size // block_tokens))
        self._indexer = indexer
        self._rotary_embedding = rotary_embedding
        self._apply_rope = vars(inspect.getmodule(type(indexer)))["apply_rotary_pos_emb"]

    def select_positions(
        self,
        hidden_states: Tensor,
        cos_sin: tuple[Tensor, Tensor],
        cache: LayerCache,
        metadata: AttentionMetadata,
        kernels: KernelBackend,
    ) -> Array:
        indexer, size = self._indexer, self._indexer.index_head_dim
        projected = indexer.index_qk_proj(hidden_states).unflatten(-1, (-1, size))
        query = self._rotate(indexer.q_layernorm(projected[:, :, :-1].contiguous()), cos_sin)
        token_keys, block_keys = (torch.as_tensor(tensor).view(len(tensor), -1, size) for tensor in cache)
        self._store_keys(projected[0, :, -1], token_keys.flatten(0, 1), block_keys.flatten(0, 1), metadata)
        convert = kernels.to_backend_array
        return kernels.select_positions(
            convert(query.contiguous()), convert(block_keys), self._config, metadata
        )

    def _store_keys(
        self, keys: Tensor, token_keys: Tensor, block_keys: Tensor, metadata: AttentionMetadata
    ) -> None:
        block_tokens, cache_indices = (
            self._config.block_tokens,
            torch.as_tensor(metadata.cache_indices).long(),
        )
        token_keys.index_copy_(0, cache_indices, keys)
        blocks, offsets = cache_indices // block_tokens, cache_indices % block_tokens
        pooled = token_keys.unflatten(0, (-1, block_tokens)).index_select(0, blocks).float().mean(1)
        block_starts = torch.as_tensor(metadata.positions) - offsets
        cos_sin = self._rotary_embedding(keys, block_starts.expand(3, 1, -1))  # the 3 axes of multimodal RoPE
        pooled = self._rotate(self._indexer.k_layernorm(pooled.to(keys.dtype))[None, :, None], cos_sin)
        # Shapes may not depend on data, so the tokens that end no block write to the padding page.
        blocks = blocks.masked_fill(offsets < block_tokens - 1, len(block_keys) - 1)
        block_keys.index_copy_(0, blocks, pooled[:, 0])

    def _rotate(self, states: Tensor, cos_sin: tuple[Tensor, Tensor]) -> Tensor:
        """From [1, tokens, heads, size] to [tokens, heads, size]."""
        return self._apply_rope(states, cos=cos_sin[0], sin=cos_sin[1], unsqueeze_dim=2)[0]


def extract_block_indexer(module: Any, model: Any, max_context: int) -> BlockIndexer | None:
    """Makes an attention module skip its indexer, and pass the indexer's inputs to the attention function."""
    indexer: Any = getattr(module, "indexer", None)
    if not all(hasattr(indexer, name) for name in _INDEXER_ATTRIBUTES):
        return None
    if PAGE_TOKENS % indexer.compress_ratio or indexer.index_head_dim % indexer.compress_ratio:
        return None
    # The module builds a mask from its indexer's result. This placeholder makes that cheap.
    placeholder = torch.zeros((1, 1, 1), dtype=torch.long, device=model.device)
    indexer.forward = lambda *_, **__: placeholder
    module.forward = partial(_forward_indexer_inputs, module.forward, placeholder)
    return BlockIndexer(indexer, model.get_decoder().rotary_emb, max_context)


def _forward_indexer_inputs(
    forward: Callable[..., Any],
    placeholder: Tensor,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: object = None,
    **options: object,
) -> Any:
    inputs = hidden_states, position_embeddings
    return forward(*inputs, attention_mask=placeholder, indexer_inputs=inputs, **options)
