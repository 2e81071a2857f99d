import numpy as np
import pytest
import torch

from server.kernels.backends import load_cpu_backend, load_reference_backend
from tests.support.expert_cases import EXPERT_CASES, run_expert_case


@pytest.mark.parametrize("name", EXPERT_CASES)
def test_expert_kernels_match_reference(kernels, name):
    actual, expected = (
        run_expert_case(backend, EXPERT_CASES[name]) for backend in (kernels, load_reference_backend())
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def test_cpu_kernel_rejects_an_expert_id_out_of_range():
    with pytest.raises(IndexError, match="less than expert_count"):
        load_cpu_backend().experts.group_by_expert(np.array([[0, 4]]), 4)
