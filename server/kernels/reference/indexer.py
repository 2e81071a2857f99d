"""Selects the keys that each token reads in sparse attention."""

import torch
from torch import Tensor

from server.kernels.interface import PAGE_TOKENS, AttentionMetadata, IndexerConfig


def select_positions(
    query: Tensor, block_keys: Tensor, config: IndexerConfig, metadata: AttentionMetadata
) -> Tensor:
    """Returns int32 [tokens, selection_width]: ascending positions, then -1 as padding.

    `query` is [tokens, heads, size], and `block_keys` [pages, blocks in a page, size]. A block's score is the
    sum over heads of relu(query . key). A token selects the complete blocks up to its position that score
    highest, the earlier one in a tie, and its own block if that is incomplete.
    """
    device, block_tokens = query.device, config.block_tokens
    selected = torch.full((len(query), config.selection_width), -1, dtype=torch.int32, device=device)
    for first_token, token_count, table_start in metadata.tiles.tolist():
        for token in range(first_token, first_token + token_count):
            end = int(metadata.positions[token]) + 1
            starts = torch.arange(end // block_tokens, device=device) * block_tokens
            pages = metadata.page_tables[table_start + starts // PAGE_TOKENS]
            keys = block_keys[pages, starts % PAGE_TOKENS // block_tokens]
            scores = (keys.float() @ query[token].float().T).relu().sum(1)
            blocks = scores.argsort(descending=True, stable=True)[: config.selected_block_count]
            is_selected = torch.zeros(len(starts) + 1, dtype=torch.bool, device=device)
            is_selected[blocks] = is_selected[-1] = True
            positions = is_selected.repeat_interleave(block_tokens)[:end].nonzero()[:, 0]
            selected[token, : len(positions)] = positions
    return selected
