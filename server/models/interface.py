"""What the engine requires of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from server.kernels.interface import Array, AttentionMetadata, LayerCache
from server.kernels.recurrent_interface import RecurrentCache, RecurrentMetadata
from server.models.cache_specs import PagedCacheSpec, RecurrentCacheSpec


class ModelError(Exception):
    """A model cannot be loaded or run. The message names the cause."""


class UnsupportedModelError(ModelError):
    """A model cannot run on packed sequences and a paged cache. The message gives the reason alone."""


@dataclass(frozen=True, slots=True)
class ModelSpec:
    cache_specs: tuple[PagedCacheSpec, ...]  # for each layer that has a paged cache
    vocabulary_size: int  # the width of the logits
    max_context: int
    # The model keeps its own cache, so pages only account for its memory. That rules out the prefix cache,
    # drafts, graphs and overlap scheduling.
    owns_cache: bool = False
    recurrent_specs: tuple[RecurrentCacheSpec, ...] = ()


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The tokens of several sequences, packed into one row. Index tensors are int32, on the model's device.

    In a CUDA graph the sizes are padded. Padding tokens follow `sequence_starts[-1]`, and padding sequences
    are empty.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    sequence_starts: Tensor  # [sequences + 1]: the index of each sequence's first token, then the token count
    slots: Tensor  # [sequences]: each sequence keeps its slot until it finishes
    output_indices: Tensor  # the tokens whose hidden states `forward` returns
    caches: list[LayerCache]  # this and the next are parallel to `ModelSpec.cache_specs`
    attention: list[AttentionMetadata]
    embeddings: Tensor | None = None  # [tokens, hidden_size]: replaces the lookup of `token_ids`
    released_slots: Sequence[int] = ()  # whose caches were freed since the last forward pass; not in a graph
    recurrent_caches: list[RecurrentCache] = field(default_factory=list)  # for `ModelSpec.recurrent_specs`
    recurrent: RecurrentMetadata | None = None


class Model(Protocol):
    spec: ModelSpec

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Returns the final hidden states, [outputs, hidden_size]. It must not wait for the GPU."""

    def compute_logits(self, hidden_states: Tensor, masks: Array | None = None) -> Tensor:
        """With a token bitmask for each row, the logits of masked tokens may have any value."""
