"""Converts between text and the engine's tokens: prompts and constraints in, output deltas out.

`Service.generate` turns a `GenerationSpec` into engine requests and returns a `Generation`, which yields the
`Delta`s of a response. This package does not depend on HTTP or on a wire format.
"""
