import pytest
import torch

from server.kernels.backends import load_reference_backend
from server.kernels.recurrent_interface import RecurrentCache, RecurrentMetadata
from tests.support import recurrent_cases as cases

ALL_BACKENDS = pytest.mark.parametrize("kernels", ["torch", "numba", "triton"], indirect=True)


@ALL_BACKENDS
@pytest.mark.parametrize("name", cases.SCAN_CONFIGS)
def test_scan_in_chunks_with_rejected_tokens_equals_one_reference_pass(kernels, name):
    config = cases.SCAN_CONFIGS[name]
    sequences, *weights = cases.make_scan_inputs(config)
    for sequence, actual in zip(sequences, cases.run_scan_case(kernels, config), strict=True):
        states = torch.empty(1, config.head_count, config.key_size, config.value_size)
        cache = RecurrentCache(torch.empty(1, 1, config.input_width), states)
        metadata = RecurrentMetadata(torch.tensor([[0, 0, len(actual), 0, 0, 0, 0]]), None)
        expected = load_reference_backend().convolve_and_scan(
            sequence[: len(actual)], *weights, cache, config, metadata
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@ALL_BACKENDS
def test_gathered_taps_are_the_shifted_sequence(kernels):
    sequences, dilation = torch.randn(2, 51, 5), 3
    for sequence, taps in zip(sequences, cases.run_gather_case(kernels, sequences, dilation), strict=True):
        padded = torch.cat([torch.zeros((len(taps) - 1) * dilation, 5), sequence])
        for index, tap in enumerate(taps):
            assert torch.equal(tap, padded[index * dilation :][: len(tap)])


@pytest.mark.parametrize("config", cases.NORM_CONFIGS)
def test_gated_norm_matches_reference(kernels, config):
    expected = cases.run_norm_case(load_reference_backend(), config)
    torch.testing.assert_close(cases.run_norm_case(kernels, config), expected)
