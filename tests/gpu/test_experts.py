"""The compiled mixture-of-experts kernels, against their torch reference."""

import pytest
import torch

from server.engine.device import forbid_host_sync
from server.kernels.backends import load_cuda_backend, load_reference_backend
from tests.support.expert_cases import EXPERT_CASES, REAL_EXPERT_CASES, run_expert_case

pytestmark = pytest.mark.gpu

CASES = EXPERT_CASES | REAL_EXPERT_CASES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_expert_kernels_match_reference_without_host_sync(name, dtype):
    expected_outputs = run_expert_case(load_reference_backend(), CASES[name], dtype, "cuda")
    with forbid_host_sync():
        outputs = run_expert_case(load_cuda_backend(), CASES[name], dtype, "cuda")
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        assert error < (1e-5 if dtype == torch.float32 else 1e-2)
