"""Checks at start-up that the sequences of a packed batch do not affect each other."""

from functools import partial

import torch
from torch import Tensor

from server.kernels.backends import KernelBackend
from server.kernels.interface import PAGE_TOKENS, AttentionMetadata
from server.models.interface import ForwardBatch, Model, UnsupportedModelError
from server.models.layers.recurrent_replacement import create_trial_batch

# The first and last are equal, but differ in their neighbours and their offset in the batch.
_SEQUENCES = ([3, 4], [5, 6, 7], [3, 4])
_TILE_TOKENS = 4  # as in a decode step, so that no other kernel variant is compiled


def check_sequence_isolation(
    model: Model, kernels: KernelBackend, dtype: torch.dtype, device: torch.device
) -> None:
    """Raises `UnsupportedModelError` unless equal sequences get equal logits and equal cache contents.

    The caches show a model that rotates keys by their index in the batch, which one pass's logits do not.
    """
    batch = _build_batch(model, kernels, dtype, device)
    try:
        logits = model.compute_logits(model.forward(batch))
    except Exception as error:  # whatever the model's code raises, it cannot run on the paged path
        raise UnsupportedModelError(f"a forward pass on packed sequences failed with {error!r}") from error
    if logits.shape != (len(batch.output_indices), model.spec.vocabulary_size):
        raise UnsupportedModelError("its output head cannot run apart from its layers")
    pairs = [logits.chunk(2)]
    pairs += [torch.as_tensor(pages)[:3:2].unbind() for cache in batch.caches for pages in cache]
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    for first, last in pairs:
        if (first.float() - last.float()).norm() > tolerance * first.float().norm():
            raise UnsupportedModelError("it mixes tokens outside attention, or ignores position_ids")


def _build_batch(
    model: Model, kernels: KernelBackend, dtype: torch.dtype, device: torch.device
) -> ForwardBatch:
    """Sequence i has slot i and page i. The outputs are the tokens of the first and the last sequence."""
    to_tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    token_ids: list[int] = []
    positions: list[int] = []
    cache_indices: list[int] = []
    tiles = []
    for index, tokens in enumerate(_SEQUENCES):
        tiles.append((len(token_ids), len(tokens), index))
        token_ids += tokens
        positions += range(len(tokens))
        cache_indices += range(index * PAGE_TOKENS, index * PAGE_TOKENS + len(tokens))
    starts, slots = [*(tile[0] for tile in tiles), len(token_ids)], list(range(len(_SEQUENCES)))
    arrays = [
        kernels.to_backend_array(to_tensor(values)) for values in (positions, cache_indices, tiles, slots)
    ]

    def create_pages(head_count: int, head_size: int) -> Tensor:
        return torch.zeros(
            (len(_SEQUENCES) + 1, head_count, PAGE_TOKENS, head_size), dtype=dtype, device=device
        )

    caches = [
        tuple(kernels.to_backend_array(create_pages(*shape)) for shape in spec.tensor_shapes)
        for spec in model.spec.cache_specs
    ]
    recurrent_batch = create_trial_batch(
        model.spec.recurrent_specs, list(map(len, _SEQUENCES)), dtype, device, kernels
    )
    return ForwardBatch(
        token_ids=to_tensor(token_ids),
        positions=to_tensor(positions),
        sequence_starts=to_tensor(starts),
        slots=to_tensor(slots),
        output_indices=to_tensor([*range(starts[1]), *range(starts[-2], starts[-1])]),
        caches=caches,
        attention=[AttentionMetadata(_TILE_TOKENS, *arrays)] * len(caches),
        recurrent_caches=recurrent_batch.caches,
        recurrent=recurrent_batch.metadata,
    )
