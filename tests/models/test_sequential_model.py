"""Architectures that the paged path rejects run on transformers' own cache."""

import pytest

from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from server.engine.structured_output.manager import ForegroundLimits
from tests.support.engine_harness import (
    RECORDS,
    make_prompt,
    make_request,
    measure_logprob_error,
    run_requests,
    save_tiny_model,
)

MODELS = {
    "bloom": {},
    "mamba": {},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_slow_path_matches_transformers_when_chunked_and_preempted(tmp_path, caplog, model_type):
    model = save_tiny_model(tmp_path, model_type, **MODELS[model_type])
    config = EngineConfig(str(tmp_path), "cpu", max_step_tokens=24, kv_cache_tokens=112)
    engine = start_engine(config, foreground_limits=ForegroundLimits(work_per_token=0, excess_work=3000))
    assert "one sequence at a time, which is slower" in caplog.text
    requests = [
        make_request(index, make_prompt(length), 30, top_logprobs=3)
        for index, length in enumerate([5, 45, 17])
    ]
    *completions, record = run_requests(engine, [*requests, make_request(9, [1], 99, RECORDS)])
    for request, completion in zip(requests, completions, strict=True):
        assert measure_logprob_error(model, request.prompt_tokens, completion) < 1e-3
    assert record.tokens == run_requests(start_engine(config), [make_request(9, [1], 99, RECORDS)])[0].tokens
    assert engine.stats.preemptions > 0
