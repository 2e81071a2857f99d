"""Reads tokenizers and rank files. `tiktoken_conversion` is public too, and slower to import."""

from grammar_engine.tokenizers.rank_files import (
    RankedTokens,
    get_settings_path,
    read_rank_file,
    write_rank_file,
)
from grammar_engine.tokenizers.token_bytes import (
    TokenTable,
    encode_byte_level,
    find_default_end_tokens,
    find_missing_bytes,
    list_steps,
    read_token_table,
)

__all__ = [
    "RankedTokens",
    "TokenTable",
    "encode_byte_level",
    "find_default_end_tokens",
    "find_missing_bytes",
    "get_settings_path",
    "list_steps",
    "read_rank_file",
    "read_token_table",
    "write_rank_file",
]
