"""Rewrites of expressions, and their conversion to and from programs."""
