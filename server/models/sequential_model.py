"""The slow path: runs any causal language model on transformers' own cache, one sequence at a time."""

import inspect
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from server.kernels.interface import Array
from server.models.cache_specs import PagedCacheSpec
from server.models.context_length import get_max_context
from server.models.interface import ForwardBatch, ModelSpec

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_PROBE_LENGTH = 40


@dataclass(slots=True)
class _SequenceCache:
    tokens: list[int] = field(default_factory=list)
    cached_count: int = 0  # leading `tokens` that `arguments` holds
    arguments: dict[str, Any] = field(default_factory=dict)


class SequentialModel:
    """Its hidden states are the logits, since a model's code may do anything after its output head."""

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._has_logits_to_keep = "logits_to_keep" in parameters
        self._cache_argument = next(
            (name for name in _CACHE_ARGUMENTS if name in parameters), "past_key_values"
        )
        self._caches: dict[int, _SequenceCache] = {}
        config = model.config.get_text_config()
        max_context = get_max_context(config)
        # The longest chunk that can continue from the cache. Many recurrent layers handle only one token.
        self._max_continuation = math.inf
        probe = _SequenceCache([3 + 7 * index % 23 for index in range(min(_PROBE_LENGTH, max_context))])
        expected = self._run_model(probe, 1)
        for self._max_continuation, last_length in ((math.inf, len(probe.tokens) // 3), (1, 1), (0, 0)):
            if not last_length or self._continues_correctly(probe.tokens, last_length, expected):
                break
        elements_per_token = _count_elements(probe.arguments, set()) // len(probe.tokens) + 1
        cache_specs = (PagedCacheSpec(((1, elements_per_token),)),)
        self.spec = ModelSpec(cache_specs, expected.shape[1], max_context, owns_cache=True)

    def forward(self, batch: ForwardBatch) -> Tensor:
        for slot in batch.released_slots:
            self._caches.pop(slot, None)
        token_ids, positions, indices = (
            batch.token_ids.tolist(),
            batch.positions.tolist(),
            batch.output_indices,
        )
        logits = torch.zeros((len(indices), self.spec.vocabulary_size), device=indices.device)
        for slot, (start, end) in zip(
            batch.slots.tolist(), pairwise(batch.sequence_starts.tolist()), strict=True
        ):
            if start == end:
                continue
            cache = self._caches.setdefault(slot, _SequenceCache())
            if cache.cached_count > positions[start]:  # the engine replaced a token, or discarded its logits
                cache.cached_count = 0
            cache.tokens[positions[start] :] = token_ids[start:end]
            is_output = (start <= indices) & (indices < end)
            if len(offsets := indices[is_output] - end):
                logits[is_output] = self._run_model(cache, -int(offsets.min()))[offsets.long()]
            elif self._max_continuation > 1:  # otherwise the whole prompt runs with its last chunk
                self._run_model(cache, 1)
        return logits

    def compute_logits(self, hidden_states: Tensor, masks: Array | None = None) -> Tensor:
        return hidden_states

    def _run_model(self, cache: _SequenceCache, logit_count: int) -> Tensor:
        """Returns the logits of the last `logit_count` tokens."""
        if not cache.cached_count or len(cache.tokens) - cache.cached_count > self._max_continuation:
            cache.cached_count, cache.arguments = 0, {}
        input_ids = torch.tensor([cache.tokens[cache.cached_count :]], device=self._model.device)
        options = {"logits_to_keep": logit_count} if self._has_logits_to_keep else {}
        output = self._model(input_ids=input_ids, use_cache=True, **cache.arguments, **options)
        returned = next((output[name] for name in output if name in _CACHE_ARGUMENTS), None)
        cache.arguments = {} if returned is None else {self._cache_argument: returned}
        cache.cached_count = len(cache.tokens) if cache.arguments else 0
        return output.logits[0, -logit_count:].float()

    def _continues_correctly(self, tokens: list[int], last_length: int, expected: Tensor) -> bool:
        cache = _SequenceCache(tokens[:-last_length])
        try:
            self._run_model(cache, 1)
            cache.tokens = tokens
            error = (self._run_model(cache, 1) - expected).norm() / expected.norm()
        except Exception:  # whatever the model's code raises, it cannot continue in this way
            return False
        return bool(error < (1e-4 if self._model.dtype == torch.float32 else 5e-2))


def _count_elements(value: object, visited: set[int]) -> int:
    """Of all tensors in a cache object."""
    if id(value) in visited or isinstance(value, type | torch.nn.Module):
        return 0
    visited.add(id(value))
    if isinstance(value, Tensor):
        return value.numel()
    children = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sum(
        _count_elements(child, visited) for child in (value.values() if isinstance(value, dict) else children)
    )
