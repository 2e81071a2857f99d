"""The recurrent kernels at real sizes, and hybrid models in CUDA graphs."""

import pytest
import torch

from server.engine.device import CudaDevice, forbid_host_sync
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from server.kernels.backends import load_cuda_backend, load_reference_backend
from tests.support import recurrent_cases as cases
from tests.support.engine_harness import make_draftable_requests, make_prompt, make_request, run_requests
from tests.support.model_families import check_family, save_family
from tests.support.recurrent_families import RECURRENT_FAMILIES

pytestmark = pytest.mark.gpu

SCAN_CONFIGS = {**cases.SCAN_CONFIGS, **cases.REAL_SCAN_CONFIGS}
ALL_DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_backends_agree(run):
    actual, expected = (
        torch.cat(list(run(load())), -2) for load in (load_cuda_backend, load_reference_backend)
    )
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < (1e-4 if actual.dtype == torch.float32 else 3e-2)


@ALL_DTYPES
@pytest.mark.parametrize("name", SCAN_CONFIGS)
def test_scan_matches_reference(name, dtype):
    assert_backends_agree(lambda kernels: cases.run_scan_case(kernels, SCAN_CONFIGS[name], dtype, "cuda"))


@ALL_DTYPES
def test_history_and_norm_kernels_match_reference(dtype):
    sequences = torch.randn(2, 51, 1000).to("cuda", dtype)
    assert_backends_agree(lambda kernels: cases.run_gather_case(kernels, sequences, 3))
    assert_backends_agree(
        lambda kernels: [cases.run_norm_case(kernels, config, dtype, "cuda") for config in cases.NORM_CONFIGS]
    )


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "granite4-hybrid", "lfm2"])
def test_family_equals_transformers_in_graphs(tmp_path, caplog, name):
    model_type, options = RECURRENT_FAMILIES[name]
    device = CudaDevice(torch.device("cuda", 0), torch.float32)
    check_family(save_family(tmp_path, model_type, **options), device, tolerance=5e-3)
    assert "without CUDA graphs" not in caplog.text


def test_seeded_tokens_match_the_cpu_without_host_sync(tmp_path):
    model_type, options = RECURRENT_FAMILIES["qwen3.5"]
    directory = str(save_family(tmp_path, model_type, **options))
    requests = make_draftable_requests() + [
        make_request(20 + seed, make_prompt(200, seed)) for seed in range(4)
    ]
    expected = run_requests(start_engine(EngineConfig(directory, "cpu", drafts=False)), requests)
    engine = start_engine(EngineConfig(directory, "cuda", "float32"))
    with forbid_host_sync():
        completions = run_requests(engine, requests)
    assert [completion.tokens for completion in completions] == [completion.tokens for completion in expected]
