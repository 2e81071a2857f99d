import math

import pytest
import torch

from server.kernels.backends import load_reference_backend
from server.kernels.interface import NO_TOKEN
from tests.support.kernel_cases import SAMPLING_KERNEL_RUNNERS, make_sampling_metadata


@pytest.mark.parametrize("size", [77, 4500])
@pytest.mark.parametrize("run", SAMPLING_KERNEL_RUNNERS)
def test_sampling_kernels_match_reference(kernels, run, size):
    torch.testing.assert_close(run(kernels, size), run(load_reference_backend(), size), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kernels", ["torch", "numba", "triton"], indirect=True)
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_a_broken_row_has_no_token_and_harms_no_other(kernels, options):
    logits = torch.zeros(6, 70)
    allowed = torch.zeros(6, 70, dtype=torch.bool)
    allowed[1:, 65] = True
    allowed[1:3, 3] = True
    logits[1, 3] = math.nan
    logits[2, 3] = math.inf
    logits[3, 65] = -math.inf
    logits[4, :65] = math.nan  # masked, so of no concern
    logits[5, 65] = -1e30
    tokens = kernels.sample_tokens(logits, make_sampling_metadata(allowed, **options))
    assert tokens.tolist() == [NO_TOKEN] * 4 + [65, 65]
