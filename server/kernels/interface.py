"""The argument types that every kernel backend takes. Imports no torch, so the scheduler can use it."""

from dataclasses import dataclass
from typing import Any

# A torch tensor, or a numpy array for the numba kernels: converting at every call would take much of a small
# model's forward pass. `KernelBackend.to_backend_array` gives the right type. `torch.as_tensor` takes both.
Array = Any

PAGE_TOKENS = 16
NO_TOKEN = -1  # sampled for a row that allows no token, or allows a logit that is NaN or +inf

# One layer's paged tensors, such as its keys and values, each [pages, heads, PAGE_TOKENS, head_size].
# Unwritten entries may hold NaN. No sequence uses the last page, so a kernel may read past a page's end.
LayerCache = tuple[Array, ...]


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Locates the tokens of a forward pass in their sequences and in one cache group. Arrays are int32.

    A tile is a run of consecutive tokens of one sequence, and the unit of work of attention. Page table
    entries that lie wholly before a sliding window are stale, and must not be read.
    """

    tile_tokens: int  # the max token count of a tile; a power of two
    positions: Array  # [tokens]
    cache_indices: Array  # [tokens]: page * PAGE_TOKENS + offset in the page
    tiles: Array  # [tiles, 3]: first token, token count (0 for padding), start index in `page_tables`
    page_tables: Array  # the page tables of all sequences, concatenated


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    head_count: int
    kv_head_count: int
    head_size: int
    scale: float
    window: int = 0  # a token attends to this many tokens, itself included; 0: to all before it
    softcap: float = 0.0  # 0 is off
    value_size: int = 0  # the head size of values and of the output; 0: `head_size`
    is_chunked: bool = False  # the window does not slide, but starts at a multiple of `window`
    is_latent: bool = False  # only keys are cached, and a value is the first `value_size` elements of its key

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)


@dataclass(frozen=True, slots=True)
class IndexerConfig:
    """Sparse attention in which each token selects blocks of consecutive tokens by their pooled keys."""

    block_tokens: int  # divides PAGE_TOKENS
    selected_block_count: int
    max_context: int

    @property
    def selection_width(self) -> int:
        """The max number of selected positions: whole blocks, and the incomplete block after them."""
        return (self.selected_block_count + 1) * self.block_tokens - 1


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample each row of logits. All fields are torch tensors."""

    masks: Array  # int32 [masks, words]: token t is bit t % 32 of word t // 32
    mask_rows: Array  # int32 [rows]: each row's index into `masks`
    first_keys: Array  # int32 [rows]: with `second_keys`, 64 random bits that determine the row's noise
    second_keys: Array
    temperatures: Array  # float32 [rows]; 0 is greedy
    truncation_temperatures: Array  # float32 [rows]: at which top-p and min-p apply; positive
    top_ps: Array  # float32 [rows]
    log_min_ps: Array  # float32 [rows]; -inf is off
    top_k_thresholds: Array  # float32 [rows]: lower logits count as masked


@dataclass(frozen=True, slots=True)
class PenaltyMetadata:
    """The penalties and logit bias of some rows of logits. All fields are torch tensors."""

    token_counts: Array  # int32 [slots, vocabulary]: twice the count in the output, plus 1 if in the prompt
    biases: Array  # float32 [slots, vocabulary]
    draft_tokens: Array  # int32, for every row of logits: the draft token that the row verifies
    rows: Array  # int32 [adjusted rows], as are the next three
    count_rows: Array  # into `token_counts`, or -1 without penalties
    bias_rows: Array  # into `biases`, or -1 without a bias
    draft_offsets: Array  # how many of the preceding rows' draft tokens count as output
    repetition_penalties: Array  # float32 [adjusted rows], as are the next two
    presence_penalties: Array
    frequency_penalties: Array
