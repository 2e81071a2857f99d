"""The engine's kernels. Each has a plain torch version, which defines it, and faster ones beside it."""
