"""Limits on a Lark grammar, in addition to those on every grammar."""

MAX_LARK_CHARACTERS = 1_000_000
MAX_LARK_NESTING = 100  # depth of groups, and of terminals that use other terminals
