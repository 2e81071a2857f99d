import numpy as np
import pytest
import torch

from server.kernels.backends import load_cpu_backend, load_reference_backend
from server.kernels.cpu import simd
from tests.support.kernel_cases import run_layer_kernels


def test_layer_kernels_match_reference(kernels):
    torch.testing.assert_close(run_layer_kernels(kernels), run_layer_kernels(load_reference_backend()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 33), (50, 3000)])
def test_packed_matmul_has_float32_precision(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(dtype).float(), torch.randn(outputs)
    linear = load_cpu_backend().pack_linear(weight, bias)
    for rows in [*range(1, 14), 100]:
        states = torch.randn(rows, inputs)
        expected = states.double() @ weight.double().T + bias
        torch.testing.assert_close(
            torch.as_tensor(linear(states.numpy())).double(), expected, atol=1e-5 * inputs**0.5, rtol=0
        )


@pytest.mark.parametrize("widths", [(32, 16, 5), (7, 30)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_merged_weights_are_packed_from_their_stored_dtype(widths, dtype):
    torch.manual_seed(0)
    weights, states = [torch.randn(width, 300).to(dtype) for width in widths], torch.randn(3, 300)
    output = load_cpu_backend().pack_linear(weights, None)(states.numpy())
    np.testing.assert_allclose(output, states @ torch.cat(weights).float().T, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 7, 60])
def test_masked_matmul_computes_every_allowed_output(rows):
    torch.manual_seed(rows)
    weight, states = torch.randn(300, 3000), torch.randn(rows, 3000)
    is_allowed = (torch.rand(rows, 320) < torch.rand(rows, 1) ** 8).numpy()
    masks = np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32)
    output, is_read = load_cpu_backend().pack_linear(weight, None)(states.numpy(), masks), is_allowed[:, :300]
    np.testing.assert_allclose(output[is_read], (states @ weight.T).numpy()[is_read], atol=1e-3)


def test_exp_has_float32_precision():
    points = np.linspace(-87, 87, 20001, dtype=np.float32)
    np.testing.assert_allclose([simd.exp(point) for point in points], np.exp(points.astype(float)), rtol=2e-7)
    assert np.isnan(simd.exp(np.float32("nan")))
