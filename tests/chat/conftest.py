import pytest
from transformers import AutoTokenizer

from tests.support.server_process import MODEL


@pytest.fixture(scope="package")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)
