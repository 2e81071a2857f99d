"""Causal attention over a paged cache: FlashAttention's online softmax (arXiv 2205.14135).

All sizes that kernels take are constants of the model. The batch decides only the grid, the size of
a tile and whether keys are split, so three variants, all compiled in warm-up, serve every pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.interface import PAGE_TOKENS, AttentionConfig, AttentionMetadata, LayerCache

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_TARGET_PROGRAM_COUNT = 512  # keys are split among programs until there are about this many
_MAX_SPLITS = 16
_MIN_DOT_SIZE = 16
_BLOCK_BYTES = 16384  # of keys, and twice that of queries: fits the shared memory of any recent GPU


def get_block_size(size: int) -> int:
    return max(triton.next_power_of_2(size), _MIN_DOT_SIZE)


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
    token_count, cached_keys, cached_values = len(query), cache[0], cache[-1]
    value_block = get_block_size(config.value_size)
    sizes = {"HEAD_SIZE": config.head_size, "KV_HEAD_COUNT": config.kv_head_count}
    value_sizes = {"VALUE_SIZE": config.value_size, "VALUE_BLOCK": value_block}
    if key is not None:
        _store_kv[(token_count, config.kv_head_count)](
            key,
            value,
            cached_keys,
            cached_values,
            metadata.cache_indices,
            HEAD_BLOCK=get_block_size(config.head_size),
            **sizes,
            **value_sizes,
        )

    # A latent key is read as a value and a remainder, because 512 + 64 would be padded to 1024.
    head_block = get_block_size(config.head_size - (config.value_size if config.is_latent else 0))
    block_rows = _BLOCK_BYTES // (max(head_block, value_block) * query.element_size())
    # A program takes several of the heads that share keys, so that it reads those keys once. It also takes
    # several tokens, unless each has selected its own keys.
    group = config.head_count // config.kv_head_count
    program_tokens = metadata.tile_tokens if selected_positions is None else 1
    rows = get_block_size(min(program_tokens * group, 2 * block_rows, 128))
    token_rows = group if selected_positions is None else triton.cdiv(group, rows) * rows
    token_programs = config.kv_head_count * triton.cdiv(group, rows)
    splits = min(_TARGET_PROGRAM_COUNT // (token_count * token_programs), _MAX_SPLITS) or 1

    output = parts = part_weights = query.new_empty((token_count, config.head_count, config.value_size))
    if splits > 1:
        part_weights = query.new_empty((token_count, config.head_count, splits), dtype=torch.float32)
        parts = part_weights.new_empty((*part_weights.shape, config.value_size))
    tile_programs = config.kv_head_count * triton.cdiv(metadata.tile_tokens * token_rows, rows)
    _paged_attention[(len(metadata.tiles), tile_programs, splits)](
        query,
        cached_keys,
        cached_values,
        parts,
        part_weights,
        metadata.positions,
        metadata.tiles,
        metadata.page_tables,
        sinks,
        selected_positions,
        SELECTION_WIDTH=0 if selected_positions is None else selected_positions.shape[1],
        SCALE=config.scale,
        SOFTCAP=config.softcap,
        WINDOW=config.window,
        IS_CHUNKED=config.is_chunked,
        IS_LATENT=config.is_latent,
        GROUP=group,
        TOKEN_ROWS=token_rows,
        ROWS=rows,
        KEY_BLOCK=get_block_size(min(block_rows, 64)),
        IS_SPLIT=splits > 1,
        HEAD_BLOCK=head_block,
        num_warps=8 if rows >= 128 or rows * value_block >= 16384 else 4,
        num_stages=2,
        **sizes,
        **value_sizes,
    )
    if splits > 1:
        _merge_splits[(token_count * config.head_count,)](
            parts, part_weights, output, splits, MAX_SPLITS=_MAX_SPLITS, **value_sizes
        )
    return output


@triton.jit
def _compute_cache_rows(
    page: tl.tensor, offset: tl.tensor, kv_head: tl.tensor, KV_HEAD_COUNT: tl.constexpr
) -> tl.tensor:
    # A layer's cache can hold more than 2**31 elements.
    return (page.to(tl.int64) * KV_HEAD_COUNT + kv_head) * _PAGE_TOKENS + offset


@triton.jit
def _copy_row(
    source: tl.tensor,
    source_row: tl.tensor,
    target: tl.tensor,
    target_row: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    row = tl.load(source + source_row * SIZE + columns, mask=columns < SIZE)
    tl.store(target + target_row * SIZE + columns, row, mask=columns < SIZE)


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    STRIDE: tl.constexpr,
    START: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """matrix[rows, START:END], padded with zeros to BLOCK columns."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(
        matrix + rows[:, None] * STRIDE + columns, mask=is_row[:, None] & (columns < END), other=0.0
    )


@triton.jit
def _compute_window_start(position: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    return position // WINDOW * WINDOW if IS_CHUNKED else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _store_kv(
    key: tl.tensor,
    value: tl.tensor | None,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    cache_indices: tl.tensor,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0), tl.program_id(1)
    cache_index = tl.load(cache_indices + token)
    source = token.to(tl.int64) * KV_HEAD_COUNT + kv_head
    target = _compute_cache_rows(
        cache_index // _PAGE_TOKENS, cache_index % _PAGE_TOKENS, kv_head, KV_HEAD_COUNT
    )
    _copy_row(key, source, cached_keys, target, HEAD_SIZE, HEAD_BLOCK)
    if value is not None:
        _copy_row(value, source, cached_values, target, VALUE_SIZE, VALUE_BLOCK)


@triton.jit
def _paged_attention(
    query: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    parts: tl.tensor,  # [tokens, heads, splits, VALUE_SIZE]: the output itself if there is one split
    part_weights: tl.tensor,  # [tokens, heads, splits]: the log of each part's softmax denominator
    positions: tl.tensor,
    tiles: tl.tensor,
    page_tables: tl.tensor,
    sinks: tl.tensor | None,
    selected_positions: tl.tensor | None,
    SELECTION_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    IS_LATENT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP: tl.constexpr,
    TOKEN_ROWS: tl.constexpr,  # GROUP, padded to a multiple of ROWS if a program must have one token
    ROWS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    # A row is one head of one token. The programs of a KV head divide the tile's rows.
    tile = tiles + 3 * tl.program_id(0)
    token_count = tl.load(tile + 1)
    kv_head, first_row = tl.program_id(1) % KV_HEAD_COUNT, tl.program_id(1) // KV_HEAD_COUNT * ROWS
    if first_row >= token_count * TOKEN_ROWS:
        return
    first_token, page_table = tl.load(tile), page_tables + tl.load(tile + 2)
    first_position = tl.load(positions + first_token)
    split, splits = tl.program_id(2), tl.num_programs(2)

    tile_rows = first_row + tl.arange(0, ROWS)
    row_token, row_head = tile_rows // TOKEN_ROWS, tile_rows % TOKEN_ROWS
    row_position = first_position + row_token
    is_row = (row_token < token_count) & (row_head < GROUP)
    row = ((first_token + row_token).to(tl.int64) * KV_HEAD_COUNT + kv_head) * GROUP + row_head
    KEY_START: tl.constexpr = VALUE_SIZE if IS_LATENT else 0
    VALUE_STRIDE: tl.constexpr = HEAD_SIZE if IS_LATENT else VALUE_SIZE
    queries = _load_rows(query, row, is_row, HEAD_SIZE, KEY_START, HEAD_SIZE, HEAD_BLOCK)
    if IS_LATENT:
        latent_queries = _load_rows(query, row, is_row, HEAD_SIZE, 0, VALUE_SIZE, VALUE_BLOCK)

    window_start, end = 0, first_position + token_count
    if WINDOW > 0:
        window_start = _compute_window_start(first_position, WINDOW, IS_CHUNKED)
    if selected_positions is not None:  # the loop runs over indices into the token's selection
        selection = (
            selected_positions + (first_token + first_row // TOKEN_ROWS).to(tl.int64) * SELECTION_WIDTH
        )
        end = tl.minimum(end, SELECTION_WIDTH)
    start = window_start // KEY_BLOCK * KEY_BLOCK
    split_size = tl.cdiv(end - start, splits * KEY_BLOCK) * KEY_BLOCK
    start += split * split_size
    end = tl.minimum(start + split_size, end)

    row_max = tl.full([ROWS], -1e30, tl.float32)  # finite, for a row that sees nothing in a block
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a sink is a key of the first split whose value is zero
        sink = tl.load(sinks + kv_head * GROUP + row_head, mask=is_row, other=0.0)
        row_max = tl.where(split == 0, tl.maximum(row_max, sink), row_max)
        row_sum += tl.where(split == 0, 1.0, 0.0)
    accumulator = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    for block_start in range(start, end, KEY_BLOCK):
        key_positions = block_start + tl.arange(0, KEY_BLOCK)
        is_key = key_positions < end
        if selected_positions is not None:
            key_positions = tl.load(selection + key_positions, mask=is_key, other=-1)
            is_key = key_positions >= 0
        if WINDOW > 0:
            is_key &= key_positions >= window_start
        page = tl.load(page_table + key_positions // _PAGE_TOKENS, mask=is_key, other=0)
        cache_rows = _compute_cache_rows(page, key_positions % _PAGE_TOKENS, kv_head, KV_HEAD_COUNT)
        keys = _load_rows(cached_keys, cache_rows, is_key, HEAD_SIZE, KEY_START, HEAD_SIZE, HEAD_BLOCK)
        values = _load_rows(cached_values, cache_rows, is_key, VALUE_STRIDE, 0, VALUE_SIZE, VALUE_BLOCK)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if IS_LATENT:
            scores = tl.dot(latent_queries, tl.trans(values), scores, input_precision="ieee")
        scores *= SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        is_visible = key_positions[None, :] <= row_position[:, None]
        if WINDOW > 0:
            is_visible &= (
                key_positions[None, :] >= _compute_window_start(row_position, WINDOW, IS_CHUNKED)[:, None]
            )
        if selected_positions is not None:
            is_visible &= is_key[None, :]
        scores = tl.where(is_visible, scores, float("-inf"))

        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_row_max[:, None]), tl.exp(row_max - new_row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        accumulator = tl.dot(
            weights.to(values.dtype), values, accumulator * decay[:, None], input_precision="ieee"
        )
        row_max = new_row_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    part, columns = row * splits + split, tl.arange(0, VALUE_BLOCK)[None, :]
    is_output = is_row[:, None] & (columns < VALUE_SIZE)
    tl.store(parts + part[:, None] * VALUE_SIZE + columns, accumulator / row_sum[:, None], mask=is_output)
    if IS_SPLIT:
        tl.store(part_weights + part, row_max + tl.log(row_sum), mask=is_row)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    part_weights: tl.tensor,
    output: tl.tensor,
    splits: tl.int32,
    MAX_SPLITS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, VALUE_BLOCK)
    is_part = tl.arange(0, MAX_SPLITS) < splits
    part = row * splits + tl.arange(0, MAX_SPLITS)
    log_weights = tl.load(part_weights + part, mask=is_part, other=float("-inf"))
    weights = tl.exp(log_weights - tl.max(log_weights, 0))
    in_parts = is_part[:, None] & (columns < VALUE_SIZE)[None, :]
    values = tl.load(parts + part[:, None] * VALUE_SIZE + columns[None, :], mask=in_parts, other=0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * VALUE_SIZE + columns, merged, mask=columns < VALUE_SIZE)
