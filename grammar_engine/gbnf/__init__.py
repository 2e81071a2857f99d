"""The GBNF parser and printer."""
