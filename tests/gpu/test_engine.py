"""The engine on a GPU, against transformers and the engine on a CPU."""

import pytest
import torch

from server.engine.device import forbid_host_sync
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from tests.support import model_families
from tests.support.engine_harness import (
    make_draftable_requests,
    make_mixed_requests,
    make_prompt,
    make_request,
    run_requests,
    save_tiny_model,
)

pytestmark = pytest.mark.gpu

LONG_PROMPTS = [
    make_request(20 + seed, make_prompt(200, seed), top_logprobs=1, score_prompt=True) for seed in range(4)
]
LOOP_CASES = {
    "past-the-largest-graph": (make_mixed_requests() + LONG_PROMPTS, {}),
    "preemption": (make_mixed_requests(), {"max_step_tokens": 20, "kv_cache_tokens": 128}),
    "drafts": (make_draftable_requests(), {}),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in model_families.SUPPORTED),
        *((name, "bfloat16") for name in ("llama", "gemma3", "mixtral")),
    ],
)
def test_logprobs_match_transformers(tmp_path, name, dtype):
    _, error = model_families.compare_with_transformers(tmp_path, name, "cuda", dtype)
    assert error < (2e-3 if dtype == "float32" else 1)


@pytest.mark.parametrize("name", LOOP_CASES)
def test_seeded_tokens_match_the_cpu_without_host_sync(tmp_path, caplog, name):
    requests, options = LOOP_CASES[name]
    save_tiny_model(tmp_path)
    cpu_engine = start_engine(EngineConfig(str(tmp_path), "cpu", drafts=False))
    expected = [run_requests(cpu_engine, [request])[0].tokens for request in requests]
    engine = start_engine(EngineConfig(str(tmp_path), "cuda", "float32", **options))
    with forbid_host_sync():  # which allows the wait for each step's own event
        assert [completion.tokens for completion in run_requests(engine, requests)] == expected
    assert "without CUDA graphs" not in caplog.text
    assert (engine.stats.preemptions > 0) == (name == "preemption")
    assert name != "drafts" or engine.stats.kept_draft_tokens > 50


def test_auto_dtype_is_bfloat16_where_supported(tmp_path):
    save_tiny_model(tmp_path)
    is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    assert start_engine(EngineConfig(str(tmp_path))).info.dtype == ("bfloat16" if is_supported else "float16")
