"""Each Triton kernel, compiled, against its torch reference."""

import pytest
import torch

from server.kernels.backends import load_cuda_backend, load_reference_backend
from server.kernels.interface import AttentionConfig
from tests.support import kernel_cases

pytestmark = pytest.mark.gpu

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LLAMA = AttentionConfig(32, 8, 128, 0.088)
ATTENTION_CASES = {
    **kernel_cases.ATTENTION_CASES,
    "llama-decode": kernel_cases.AttentionCase(LLAMA, [(size, size + 1) for size in range(100, 2000, 19)], 4),
    "llama-prefill": kernel_cases.AttentionCase(LLAMA, [(0, 1000), (3000, 3500)], 32),
}


def run_on_both_backends(run):
    return run(load_cuda_backend()), run(load_reference_backend())


def assert_close(actual, expected):
    """NaN never passes."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < (1e-5 if actual.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_paged_attention_matches_reference(name, dtype):
    case = ATTENTION_CASES[name]
    assert_close(
        *run_on_both_backends(lambda kernels: kernel_cases.run_attention_case(kernels, case, dtype, "cuda"))
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", kernel_cases.INDEXER_CASES)
def test_selected_positions_match_reference(name, dtype):
    case = kernel_cases.INDEXER_CASES[name]
    actual, expected = run_on_both_backends(
        lambda kernels: kernel_cases.run_indexer_case(kernels, case, dtype, "cuda")
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_kernels_match_reference(dtype):
    outputs = run_on_both_backends(lambda kernels: kernel_cases.run_layer_kernels(kernels, dtype, "cuda"))
    for actual, expected in zip(*outputs, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("size", [77, 50257, 128256])
def test_sampling_kernels_match_reference(size):
    for run in kernel_cases.SAMPLING_KERNEL_RUNNERS:
        actual, expected = (run(load(), size, "cuda") for load in (load_cuda_backend, load_reference_backend))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
