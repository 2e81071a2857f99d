"""Derivatives of states by bytes and tokens."""
