"""An expensive grammar gets the same text in the background, and stalls no other request."""

import threading

import pytest

from grammar_engine import Grammar
from server.engine.structured_output.background_matcher import BackgroundMatcher
from server.engine.structured_output.manager import ForegroundLimits
from tests.engine.test_steering import SHORTEST, make_budgeted_request
from tests.support.engine_harness import (
    DIGITS,
    Completion,
    make_draftable_requests,
    make_request,
    run_requests,
)

LIMITS = {
    "size": ForegroundLimits(loading_cost=0),
    "one step": ForegroundLimits(step_work=400),
    "excess work": ForegroundLimits(work_per_token=0, excess_work=3000),
}


def summarize(completions):
    return [(item.tokens, item.finish_reason, item.steered, len(item.logprobs)) for item in completions]


@pytest.mark.parametrize("cause", LIMITS)
@pytest.mark.parametrize("options", [{}, {"drafts": False, "kv_cache_tokens": 256}])
def test_moving_to_the_background_changes_no_token(start_tiny_engine, monkeypatch, cause, options):
    requests = [
        *make_draftable_requests(),
        make_budgeted_request(20, SHORTEST + 30),
        make_budgeted_request(21, 3),
        make_request(22, [1], 0, DIGITS),
    ]
    expected = run_requests(start_tiny_engine(), requests)
    engine = start_tiny_engine(LIMITS[cause], **options)
    output_counts_at_move, submit_load = [], BackgroundMatcher.submit_load

    def record_move(background, state, output_tokens):
        output_counts_at_move.append(len(output_tokens))
        submit_load(background, state, output_tokens)

    monkeypatch.setattr(BackgroundMatcher, "submit_load", record_move)
    assert summarize(run_requests(engine, requests, steps_between=3)) == summarize(expected)
    assert output_counts_at_move
    assert cause == "size" or any(output_counts_at_move)


def test_other_requests_continue_while_the_background_matcher_is_blocked(start_tiny_engine, monkeypatch):
    engine, release = start_tiny_engine(), threading.Event()
    is_blocked, create_arena = threading.Event(), engine.vocabulary.with_own_store

    def create_arena_after_release():
        is_blocked.set()
        release.wait()
        return create_arena()

    monkeypatch.setattr(engine.vocabulary, "with_own_store", create_arena_after_release)
    ambiguous = Grammar.from_gbnf('root ::= ((("a"{1,90} root?){1,90} root?){1,90})+')
    completions = {0: Completion(), 1: Completion()}

    def step_until(condition):
        while not condition():
            for event in engine.step():
                completions[event.request_id].add_event(event)

    try:
        engine.add(make_request(0, [1], 200, ambiguous, min_tokens=200))
        step_until(is_blocked.is_set)
        engine.add(make_request(1, [1], 20, DIGITS))
        step_until(lambda: completions[1].finish_reason)
        assert (completions[0].finish_reason, completions[1].finish_reason) == (None, "stop")
    finally:
        release.set()
    step_until(lambda: not engine.busy)
    assert completions[0].finish_reason.caused_by_request
    assert "limit" in completions[0].finish_reason.message
    assert engine.stats.free_pages == engine.stats.total_pages
