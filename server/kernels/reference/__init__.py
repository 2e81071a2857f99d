"""The plain torch kernels that define what the other backends compute."""
