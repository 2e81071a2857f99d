"""Published checkpoints give transformers' greedy float32 tokens."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from tests.support.engine_harness import compute_reference_logits, make_request, run_requests

QUESTIONS = ["Write a short poem about rain.", "List five fruits, as JSON."]


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "ibm-granite/granite-4.0-350m"]
)
def test_greedy_tokens_equal_transformers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
            "input_ids"
        ]
        for question in QUESTIONS
    ]
    engine = start_engine(EngineConfig(name, "cpu", "float32", max_step_tokens=48, kv_cache_tokens=512))
    completions = run_requests(
        engine, [make_request(index, prompt, 24, temperature=0) for index, prompt in enumerate(prompts)]
    )
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.tokens) > 8
        assert (
            compute_reference_logits(reference, prompt, completion.tokens).argmax(1).tolist()
            == completion.tokens
        )
