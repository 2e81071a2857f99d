"""Packs a step into one int32 buffer, so that a forward pass needs one upload and a graph one address."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from server.engine.device import align_size
from server.engine.ragged import expand_ranges, get_starts
from server.engine.scheduler.output import SchedulerOutput
from server.kernels.interface import Array
from server.kernels.recurrent_interface import CHUNK_FIELD_COUNT

# Short tiles waste little on sequences that decode, and long ones read a prompt's keys less often.
_SHORT_TILE_TOKENS, _LONG_TILE_TOKENS = 4, 32
_MAX_TOKENS_WITH_SHORT_TILES = 256


class InputSections(NamedTuple):
    token_ids: Array
    positions: Array
    sequence_starts: Array
    slots: Array
    output_indices: Array
    tiles: Array
    recurrent_chunks: Array  # this and the next are empty without recurrent layers
    chunk_indices: Array
    cache_indices: list[Array]  # by cache group


@dataclass(frozen=True)
class InputLayout:
    """The sizes of a forward pass, padding included."""

    token_count: int
    sequence_count: int
    output_count: int
    tile_count: int
    group_count: int
    recurrent_chunk_count: int

    @classmethod
    def fit_exactly(cls, output: SchedulerOutput) -> Self:
        token_count = len(output.token_ids)
        tile_count = int(_count_tiles(output.chunk_lengths, _choose_tile_tokens(token_count)).sum())
        output_count = max(len(output.output_indices), 1)  # kernels need a row
        chunk_count = 0 if output.state_transitions is None else len(output.slots)
        return cls(
            token_count, len(output.slots), output_count, tile_count, len(output.cache_indices), chunk_count
        )

    @classmethod
    def pad_to(cls, token_count: int, group_count: int, max_recurrent_chunks: int) -> Self:
        """A layout that holds any step of up to `token_count` tokens."""
        return cls(
            token_count,
            token_count,
            token_count,
            token_count,
            group_count,
            min(token_count, max_recurrent_chunks),
        )

    @property
    def tile_tokens(self) -> int:
        return _choose_tile_tokens(self.token_count)

    @property
    def size(self) -> int:
        return self._section_slices[-1].stop

    def split(self, buffer: Array) -> InputSections:
        token_ids, positions, starts, slots, outputs, tiles, chunks, chunk_indices, *cache_indices = (
            buffer[section] for section in self._section_slices
        )
        return InputSections(
            token_ids,
            positions,
            starts,
            slots,
            outputs,
            tiles.reshape(-1, 3),
            chunks.reshape(self.recurrent_chunk_count, CHUNK_FIELD_COUNT),
            chunk_indices,
            cache_indices,
        )

    @cached_property
    def _section_slices(self) -> list[slice]:
        sizes = [self.token_count, self.token_count, self.sequence_count + 1, self.sequence_count]
        sizes += [self.output_count, 3 * self.tile_count, CHUNK_FIELD_COUNT * self.recurrent_chunk_count]
        sizes += [self.token_count if self.recurrent_chunk_count else 0] + [
            self.token_count
        ] * self.group_count
        slices, start = [], 0
        for size in sizes:
            slices.append(slice(start, start + size))
            start += align_size(size)
        return slices


def pack_inputs(
    output: SchedulerOutput | None,
    layout: InputLayout,
    table_width: int,
    padding_slot: int,
    padding_cache_indices: list[int],
) -> np.ndarray:
    """Each padding token is a tile of its own in a padding page, so kernels need no special case."""
    buffer = np.zeros(layout.size, np.int32)
    sections, token_count, tile_count = layout.split(buffer), 0, 0
    sections.slots[:], sections.chunk_indices[:] = padding_slot, -1
    if output is not None:
        sections.slots[: len(output.slots)] = output.slots
        token_count, lengths = len(output.token_ids), output.chunk_lengths
        sections.token_ids[:token_count] = output.token_ids
        sections.positions[:token_count] = output.positions
        sections.sequence_starts[: len(lengths)] = starts = get_starts(lengths)
        sections.sequence_starts[len(lengths) :] = token_count
        sections.output_indices[: len(output.output_indices)] = output.output_indices
        for section, indices in zip(sections.cache_indices, output.cache_indices, strict=True):
            section[:token_count] = indices
        if output.state_transitions is not None:
            positions = output.positions[starts]
            columns = [starts, positions, positions + lengths, output.state_transitions]
            sections.recurrent_chunks[: len(lengths)] = np.column_stack(columns)
            sections.chunk_indices[:token_count] = np.arange(len(lengths)).repeat(lengths)
        tile_counts = _count_tiles(lengths, layout.tile_tokens)
        offsets = expand_ranges(np.zeros_like(tile_counts), tile_counts) * layout.tile_tokens
        tile_count = len(offsets)
        sections.tiles[:tile_count, 0] = starts.repeat(tile_counts) + offsets
        sections.tiles[:tile_count, 1] = np.minimum(lengths.repeat(tile_counts) - offsets, layout.tile_tokens)
        sections.tiles[:tile_count, 2] = (output.slots * table_width).repeat(tile_counts)
    if token_count < layout.token_count:
        padding_tiles = sections.tiles[tile_count : tile_count + layout.token_count - token_count]
        padding_tiles[:] = 0, 1, padding_slot * table_width
        padding_tiles[:, 0] = range(token_count, layout.token_count)
        for section, index in zip(sections.cache_indices, padding_cache_indices, strict=True):
            section[token_count:] = index
    return buffer


def _choose_tile_tokens(token_count: int) -> int:
    return _SHORT_TILE_TOKENS if token_count <= _MAX_TOKENS_WITH_SHORT_TILES else _LONG_TILE_TOKENS


def _count_tiles(chunk_lengths: np.ndarray, tile_tokens: int) -> np.ndarray:
    return (chunk_lengths + (tile_tokens - 1)) // tile_tokens
