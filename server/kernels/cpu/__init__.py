"""numba kernels for contiguous float32 arrays. `reference` documents each signature."""
