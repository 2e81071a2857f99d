"""The HTTP interface: parses requests into a `GenerationSpec`, and serializes `Delta`s into responses."""
