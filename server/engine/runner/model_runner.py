"""Owns the KV cache's tensors and runs forward passes, from CUDA graphs where the device has them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from server.engine.device import Device
from server.engine.kv_cache.layout import CacheLayout
from server.engine.kv_cache.page_group import count_pages
from server.engine.runner.input_buffer import InputLayout, pack_inputs
from server.engine.scheduler.output import SchedulerOutput
from server.kernels.interface import PAGE_TOKENS, AttentionMetadata
from server.kernels.recurrent_interface import RecurrentMetadata
from server.models.interface import ForwardBatch, Model
from server.models.layers.recurrent_replacement import allocate_recurrent_cache


class ModelRunner:
    """Every forward pass reads the same input buffer and page tables, whose addresses graphs keep."""

    def __init__(self, model: Model, device: Device, cache_layout: CacheLayout) -> None:
        self.forward_pass_count = self.forward_token_count = 0
        self._model = model
        self._device = device
        windows, slot_count = cache_layout.windows, cache_layout.max_sequences
        self._layer_groups = [windows.index(spec.window) for spec in cache_layout.specs]
        self._pad_layout = partial(
            InputLayout.pad_to,
            group_count=len(windows),
            max_recurrent_chunks=slot_count if cache_layout.recurrent_specs else 0,
        )
        self._max_layout = self._pad_layout(cache_layout.max_step_tokens)
        create_zeros = partial(torch.zeros, dtype=torch.int32, device=device.torch)
        self._inputs = create_zeros(self._max_layout.size)
        self._pending_tokens = create_zeros(slot_count)
        self._graphs: dict[InputLayout, Callable[[], Tensor]] = {}  # smallest first

        # One more slot, and one more page in each group, take what padding tokens store.
        page_counts = [cache_layout.count_group_pages(window) for window in windows]
        table_width = count_pages(cache_layout.max_context)
        self._page_tables = [create_zeros((slot_count + 1) * table_width) for _ in windows]
        for page_table, padding_page in zip(self._page_tables, page_counts, strict=True):
            page_table[slot_count * table_width] = padding_page
        self._pack_inputs = partial(
            pack_inputs,
            table_width=table_width,
            padding_slot=slot_count,
            padding_cache_indices=[page_count * PAGE_TOKENS for page_count in page_counts],
        )
        self._caches = [
            tuple(
                device.kernels.to_backend_array(
                    torch.empty(
                        (page_counts[group] + 1, head_count, PAGE_TOKENS, head_size),
                        dtype=device.dtype,
                        device=device.torch,
                    )
                )
                for head_count, head_size in (() if model.spec.owns_cache else spec.tensor_shapes)
            )
            for spec, group in zip(cache_layout.specs, self._layer_groups, strict=True)
        ]
        state_count = max(cache_layout.state_count, 1)  # kernels need an address, even in a profile run
        self._recurrent_caches = [
            allocate_recurrent_cache(spec, state_count, device.dtype, device.torch, device.kernels)
            for spec in cache_layout.recurrent_specs
        ]

    def execute(self, output: SchedulerOutput) -> Tensor | None:
        """Starts the forward pass, if there is one. Its hidden states are valid until the next call."""
        for page_table, updates in zip(self._page_tables, output.page_table_updates, strict=True):
            if updates is not None:
                indices, pages = self._device.upload(updates)
                page_table.index_copy_(0, indices, pages.int())
        if not (token_count := len(output.token_ids)):
            return None
        self.forward_pass_count += 1
        self.forward_token_count += token_count
        for layout, replay_graph in self._graphs.items():
            if layout.token_count >= token_count:
                self._upload_inputs(output, layout)
                return replay_graph()
        layout = InputLayout.fit_exactly(output)
        self._upload_inputs(output, layout)
        return self._run_forward(layout, output.released_slots)

    def compute_logits(
        self, hidden_states: Tensor, rows: np.ndarray, masks: np.ndarray | None = None
    ) -> Tensor:
        """Float32 logits for `rows`, which ascend. Tokens that `masks` exclude may have any value."""
        if rows[-1] - rows[0] == len(rows) - 1:
            hidden_states = hidden_states[rows[0] : rows[-1] + 1]
        else:
            hidden_states = hidden_states.index_select(0, self._device.upload(rows))
        return self._model.compute_logits(hidden_states, masks).float().contiguous()

    def set_pending_tokens(self, slots: np.ndarray, tokens: Tensor) -> None:
        """Lets the next forward pass start from sampled tokens that the host has not read."""
        # A failed sample is negative. Its request is about to fail, so any valid id will do.
        self._pending_tokens.index_copy_(0, self._device.upload(slots), tokens.clamp(min=0))

    def profile_run(self) -> Tensor:
        """Runs the largest forward pass, on padding alone."""
        self._upload_inputs(None, self._max_layout)
        return self._run_forward(self._max_layout)

    def capture_graphs(self) -> None:
        sizes = {min(size, self._max_layout.token_count) for size in self._device.graph_sizes}
        # Largest first, so that the smaller graphs fit in its memory.
        for size in sorted(sizes, reverse=True):
            layout = self._pad_layout(size)
            self._upload_inputs(None, layout)
            self._graphs = {layout: self._device.capture(partial(self._run_forward, layout)), **self._graphs}

    def _upload_inputs(self, output: SchedulerOutput | None, layout: InputLayout) -> None:
        packed = self._device.stage(self._pack_inputs(output, layout))
        self._inputs[: len(packed)].copy_(packed, non_blocking=True)

    def _run_forward(self, layout: InputLayout, released_slots: Sequence[int] = ()) -> Tensor:
        inputs, convert = layout.split(self._inputs), self._device.kernels.to_backend_array
        token_ids = inputs.token_ids
        if self._device.overlap_scheduling:
            pending_tokens = self._pending_tokens.index_select(0, (-1 - token_ids).clamp(min=0))
            token_ids = torch.where(token_ids < 0, pending_tokens, token_ids)
        positions, tiles = convert(inputs.positions), convert(inputs.tiles)
        groups = [
            AttentionMetadata(
                layout.tile_tokens, positions, convert(cache_indices), tiles, convert(page_table)
            )
            for cache_indices, page_table in zip(inputs.cache_indices, self._page_tables, strict=True)
        ]
        attention = [groups[group] for group in self._layer_groups]
        recurrent = None
        if self._recurrent_caches:
            recurrent = RecurrentMetadata(convert(inputs.recurrent_chunks), convert(inputs.chunk_indices))
        return self._model.forward(
            ForwardBatch(
                token_ids,
                inputs.positions,
                inputs.sequence_starts,
                inputs.slots,
                inputs.output_indices,
                self._caches,
                attention,
                released_slots=released_slots,
                recurrent_caches=self._recurrent_caches,
                recurrent=recurrent,
            )
        )
