"""Triton kernels for contiguous tensors. `reference` documents each signature."""
