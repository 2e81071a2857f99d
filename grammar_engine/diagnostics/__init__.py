"""Mismatch reports and random sentences."""
