"""The assistant prefill: the caller-supplied prefix of the output, for `continue_final_message`."""

from dataclasses import dataclass

from grammar_engine import Grammar, GrammarError
from server.errors import RequestError

_EXCERPT_LENGTH = 20


@dataclass(frozen=True, slots=True)
class Prefill:
    text: str = ""  # what the grammar and the parser consume before the first output token
    grammar_prefix: tuple[bytes | int, ...] = ()  # `text`, with the markers that are tokens as their ids
    content_length: int = 0  # of the final message's content, which ends where `text` ends


def check_prefill(grammar: Grammar, prefill: Prefill) -> None:
    """Raises a RequestError with the offset of the first character that `grammar` rejects."""
    try:
        mismatch = grammar.mismatch(prefill.text)
    except GrammarError:
        return  # token terminals need the vocabulary, so only the engine can check this prefill
    if mismatch is None or not mismatch.found:
        return
    offset = max(mismatch.offset - len(prefill.text) + prefill.content_length, 0)
    excerpt = prefill.text[mismatch.offset : mismatch.offset + _EXCERPT_LENGTH]
    raise RequestError(
        f"The constraint cannot continue the final message. At offset {offset} of its content "
        f"({excerpt!r}): {mismatch.reason}.",
        "messages",
        "invalid_prefill",
    )
