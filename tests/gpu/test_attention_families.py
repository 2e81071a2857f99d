"""Each attention variant in CUDA graphs, against transformers."""

import pytest
import torch

from server.engine.device import CudaDevice
from tests.support.model_families import ATTENTION_FAMILIES, check_family, save_attention_family

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ATTENTION_FAMILIES)
def test_attention_variant_equals_transformers_in_graphs(tmp_path, caplog, name):
    device = CudaDevice(torch.device("cuda", 0), torch.float32)
    device.graph_sizes = (1, 4, 16)
    check_family(save_attention_family(tmp_path, name), device, tolerance=5e-3)
    assert "without CUDA graphs" not in caplog.text
