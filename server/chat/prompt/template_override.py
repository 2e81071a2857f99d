"""Replaces a tokenizer's chat template with that of `--chat-template`."""

from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from server.errors import SettingsError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE_TEXT = "7391"  # digits, which a filter such as `upper` preserves
_USER_MESSAGE = {"role": "user", "content": _PROBE_TEXT}
# Some templates require a system message, and others reject one.
_PROBE_CONVERSATIONS = [[_USER_MESSAGE], [{"role": "system", "content": "Be brief."}, _USER_MESSAGE]]


def override_chat_template(tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
    """Raises `SettingsError` unless the template `source` renders a user message."""
    tokenizer.chat_template = source
    for messages in _PROBE_CONVERSATIONS:
        try:
            if _PROBE_TEXT in tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            ):
                return
            cause = "the template's output omits the user message"
        except TemplateSyntaxError as error:
            cause = f"syntax error in line {error.lineno}: {error.message}"
        except Exception as error:  # a template can raise any exception
            cause = f"the template fails on a user message: {error}"
    raise SettingsError(f"--chat-template (GRAMSERVE_CHAT_TEMPLATE): {cause}")
