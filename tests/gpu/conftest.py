"""These tests need a CUDA GPU and no network. `pytest -m gpu` runs them."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
