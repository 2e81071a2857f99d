"""Lark grammars. `docs/guides/lark.md` defines the supported subset and its semantics."""
