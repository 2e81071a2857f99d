import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from server.chat.prompt.template_override import override_chat_template
from server.errors import SettingsError


@pytest.fixture
def empty_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>")


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token + messages[-1].content | upper }}",
        "{% generation %}{{ messages[0].content }}{% endgeneration %}",
        "{{ raise_exception('x') if messages[0].role != 'system' else messages[1].content }}",
    ],
)
def test_valid_template_is_installed(empty_tokenizer, source):
    override_chat_template(empty_tokenizer, source)
    assert empty_tokenizer.get_chat_template() == source


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a\n{% endfor %}", "syntax error in line 2"),
        ("{{ messages[0].a.b }}", "fails on a user message"),
        ("{{ .Prompt }}", "syntax error in line 1"),
        ("{{ prompt }}", "omits the user message"),
    ],
)
def test_invalid_template_is_rejected(empty_tokenizer, source, expected):
    with pytest.raises(SettingsError, match=f"--chat-template.*{expected}"):
        override_chat_template(empty_tokenizer, source)
