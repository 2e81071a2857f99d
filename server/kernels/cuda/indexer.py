"""Selects the keys that each token reads in sparse attention.

Both kernels loop to a bound that they read on the device, so a CUDA graph's work follows the context length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.cuda.attention import get_block_size
from server.kernels.interface import AttentionMetadata, IndexerConfig

_MAX_SCORE_ROWS = 512  # tokens for each launch, which bounds the memory for scores
_TARGET_PROGRAM_COUNT = 512
_MAX_SPLITS = 64
_KEY_BLOCK = tl.constexpr(32)
_SCORE_BLOCK = tl.constexpr(1024)


def select_positions(
    query: Tensor, block_keys: Tensor, config: IndexerConfig, metadata: AttentionMetadata
) -> Tensor:
    (token_count, head_count, head_size), (page_count, page_blocks, _) = query.shape, block_keys.shape
    selected = query.new_full((token_count, config.selection_width), -1, dtype=torch.int32)
    row_count = min(token_count, _MAX_SCORE_ROWS)
    max_block_count = min(config.max_context // config.block_tokens, page_count * page_blocks)
    scores = query.new_empty((row_count, max_block_count), dtype=torch.float32)
    splits = min(_TARGET_PROGRAM_COUNT // row_count, _MAX_SPLITS)
    sizes = {"BLOCK_TOKENS": config.block_tokens, "SELECTED_BLOCK_COUNT": config.selected_block_count}
    for start in range(0, token_count, row_count):
        _score_blocks[(len(metadata.tiles), metadata.tile_tokens, splits)](
            query,
            block_keys,
            scores,
            metadata.positions,
            metadata.tiles,
            metadata.page_tables,
            start,
            row_count,
            max_block_count,
            PAGE_BLOCKS=page_blocks,
            HEAD_COUNT=head_count,
            HEAD_COUNT_BLOCK=get_block_size(head_count),
            HEAD_SIZE=head_size,
            HEAD_BLOCK=get_block_size(head_size),
            num_stages=2,
            **sizes,
        )
        _write_top_blocks[(min(row_count, token_count - start),)](
            scores,
            selected,
            metadata.positions,
            start,
            max_block_count,
            WIDTH=config.selection_width,
            **sizes,
        )
    return selected


@triton.jit(do_not_specialize=["start", "row_count", "score_stride"])
def _score_blocks(
    query: tl.tensor,
    block_keys: tl.tensor,
    scores: tl.tensor,  # of the `row_count` tokens from `start` on
    positions: tl.tensor,
    tiles: tl.tensor,
    page_tables: tl.tensor,
    start: tl.int32,
    row_count: tl.int32,
    score_stride: tl.int32,
    BLOCK_TOKENS: tl.constexpr,
    SELECTED_BLOCK_COUNT: tl.constexpr,
    PAGE_BLOCKS: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    HEAD_COUNT_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    tile = tiles + 3 * tl.program_id(0)
    token = (tl.load(tile) + tl.program_id(1)).to(tl.int64)
    if (tl.program_id(1) >= tl.load(tile + 1)) | (token < start) | (token >= start + row_count):
        return
    block_count = (tl.load(positions + token) + 1) // BLOCK_TOKENS
    if block_count <= SELECTED_BLOCK_COUNT:
        return
    page_table = page_tables + tl.load(tile + 2)
    heads, columns = tl.arange(0, HEAD_COUNT_BLOCK)[:, None], tl.arange(0, HEAD_BLOCK)[None, :]
    is_query = (heads < HEAD_COUNT) & (columns < HEAD_SIZE)
    queries = tl.load(query + (token * HEAD_COUNT + heads) * HEAD_SIZE + columns, mask=is_query, other=0.0)
    for first_block in range(tl.program_id(2) * _KEY_BLOCK, block_count, tl.num_programs(2) * _KEY_BLOCK):
        blocks = first_block + tl.arange(0, _KEY_BLOCK)
        is_block = blocks < block_count
        pages = tl.load(page_table + blocks // PAGE_BLOCKS, mask=is_block, other=0).to(tl.int64)
        offsets = (pages * PAGE_BLOCKS + blocks % PAGE_BLOCKS)[:, None] * HEAD_SIZE + columns
        keys = tl.load(block_keys + offsets, mask=is_block[:, None] & (columns < HEAD_SIZE), other=0.0)
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        block_scores = tl.sum(tl.where(products > 0, products, 0.0), 0)
        tl.store(scores + (token - start) * score_stride + blocks, block_scores, mask=is_block)


@triton.jit
def _load_score_bits(scores: tl.tensor, blocks: tl.tensor, scored_count: tl.tensor) -> tl.tensor:
    return tl.load(scores + blocks, mask=blocks < scored_count, other=0.0).to(tl.int32, bitcast=True)


@triton.jit
def _count_above(scores: tl.tensor, scored_count: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    counts = tl.zeros([_SCORE_BLOCK], tl.int32)
    for first_block in range(0, scored_count, _SCORE_BLOCK):
        bits = _load_score_bits(scores, first_block + tl.arange(0, _SCORE_BLOCK), scored_count)
        counts += (bits > threshold).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit(do_not_specialize=["start", "score_stride"])
def _write_top_blocks(
    scores: tl.tensor,
    selected: tl.tensor,
    positions: tl.tensor,
    start: tl.int32,
    score_stride: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SELECTED_BLOCK_COUNT: tl.constexpr,
) -> None:
    """Finds the lowest selected score bit by bit: non-negative floats have the order of their bits."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * score_stride
    selected += (start + row) * WIDTH
    end = tl.load(positions + start + row) + 1
    block_count = end // BLOCK_TOKENS
    # If all blocks are selected, none was scored, and they tie at 0.
    scored_count = tl.where(block_count > SELECTED_BLOCK_COUNT, block_count, 0)
    threshold, bit = tl.zeros([], tl.int32), tl.where(scored_count > 0, 1 << 30, 0)
    while bit > 0:
        is_reached = _count_above(scores, scored_count, threshold + (bit - 1)) >= SELECTED_BLOCK_COUNT
        threshold += tl.where(is_reached, bit, 0)
        bit //= 2

    tie_budget = SELECTED_BLOCK_COUNT - _count_above(scores, scored_count, threshold)
    written_count = tl.zeros([], tl.int32)
    for first_block in range(0, block_count + 1, _SCORE_BLOCK):
        blocks = first_block + tl.arange(0, _SCORE_BLOCK)
        bits = _load_score_bits(scores, blocks, scored_count)
        is_tie = (bits == threshold) & (blocks < block_count)
        is_selected = (bits > threshold) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= tie_budget))
        is_selected |= blocks == block_count
        indices = written_count + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        for offset in tl.static_range(BLOCK_TOKENS):
            block_positions = blocks * BLOCK_TOKENS + offset
            is_written = is_selected & (block_positions < end)
            tl.store(selected + indices * BLOCK_TOKENS + offset, block_positions, mask=is_written)
        tie_budget -= tl.sum(is_tie.to(tl.int32), 0)
        written_count += tl.sum(is_selected.to(tl.int32), 0)
