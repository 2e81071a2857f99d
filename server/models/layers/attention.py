"""What replaces the attention function of a transformers model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from server.kernels.backends import KernelBackend
from server.kernels.interface import AttentionConfig
from server.models.cache_specs import PagedCacheSpec
from server.models.interface import ForwardBatch
from server.models.layers.indexed_attention import BlockIndexer
from server.models.layers.latent_attention import LatentProjections


@dataclass(frozen=True, slots=True)
class QueryTemperature:
    """Llama 4's query scaling. Its module would use a token's index in the batch as the position."""

    interval: float
    scale: float

    def apply(self, query: Tensor, positions: Tensor) -> Tensor:
        factors = ((positions + 1) / self.interval).floor().log1p() * self.scale + 1
        return (query * factors[:, None, None]).to(query.dtype)


def extract_query_temperature(module: Any) -> QueryTemperature | None:
    """Disables the module's own query scaling, if it has any, and returns the replacement."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return None
    module.attn_temperature_tuning = False
    return QueryTemperature(module.floor_scale, module.attn_scale)


@dataclass(frozen=True, slots=True)
class PagedAttention:
    """One call of the attention function in a forward pass."""

    config: AttentionConfig
    cache_index: int  # into `ModelSpec.cache_specs`
    writes_cache: bool  # False if the layer reads an earlier layer's keys and values
    sinks: Tensor | None
    temperature: QueryTemperature | None
    latent: LatentProjections | None
    indexer: BlockIndexer | None

    @property
    def cache_spec(self) -> PagedCacheSpec:
        config = self.config
        sizes = [config.head_size] if config.is_latent else [config.head_size, config.value_size]
        shapes = tuple((config.kv_head_count, size) for size in sizes)
        return PagedCacheSpec(shapes + (self.indexer.cache_shapes if self.indexer else ()), config.window)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        indexer_inputs: Any,
        batch: ForwardBatch,
        kernels: KernelBackend,
    ) -> Tensor:
        """Tensors are [tokens, heads, head_size], with any strides."""
        cache, metadata = batch.caches[self.cache_index], batch.attention[self.cache_index]
        selected_positions = None
        if self.indexer:
            cache, indexer_cache = cache[:2], cache[2:]
            hidden_states, cos_sin = indexer_inputs
            selected_positions = self.indexer.select_positions(
                hidden_states, cos_sin, indexer_cache, metadata, kernels
            )
        if self.temperature:
            query = self.temperature.apply(query, batch.positions)
        if self.latent:
            query = self.latent.project_query(query)
        convert = kernels.to_backend_array
        output = kernels.paged_attention(
            convert(query.contiguous()),
            convert(key.contiguous()) if self.writes_cache else None,
            convert(value.contiguous()) if self.writes_cache and not self.latent else None,
            cache,
            self.config,
            metadata,
            None if self.sinks is None else convert(self.sinks),
            selected_positions,
        )
        output = torch.as_tensor(output)
        return self.latent.project_output(output) if self.latent else output
