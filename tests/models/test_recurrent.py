"""Models with recurrent layers equal transformers, in the CPU's and in the GPU's order of work."""

from dataclasses import replace

import pytest
import torch
import transformers

from server.engine.device import Device
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from server.models.interface import UnsupportedModelError
from server.models.layers.recurrent_replacement import replace_recurrent_layers
from tests.engine.conftest import SimulatedGpu
from tests.support.engine_harness import (
    RECORDS,
    make_draftable_requests,
    make_prompt,
    make_request,
    measure_logprob_error,
    run_requests,
)
from tests.support.model_families import check_family, save_family
from tests.support.recurrent_families import RECURRENT_FAMILIES

BOTH_ORDERS = pytest.mark.parametrize("device_class", [Device, SimulatedGpu], ids=["cpu", "gpu-order"])


def save_recurrent_family(directory, name):
    model_type, options = RECURRENT_FAMILIES[name]
    return save_family(directory, model_type, **options)


@pytest.fixture(scope="module")
def hybrid_directory(tmp_path_factory):
    return str(save_recurrent_family(tmp_path_factory.mktemp("hybrid"), "qwen3.5"))


@BOTH_ORDERS
@pytest.mark.parametrize("name", RECURRENT_FAMILIES)
def test_family_equals_transformers_in_every_mode(tmp_path, name, device_class):
    engine = check_family(save_recurrent_family(tmp_path, name), device_class(torch.float32))
    states = engine.scheduler.cache.states.pool
    assert states.free_count == states.page_count


@BOTH_ORDERS
def test_drafts_and_steering_leave_seeded_tokens_unchanged(hybrid_directory, device_class):
    steered = [
        make_request(20 + length, make_prompt(length), length, RECORDS, finish_in_time=True)
        for length in range(24, 40, 2)
    ]
    requests, config = make_draftable_requests() + steered, EngineConfig(hybrid_directory, max_sequences=6)
    plain_engine = start_engine(replace(config, drafts=False, prefix_cache=False), Device(torch.float32))
    expected = [completion.tokens for completion in run_requests(plain_engine, requests)]
    for has_drafts in (True, False):
        engine = start_engine(replace(config, drafts=has_drafts), device_class(torch.float32))
        completions = run_requests(engine, requests)
        assert [completion.tokens for completion in completions] == expected
        assert any(completion.steered for completion in completions)
        assert (engine.stats.kept_draft_tokens > 50) == has_drafts


@BOTH_ORDERS
def test_prompts_with_a_common_prefix_share_its_checkpoint(hybrid_directory, device_class):
    engine = start_engine(EngineConfig(hybrid_directory), device_class(torch.float32))
    prompts = [make_prompt(70) + make_prompt(20, seed) for seed in (1, 2, 3, 3)]
    requests = [make_request(index, prompt, top_logprobs=3) for index, prompt in enumerate(prompts)]
    completions = run_requests(engine, requests)
    assert [completion.cached_tokens for completion in completions] == [0, 0, 64, 80]
    reference = transformers.AutoModelForCausalLM.from_pretrained(hybrid_directory)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert measure_logprob_error(reference, prompt, completion) < 2e-3


@torch.inference_mode()
def test_layer_with_known_attributes_and_other_arithmetic_is_not_replaced(hybrid_directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(hybrid_directory)
    model.model.layers[0].linear_attn.activation = "relu"
    with pytest.raises(UnsupportedModelError, match="GatedDeltaNet differs"):
        replace_recurrent_layers(model)
