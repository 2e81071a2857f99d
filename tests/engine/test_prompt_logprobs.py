import pytest

from grammar_engine import Grammar
from tests.support.engine_harness import (
    compute_reference_logits,
    make_draftable_requests,
    make_prompt,
    make_request,
    run_requests,
)


@pytest.mark.parametrize("options", [{}, {"max_step_tokens": 7}, {"kv_cache_tokens": 256}])
def test_prompts_score_as_in_transformers(start_tiny_engine, tiny, options):
    engine = start_tiny_engine(**options)
    cases = [
        (200, 0, None),
        (200, 3, None),
        (33, 5, Grammar.from_gbnf('root ::= ""')),
        (1, 0, None),
        (2, 1, None),
    ]
    scored = [
        make_request(100 + index, make_prompt(length), max_tokens, grammar, score_prompt=True, top_logprobs=2)
        for index, (length, max_tokens, grammar) in enumerate(cases)
    ]
    others = make_draftable_requests()[:4]
    completions = run_requests(engine, [*others[:2], *scored, *others[2:]])
    assert [completion.tokens for completion in completions[:2] + completions[-2:]] == [
        item.tokens for item in run_requests(engine, others)
    ]
    assert [(len(completion.tokens), completion.finish_reason) for completion in completions[2:-2]] == [
        *((0, "length"), (3, "length"), (0, "stop"), (0, "length"), (1, "length"))
    ]
    for item, completion in zip(scored, completions[2:], strict=False):
        first, *rest = item.prompt_tokens
        expected = compute_reference_logits(tiny.model, [first], rest).log_softmax(1)
        assert len(completion.prompt_logprobs) == len(rest)
        for row, token, score in zip(expected, rest, completion.prompt_logprobs, strict=False):
            assert score.logprob == pytest.approx(row[token].item(), abs=1e-3)
            assert [logprob for _, logprob in score.top] == pytest.approx(
                row.topk(2).values.tolist(), abs=1e-3
            )
