"""The token bitmasks of one step, in one buffer that is uploaded in one copy."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from grammar_engine import Vocabulary
from server.engine.device import Device

# The masks that all rows without a grammar share come first in the buffer.
_ANY_TOKEN, _ANY_TOKEN_BUT_EOS, _SHARED_MASK_COUNT = 0, 1, 2


class TokenMasks(NamedTuple):
    bitmasks: Tensor  # on the host
    mask_rows: np.ndarray  # for each row of logits, its index into `bitmasks`

    @property
    def grammar_masks(self) -> np.ndarray:
        return self.bitmasks.numpy()[_SHARED_MASK_COUNT:]

    def gather(self) -> np.ndarray:
        """A mask for each row of logits."""
        return self.bitmasks.numpy()[self.mask_rows]


class MaskBuilder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer_tokens: Iterable[int],
        suppressed_tokens: Collection[int],
        device: Device,
    ) -> None:
        """Ids outside `tokenizer_tokens` only pad the logits, and are never allowed."""
        self._device = device
        is_allowed = np.zeros((_SHARED_MASK_COUNT, len(vocabulary.new_bitmask()) * 32), bool)
        is_allowed[:, [token for token in tokenizer_tokens if token < vocabulary.size]] = True
        is_allowed[:, list(suppressed_tokens)] = False
        is_allowed[_ANY_TOKEN, list(vocabulary.end_tokens)] = True
        is_allowed[_ANY_TOKEN_BUT_EOS, list(vocabulary.end_tokens)] = False
        self._shared_masks = np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32)
        self._suppressed_words = np.unique(np.array(list(suppressed_tokens), np.int64) // 32)

    def allocate(self, row_count: int, grammar_rows: np.ndarray) -> TokenMasks:
        """The caller fills `grammar_masks`, one for each of `grammar_rows`, and then calls `restrict`."""
        bitmasks = self._device.create_host_buffer(
            _SHARED_MASK_COUNT + len(grammar_rows), self._shared_masks.shape[1]
        )
        bitmasks.numpy()[:_SHARED_MASK_COUNT] = self._shared_masks
        mask_rows = np.full(row_count, _ANY_TOKEN)
        mask_rows[grammar_rows] = np.arange(_SHARED_MASK_COUNT, len(bitmasks))
        return TokenMasks(bitmasks, mask_rows)

    def restrict(self, masks: TokenMasks, rows_without_eos: np.ndarray) -> None:
        """Removes the suppressed tokens from all rows, and the EOS tokens from `rows_without_eos`."""
        if len(words := self._suppressed_words):
            masks.grammar_masks[:, words] &= self._shared_masks[_ANY_TOKEN, words]
        if len(rows_without_eos):
            mask_rows = masks.mask_rows[rows_without_eos]
            masks.bitmasks.numpy()[mask_rows[mask_rows != _ANY_TOKEN]] &= self._shared_masks[
                _ANY_TOKEN_BUT_EOS
            ]
            masks.mask_rows[rows_without_eos[mask_rows == _ANY_TOKEN]] = _ANY_TOKEN_BUT_EOS
