from dataclasses import replace

import pytest
import torch

from server.kernels.backends import load_reference_backend
from server.kernels.interface import AttentionConfig
from server.kernels.reference import attention
from tests.support.kernel_cases import (
    ATTENTION_CASES,
    INDEXER_CASES,
    AttentionCase,
    run_attention_case,
    run_indexer_case,
)


@pytest.mark.parametrize("window", [0, 7])
def test_reference_matches_causal_sdpa(window):
    passes = []

    def paged_attention(*arguments):
        passes.append([states.transpose(0, 1) for states in arguments[:3]])
        return attention.paged_attention(*arguments)

    output = run_attention_case(
        replace(load_reference_backend(), paged_attention=paged_attention),
        AttentionCase(AttentionConfig(6, 2, 8, 0.3, window), [(21, 50)], 4),
    )
    query, key, value = (torch.cat(states, 1) for states in zip(*passes, strict=True))
    visible = torch.ones(50, 50, dtype=torch.bool).tril().triu(1 - (window or 50))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(output, expected.transpose(0, 1)[21:])


@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_attention_matches_reference(kernels, name):
    expected = run_attention_case(load_reference_backend(), ATTENTION_CASES[name])
    output = run_attention_case(kernels, ATTENTION_CASES[name])
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_attention_matches_reference_in_half_precision(kernels):
    case = ATTENTION_CASES["one-long-sequence"]
    expected = run_attention_case(load_reference_backend(), case, torch.float16)
    torch.testing.assert_close(run_attention_case(kernels, case, torch.float16), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", INDEXER_CASES)
def test_selected_positions_match_reference(kernels, name):
    expected = run_indexer_case(load_reference_backend(), INDEXER_CASES[name])
    assert run_indexer_case(kernels, INDEXER_CASES[name]).tolist() == expected.tolist()
