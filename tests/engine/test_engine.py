"""The loop, on a tiny model, in the CPU's order of work and in the GPU's."""

import re
from dataclasses import replace

import pytest
import torch

from grammar_engine import Grammar, Matcher, WorkLimitError
from server.engine.protocol import EngineConfig, Failure
from server.engine.startup import start_engine
from server.engine.structured_output.manager import ForegroundLimits
from tests.engine.conftest import SimulatedGpu
from tests.kernels.interpreter import load_interpreted_backend
from tests.support.engine_harness import (
    DIGITS,
    EOS,
    decode_text,
    make_mixed_requests,
    make_prompt,
    make_request,
    measure_logprob_error,
    run_requests,
    save_tiny_model,
)


def test_seeded_tokens_do_not_depend_on_batch_chunks_or_preemption(start_tiny_engine, tiny):
    plain = start_engine(EngineConfig(tiny.directory, device="cpu", drafts=False))
    alone = [run_requests(plain, [item])[0] for item in make_mixed_requests()]
    engine = start_tiny_engine(max_step_tokens=20, kv_cache_tokens=128, max_sequences=5)
    for steps_between in (0, 3):
        together = run_requests(engine, make_mixed_requests(), steps_between)
        assert [(item.tokens, item.finish_reason) for item in together] == [
            (item.tokens, item.finish_reason) for item in alone
        ]
    assert engine.stats.preemptions > 0


def test_logprobs_equal_transformers_across_long_and_short_tiles(start_tiny_engine, tiny):
    engine = start_tiny_engine(max_step_tokens=300)
    requests = [make_request(index, make_prompt(70 * index + 1, index), top_logprobs=5) for index in range(4)]
    for item, completion in zip(requests, run_requests(engine, requests), strict=True):
        assert measure_logprob_error(tiny.model, item.prompt_tokens, completion) < 1e-3


@pytest.mark.parametrize("model_type", ["qwen3", "granite"], ids=["fused", "stock"])
def test_the_whole_engine_runs_on_the_triton_kernels(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, num_hidden_layers=1, num_key_value_heads=1)
    device = SimulatedGpu(torch.float32)
    device.graph_sizes = (2,)
    device.kernels = load_interpreted_backend()
    requests = [
        make_request(0, make_prompt(18), 3, seed=1, top_p=0.7, top_logprobs=3),
        make_request(1, make_prompt(19), 3, DIGITS, seed=2, top_k=4),
    ]
    config = EngineConfig(str(tmp_path), device="cpu")
    completions = run_requests(start_engine(config, device), requests)
    assert [item.tokens for item in completions] == [
        item.tokens for item in run_requests(start_engine(config), requests)
    ]
    assert measure_logprob_error(model, requests[0].prompt_tokens, completions[0]) < 1e-3


def test_each_row_obeys_its_own_grammar(start_tiny_engine):
    engine = start_tiny_engine()
    patterns = ["[0-9]{5}", "(yes|no)", "[あ-ん]{3}", "[a-c]{0,9}"] * 3
    grammars = [re.sub("(yes|no)", r'"\1"', pattern) for pattern in patterns]
    requests = [
        make_request(index, [1], 20, Grammar.from_gbnf(f"root ::= {item}"))
        for index, item in enumerate(grammars)
    ]
    for pattern, completion in zip(patterns, run_requests(engine, requests), strict=True):
        assert completion.finish_reason == "stop" and re.fullmatch(pattern, decode_text(engine, completion))


@pytest.mark.parametrize("options", [{"max_tokens": 12}, {"max_tokens": 50, "min_tokens": 30}])
def test_a_finished_grammar_stops_with_no_end_token(start_tiny_engine, options):
    (completion,) = run_requests(start_tiny_engine(), [make_request(0, [1], grammar=DIGITS, **options)])
    assert (len(completion.tokens), completion.finish_reason) == (12, "stop") and EOS not in completion.tokens


def test_requests_that_need_no_pass(start_tiny_engine):
    empty, zero = run_requests(
        start_tiny_engine(),
        [make_request(0, [1], 5, Grammar.from_gbnf('root ::= ""')), make_request(1, [1], 0)],
    )
    assert (empty.tokens, empty.finish_reason, zero.tokens, zero.finish_reason) == ([], "stop", [], "length")


def test_without_drafts_a_cpu_runs_one_pass_and_one_step_for_each_token(tiny):
    engine = start_engine(EngineConfig(tiny.directory, device="cpu", drafts=False))
    warm_up_passes = engine.stats.passes
    engine.add(make_request(0, [1, 2, 3], 50, DIGITS))
    assert [len(engine.step()) for _ in range(12)] == [1] * 12
    assert not engine.busy and engine.stats.passes - warm_up_passes == 12


def test_output_ends_at_the_context(start_tiny_engine):
    engine = start_tiny_engine(kv_cache_tokens=32)
    completions = run_requests(
        engine, [make_request(index, make_prompt(20, index), 99, min_tokens=99) for index in range(2)]
    )
    assert engine.info.max_context == 32
    assert [(len(completion.tokens), completion.finish_reason) for completion in completions] == [
        (12, "length")
    ] * 2


def test_abort_frees_pages_and_silences_the_request(start_tiny_engine):
    engine = start_tiny_engine(max_sequences=2)
    for index in range(3):
        engine.add(make_request(index, make_prompt(30, index), 10, min_tokens=10))
    engine.step()
    for request_id in (0, 2, 77):
        engine.abort(request_id)
    events = [event for _ in range(12) for event in engine.step()]
    assert {event.request_id for event in events} == {1} and not engine.busy
    assert engine.stats.free_pages == engine.stats.total_pages


def test_a_bad_request_fails_alone(start_tiny_engine):
    bad = {
        "no tokens": make_request(1, []),
        "token id": make_request(2, [300]),
        "logit_bias": make_request(3, [1], logit_bias={-1: 1}),
        "NaN": make_request(7, [1], logit_bias={1: float("nan")}),
        "context of 256": make_request(4, [1] * 256),
        "temperature": make_request(5, [1], temperature=float("nan")),
        "repetition_penalty": make_request(6, [1], repetition_penalty=0),
    }
    extreme = make_request(
        0, [1], 3, min_tokens=3, seed=-(10**30), top_k=10**30, temperature=1e300, top_logprobs=10**9
    )
    good, *completions = run_requests(start_tiny_engine(), [extreme, *bad.values()])
    assert len(good.tokens) == 3
    for cause, completion in zip(bad, completions, strict=True):
        assert cause in completion.finish_reason.message and completion.finish_reason.caused_by_request


@pytest.mark.parametrize("method", ["fill_bitmask", "advance"])
def test_a_matcher_past_its_limit_fails_alone(start_tiny_engine, monkeypatch, method):
    def exceed_limit(*_):
        raise WorkLimitError("too much work")

    engine = start_tiny_engine(ForegroundLimits(step_work=1))
    monkeypatch.setattr(Matcher, method, exceed_limit)
    failed, other = run_requests(
        engine, [make_request(0, [1], 5, DIGITS), make_request(1, [1], 5, min_tokens=5)]
    )
    assert (failed.tokens, failed.finish_reason) == ([], Failure(0, "too much work", caused_by_request=True))
    assert len(other.tokens) == 5


def test_a_byte_that_the_vocabulary_lacks_fails_the_request(tmp_path):
    save_tiny_model(tmp_path, vocab_size=100, eos_token_id=0)  # the other bytes have no logits
    engine = start_engine(EngineConfig(str(tmp_path), device="cpu"))
    (completion,) = run_requests(engine, [make_request(0, [1], 9, Grammar.from_gbnf('root ::= "ab" "é"'))])
    assert decode_text(engine, completion) == "ab"
    assert "needs a byte" in completion.finish_reason.message and completion.finish_reason.caused_by_request


def test_nan_fails_one_request_and_stays_out_of_the_prefix_cache(tmp_path):
    model = save_tiny_model(tmp_path)
    model.model.embed_tokens.weight[299] = torch.nan
    model.save_pretrained(tmp_path)
    engine = start_engine(EngineConfig(str(tmp_path), kv_cache_tokens=96), SimulatedGpu(torch.float32))
    prompt = make_prompt(17)
    poisoned, beside = run_requests(
        engine, [make_request(0, [5, *prompt, 299], 5, DIGITS), make_request(1, [7], 5, min_tokens=5)]
    )
    (after,) = run_requests(engine, [make_request(2, [5, *prompt], 5, min_tokens=5)])
    assert poisoned.tokens == [] and "not finite" in poisoned.finish_reason.message
    assert (len(beside.tokens), len(after.tokens), after.cached_tokens) == (5, 5, 0)


def test_grammar_continues_from_its_prefix(start_tiny_engine):
    engine = start_tiny_engine()
    request, token = make_request(0, [1], 20, DIGITS), engine.vocabulary.canonical_token(b"7")
    continued, rejected = run_requests(
        engine,
        [replace(request, grammar_prefix=(b"1234", token)), replace(request, id=1, grammar_prefix=(b"12x",))],
    )
    assert (len(continued.tokens), continued.finish_reason) == (7, "stop")
    assert rejected.finish_reason.caused_by_request and "prefilled" in rejected.finish_reason.message


def test_large_submission_starts_over_several_steps_beside_a_stream(start_tiny_engine):
    engine = start_tiny_engine(drafts=False)
    engine.add(make_request(0, [1], 50, min_tokens=50))
    engine.step()
    for request_id in range(1, 1001):
        engine.add(make_request(request_id, [1], 0))
    steps = [[event.request_id for event in engine.step()] for _ in range(6)]
    assert all(0 in step and len(step) < 500 for step in steps)
    assert sum(map(len, steps)) == 1006


def test_choices_share_a_logit_bias_and_a_reused_slot_loses_it(start_tiny_engine):
    engine, shared_bias = start_tiny_engine(max_sequences=2), {5: 100}
    biases = [shared_bias, shared_bias, shared_bias, {6: 100}, {}, {7: 100}, shared_bias]
    requests = [make_request(index, [1], 2 + index % 3, logit_bias=bias) for index, bias in enumerate(biases)]
    for request, completion in zip(requests, run_requests(engine, requests), strict=True):
        assert completion.tokens == run_requests(start_tiny_engine(), [request])[0].tokens
        assert set(completion.tokens) == set(request.sampling.logit_bias) or not request.sampling.logit_bias
