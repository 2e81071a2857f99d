"""Indexing of ragged arrays: one flat array that holds a variable number of elements for each sequence."""

import numpy as np


def get_starts(counts: np.ndarray) -> np.ndarray:
    """The index of each sequence's first element."""
    return counts.cumsum() - counts


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + count)` for each sequence."""
    shifts = (starts - get_starts(counts)).repeat(counts)
    return shifts + np.arange(len(shifts))
