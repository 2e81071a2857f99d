"""Greedy float32 output of a real model against transformers' own."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grammar_engine import Grammar
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from tests.support.engine_harness import decode_text, make_request, run_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 30
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about rain.",
    "Explain, in some detail, how a bicycle's gears make it easier to ride up a steep hill.",
    "List five fruits.",
]


@pytest.fixture(scope="module")
def cases():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        cases.append((prompt, output[0, len(prompt) :].tolist()))
    return cases


@pytest.fixture(scope="module")
def engine():
    # Every prompt takes two or more passes, and four requests do not fit in the cache.
    config = EngineConfig(MODEL, device="cpu", dtype="float32", max_step_tokens=24, kv_cache_tokens=176)
    return start_engine(config)


def greedy(cases):
    return [make_request(index, prompt, NEW_TOKENS, temperature=0) for index, (prompt, _) in enumerate(cases)]


def test_alone_and_again_from_the_prefix_cache(engine, cases):
    prompt, expected = cases[0]
    (first,), (second,) = run_requests(engine, greedy(cases[:1])), run_requests(engine, greedy(cases[:1]))
    assert first.tokens == second.tokens == expected
    assert first.finish_reason == "stop" and expected[-1] in engine.info.end_tokens
    assert second.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_in_a_mixed_batch_with_preemption(engine, cases):
    grammar = Grammar.from_gbnf(r'root ::= "{\"city\": \"" [A-Za-z]{1,12} "\"}"')
    constrained = make_request(9, cases[0][0], NEW_TOKENS, grammar, seed=1)
    preemptions = engine.stats.preemptions
    *completions, document = run_requests(engine, [*greedy(cases), constrained], steps_between=1)
    assert [completion.tokens for completion in completions] == [expected for _, expected in cases]
    assert engine.stats.preemptions > preemptions
    assert document.finish_reason == "stop" and list(json.loads(decode_text(engine, document))) == ["city"]
