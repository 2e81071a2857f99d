"""Multi-head latent attention on its compressed cache (DeepSeek-V2, arXiv 2405.04434).

Each head's key and value are linear in one latent vector. So the key projection can be applied to the query,
and the value projection to the output, and all heads attend to the latent vector itself.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class LatentProjections:
    key_weight: Tensor  # [heads, non-rotary head size, rank]
    value_weight: Tensor  # [heads, rank, value size]

    def project_query(self, query: Tensor) -> Tensor:
        """From [tokens, heads, non-rotary size + rotary size] to [tokens, heads, rank + rotary size]."""
        size = self.key_weight.shape[1]
        projected = torch.bmm(query[..., :size].transpose(0, 1), self.key_weight).transpose(0, 1)
        return torch.cat([projected, query[..., size:]], -1)

    def project_output(self, output: Tensor) -> Tensor:
        return torch.bmm(output.transpose(0, 1), self.value_weight).transpose(0, 1).contiguous()


def extract_latent_projections(
    module: Any, dtype: torch.dtype, device: torch.device
) -> LatentProjections | None:
    """Makes a latent attention module pass its compressed keys to the attention function.

    The weights come from expanding an identity matrix, which works for any implementation of `kv_b_proj`.
    Returns None, and changes nothing, unless the module's `expand_kv` is such a linear map.
    """
    if not all(
        hasattr(module, name) for name in ("expand_kv", "kv_b_proj", "kv_lora_rank", "qk_rope_head_dim")
    ):
        return None
    rank, rotary_size = module.kv_lora_rank, module.qk_rope_head_dim
    sample = torch.arange(rank + rotary_size, device=device).cos().to(dtype)  # one more row, to test the map
    latents = torch.cat([torch.eye(rank, dtype=dtype, device=device), sample[None, :rank]])
    keys, values = module.expand_kv(latents[None, None], sample[rank:].expand(1, 1, rank + 1, rotary_size))
    key_size = keys.shape[-1] - rotary_size
    projections = LatentProjections(
        keys[0, :, :rank, :key_size].transpose(1, 2).contiguous(), values[0, :, :rank].contiguous()
    )
    expected = torch.cat([keys[0, :, rank], values[0, :, rank]], -1).float()
    parts = [
        projections.key_weight @ sample[:rank],
        sample[rank:].expand(len(expected), -1),
        sample[:rank] @ projections.value_weight,
    ]
    if (torch.cat(parts, -1) - expected).norm() > (
        1e-4 if dtype == torch.float32 else 3e-2
    ) * expected.norm():
        return None
    module.expand_kv, module.kv_b_proj = _join_latent_key, None
    return projections


def _join_latent_key(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary_key], -1), latent
