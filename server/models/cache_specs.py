"""What each layer of a model caches between forward passes. Imports no torch, so the scheduler can use it."""

import math
from dataclasses import dataclass

from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import MAX_UNCOMMITTED_TOKENS


@dataclass(frozen=True, slots=True)
class PagedCacheSpec:
    """A layer that caches tensors for each token.

    Full attention has keys and values, and latent attention one compressed tensor. With a `window`, a token
    reads only that many tokens, itself included, so older pages are freed.
    """

    tensor_shapes: tuple[tuple[int, int], ...]  # the head count and head size of each tensor
    window: int = 0  # 0: a token reads all tokens before it

    @property
    def page_element_count(self) -> int:
        return PAGE_TOKENS * sum(head_count * head_size for head_count, head_size in self.tensor_shapes)


@dataclass(frozen=True, slots=True)
class RecurrentCacheSpec:
    """A layer whose cache has a fixed size for each sequence: its latest inputs, and perhaps a state."""

    width: int  # of a token's input
    lookback: int  # how many earlier tokens' inputs a token reads
    state_shape: tuple[int, int, int] = (0, 0, 0)  # float32: heads, key size, value size
    holds_token_ids: bool = False  # the inputs are int32, not activations

    @property
    def history_shape(self) -> tuple[int, int]:
        return MAX_UNCOMMITTED_TOKENS + self.lookback, self.width

    def count_bytes(self, element_bytes: int) -> int:
        input_bytes = 4 if self.holds_token_ids else element_bytes
        return input_bytes * math.prod(self.history_shape) + 4 * math.prod(self.state_shape)
