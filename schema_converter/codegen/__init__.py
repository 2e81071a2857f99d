"""Generates the expressions that match the JSON encodings of type constraints."""
