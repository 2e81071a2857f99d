"""Random inputs for the kernels. The GPU's tests run the same ones."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from server.kernels.interface import (
    PAGE_TOKENS,
    AttentionConfig,
    AttentionMetadata,
    IndexerConfig,
    PenaltyMetadata,
    SamplingMetadata,
)


@dataclass(frozen=True)
class AttentionCase:
    config: AttentionConfig
    spans: list  # the start and end position of each sequence's chunk
    tile_tokens: int
    has_sinks: bool = False
    selection_width: int = 0  # each token reads at most this many random positions; 0: all
    reads_only: bool = False  # another layer stores the keys and values


ATTENTION_CASES = {
    "decode": AttentionCase(AttentionConfig(8, 2, 128, 0.09), [(300, 301), (0, 1), (15, 16), (16, 17)], 4),
    "one-long-sequence": AttentionCase(AttentionConfig(4, 1, 64, 0.125), [(1200, 1201)], 4),
    "odd-group-and-size": AttentionCase(AttentionConfig(6, 2, 24, 0.2), [(70, 71), (3, 12), (0, 5)], 4),
    "wide-group": AttentionCase(AttentionConfig(14, 2, 32, 0.2), [(0, 70), (40, 41), (100, 175)], 32),
    "no-groups": AttentionCase(AttentionConfig(2, 2, 80, 0.1), [(0, 150), (90, 230)], 32),
    "window": AttentionCase(AttentionConfig(4, 2, 16, 0.25, window=21), [(200, 201), (60, 71), (0, 3)], 4),
    "window-and-softcap": AttentionCase(AttentionConfig(2, 1, 256, 0.2, 20, softcap=3.0), [(50, 140)], 32),
    "sinks": AttentionCase(AttentionConfig(6, 2, 16, 0.25), [(150, 151), (0, 6)], 4, has_sinks=True),
    "chunked": AttentionCase(AttentionConfig(2, 1, 16, 0.25, 24, is_chunked=True), [(45, 80), (96, 97)], 32),
    "smaller-values": AttentionCase(AttentionConfig(4, 2, 48, 0.2, value_size=24), [(70, 71), (10, 19)], 4),
    "shared-cache": AttentionCase(
        AttentionConfig(2, 1, 16, 0.2, value_size=40), [(30, 35)], 4, reads_only=True
    ),
    "latent": AttentionCase(
        AttentionConfig(20, 1, 576, 0.05, value_size=512, is_latent=True), [(40, 41), (14, 17)], 4
    ),
    "latent-odd-sizes": AttentionCase(
        AttentionConfig(3, 1, 32, 0.2, value_size=24, is_latent=True), [(0, 40), (70, 71)], 32
    ),
    "selection": AttentionCase(AttentionConfig(6, 2, 16, 0.25), [(300, 301), (8, 13)], 4, selection_width=11),
}
# name: (config, head count, head size, spans)
INDEXER_CASES = {
    "around-the-budget": (IndexerConfig(4, 3, 512), 3, 24, [(0, 2), (10, 21), (299, 300)]),
    "ties": (IndexerConfig(2, 70, 512), 1, 16, [(200, 203)]),  # half of one head's scores are 0
    "long": (IndexerConfig(1, 100, 4096), 20, 32, [(1100, 1101)]),
}


def create_page_tables(spans, generator):
    """Returns the shuffled page tables, with 3 unused pages at the end, and each sequence's start index."""
    table_starts = list(itertools.accumulate([0, *(math.ceil(end / PAGE_TOKENS) for _, end in spans)]))
    return torch.randperm(table_starts[-1] + 3, generator=generator).tolist(), table_starts[:-1]


def create_attention_metadata(kernels, spans, page_tables, table_starts, tile_tokens, device, has_tiles=True):
    positions, cache_indices, tiles = [], [], []
    for (start, end), table_start in zip(spans, table_starts, strict=True):
        for first in range(start, end, tile_tokens) if has_tiles else ():
            tiles.append((len(positions) + first - start, min(tile_tokens, end - first), table_start))
        positions += range(start, end)
        cache_indices += [
            page_tables[table_start + position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for position in range(start, end)
        ]
    arrays = positions, cache_indices, [*tiles, (0, 0, 0)], page_tables
    tensors = (torch.tensor(array, dtype=torch.int32, device=device) for array in arrays)
    return AttentionMetadata(tile_tokens, *map(kernels.to_backend_array, tensors))


def run_attention_case(kernels, case, dtype=torch.float32, device="cpu"):
    """Stores the tokens before each chunk, then returns the attention output of the chunks.

    Pages are shuffled, and unwritten cache entries are NaN.
    """
    config, convert = case.config, kernels.to_backend_array
    generator = torch.Generator().manual_seed(0)
    page_tables, table_starts = create_page_tables(case.spans, generator)
    sizes = [config.head_size] if config.is_latent else [config.head_size, config.value_size]
    shape = (len(page_tables) + 1, config.kv_head_count, PAGE_TOKENS)
    cache = tuple(
        convert(torch.full((*shape, size), torch.nan, dtype=dtype, device=device)) for size in sizes
    )
    sinks = convert((3 * torch.randn(config.head_count, generator=generator)).to(device))

    def create_selection(positions):
        selected = torch.full((len(positions), case.selection_width), -1, dtype=torch.int32)
        for row, position in zip(selected, positions, strict=True):
            row[: position + 1] = torch.randperm(position + 1, generator=generator)[: len(row)].sort().values
        return convert(selected.to(device))

    def run_kernel(spans, has_tiles):
        metadata = create_attention_metadata(
            kernels, spans, page_tables, table_starts, case.tile_tokens, device, has_tiles
        )
        positions = metadata.positions.tolist()
        shapes = [(config.head_count, config.head_size), *((config.kv_head_count, size) for size in sizes)]
        states = [
            convert(torch.randn(len(positions), *shape, generator=generator).to(device, dtype))
            for shape in shapes
        ]
        query, key, value = [*states[: 1 if has_tiles and case.reads_only else 3], None, None][:3]
        options = (
            sinks if case.has_sinks else None,
            create_selection(positions) if case.selection_width else None,
        )
        return torch.as_tensor(kernels.paged_attention(query, key, value, cache, config, metadata, *options))

    # With no tiles, merging the splits reads unwritten memory, which may hold NaN. That output is unused.
    with np.errstate(all="ignore"):
        run_kernel([(0, end if case.reads_only else start) for start, end in case.spans], has_tiles=False)
    for (start, _), table_start in zip(case.spans, table_starts, strict=True):
        freed_count = max(start - config.window + 1, 0) // PAGE_TOKENS if config.window else 0
        page_tables[table_start : table_start + freed_count] = page_tables[-1:] * freed_count  # stale entries
    return run_kernel(case.spans, has_tiles=True)


def run_indexer_case(kernels, case, dtype=torch.float32, device="cpu"):
    """Inputs are small integers, so that every backend computes exactly the same scores."""
    config, head_count, head_size, spans = case
    generator = torch.Generator().manual_seed(0)
    page_tables, table_starts = create_page_tables(spans, generator)
    metadata = create_attention_metadata(kernels, spans, page_tables, table_starts, 4, device)
    query, block_keys = (
        kernels.to_backend_array(
            torch.randint(-3, 4, (*shape, head_size), generator=generator).to(device, dtype)
        )
        for shape in [
            (len(metadata.positions), head_count),
            (len(page_tables) + 1, PAGE_TOKENS // config.block_tokens),
        ]
    )
    return torch.as_tensor(kernels.select_positions(query, block_keys, config, metadata))


def run_layer_kernels(kernels, dtype=torch.float32, device="cpu"):
    """The outputs of each function of `kernels.layers`, on sizes that are no power of two."""
    generator = torch.Generator().manual_seed(0)

    def make_random(*size):
        return kernels.to_backend_array((2 * torch.randn(size, generator=generator)).to(device, dtype))

    residual, weight = make_random(3, 200), make_random(200)
    results = [kernels.fused_add_rms_norm(residual, make_random(3, 200), weight, 0.01, 0.25), residual]
    results += [kernels.rms_norm(make_random(3, 200), norm_weight, 0.01) for norm_weight in (weight, None)]
    results += [
        activate(make_random(3, 2 * 1100)) for activate in (kernels.silu_and_mul, kernels.gelu_and_mul)
    ]
    config, norms = AttentionConfig(3, 2, 24, 1.0), make_random(2, 24)
    # Full, partial, with one table for both halves, and no rotation.
    for rotary_size, width, head_norms in [(24, 24, None), (8, 8, norms), (24, 12, None), (0, 0, norms)]:
        cos, sin = make_random(2, 3, width) / 4 if width else (None, None)
        projected = make_random(3, 7 * 24 + width)
        results += kernels.split_qkv_and_apply_rope(
            projected, cos, sin, rotary_size, config, head_norms, 0.01
        )
    return [torch.as_tensor(result) for result in results]


def make_sampling_metadata(allowed, temperature=1.0, top_p=1.0, min_p=0.0, threshold=-math.inf, device="cpu"):
    """`allowed` is boolean [rows, size]. Each other setting is one number, or one for each row."""
    rows, size = allowed.shape
    bits = np.pad(allowed.numpy(), [(0, 0), (0, -size % 32)], constant_values=True)
    masks = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.int32))
    keys = torch.randint(-(2**31), 2**31, (2, rows), generator=torch.Generator().manual_seed(1)).int()
    floats = [torch.as_tensor(item).float().expand(rows) for item in (temperature, top_p, min_p, threshold)]
    floats[2] = floats[2].log()
    floats.insert(1, floats[0].masked_fill((floats[0] == 0) | (torch.arange(rows) % 3 == 0), 1))
    tensors = masks.flip(0), torch.arange(rows).flip(0).int(), *keys, *floats
    return SamplingMetadata(
        *(item.to(device).clone(memory_format=torch.contiguous_format) for item in tensors)
    )


def make_sampling_case(size, device="cpu"):
    """Logits and settings with a row for each combination of options and density of the mask."""
    options = itertools.product([0, 0.6, 1.5], [0, 0.5, 0.9, 1], [0, 0.1], [-math.inf, 2], [0.02, 1])
    *settings, density = torch.tensor(list(options)).T
    generator = torch.Generator().manual_seed(size)
    # Rounded to bfloat16, as a model's logits are, which makes ties.
    logits = (3 * torch.randn(len(density), size, generator=generator)).bfloat16().float()
    allowed = torch.rand(logits.shape, generator=generator) < density[:, None]
    return logits.to(device), make_sampling_metadata(allowed, *settings, device=device)


def run_sampling(kernels, size, device="cpu"):
    return kernels.sample_tokens(*make_sampling_case(size, device)).cpu()


def run_top_k(kernels, size, device="cpu"):
    logits, metadata = make_sampling_case(size, device)
    rows = torch.arange(1, len(logits), 5, device=device)
    top_ks = torch.tensor([1, 2, 20, 50, size // 2, size - 1], device=device).repeat(len(rows))[: len(rows)]
    kernels.compute_top_k_thresholds(logits, metadata, rows, top_ks, size - 1)
    return metadata.top_k_thresholds.cpu()


def run_logprobs(kernels, size, device="cpu"):
    logits, metadata = make_sampling_case(size, device)
    logits += 1e-3 * torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)).to(
        device
    )  # no ties
    metadata.masks[:, 0] |= 1
    rows = torch.arange(0, len(logits), 7, device=device)
    tokens = torch.zeros(len(logits), dtype=torch.int32, device=device)
    results = kernels.compute_logprobs(logits, metadata.masks, metadata.mask_rows, tokens, rows, 5)
    results[1] = results[1].masked_fill(results[2].isinf(), -1)  # any token may stand beside -inf
    return [result.double().cpu() for result in results]


def run_penalties(kernels, size, device="cpu"):
    generator = torch.Generator().manual_seed(size)
    logits = 3 * torch.randn(7, size, generator=generator)
    counts = torch.randint(-20, 8, (3, size), generator=generator).clamp(min=0).int()
    biases = torch.randn(3, size, generator=generator).index_fill(1, torch.tensor([4]), -math.inf)
    draft_tokens, rows = [-2, 5, 5, 9, -2, -2, -2], [1, 2, 3, 4, 5, 6]
    integers = draft_tokens, rows, [2, 2, 2, 2, -1, 0], [-1, -1, -1, -1, 1, 2], [0, 1, 2, 3, 0, 0]
    floats = [1.3] * 4 + [1, 0.5], [0.5] * 4 + [0, -1], [0.25] * 4 + [0, 2]
    tensors = [
        counts,
        biases,
        *(torch.tensor(item).int() for item in integers),
        *(torch.tensor(item).float() for item in floats),
    ]
    logits = logits.to(device)
    kernels.apply_penalties(logits, PenaltyMetadata(*(tensor.to(device) for tensor in tensors)))
    return logits.cpu()


SAMPLING_KERNEL_RUNNERS = [run_sampling, run_top_k, run_logprobs, run_penalties]
