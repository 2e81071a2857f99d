import math
from collections import Counter

import numpy as np
import pytest
import torch

from grammar_engine import Grammar, Matcher, Vocabulary
from server.engine.device import Device
from server.engine.protocol import ModelInfo
from server.engine.request_queue import RequestQueue
from server.engine.sampling.sampler import Sampler
from server.engine.sampling.token_masks import MaskBuilder
from server.engine.scheduler.output import NO_DRAFT, SamplingRows
from tests.support.engine_harness import make_request

# Six letters, two end tokens and two padding ids, which the model likes best.
VOCABULARY = Vocabulary([*(bytes([letter]) for letter in b"abcdef"), b"", b"", b"", b""], [6, 7])
WEIGHTS = [40, 20, 10, 8, 6, 1, 3, 2, 500, 500]
LAST_FOUR = Grammar.from_gbnf("root ::= [c-f]+")


def make_sequence(grammar=None, prompt=(0,), **sampling):
    queue = RequestQueue(ModelInfo("cpu", "float32", 10**6, VOCABULARY.size, VOCABULARY.end_tokens))
    return queue.create_sequence(make_request(0, list(prompt), grammar=grammar, **sampling))


def sample_first_tokens(sequences, earlier_output=()):
    """Each sequence's token and logprobs. `earlier_output` counts towards the penalties of the first."""
    device, slots = Device(torch.float32), np.arange(len(sequences))
    sampler, mask_builder = (
        Sampler(len(slots), VOCABULARY.size, device),
        MaskBuilder(VOCABULARY, range(8), (), device),
    )
    grammar_rows = np.flatnonzero([sequence.request.grammar is not None for sequence in sequences])
    masks = mask_builder.allocate(len(slots), grammar_rows)
    for row, mask in zip(grammar_rows, masks.grammar_masks, strict=True):
        Matcher(sequences[row].request.grammar, VOCABULARY).fill_bitmask(mask)
    mask_builder.restrict(
        masks, np.flatnonzero([sequence.request.sampling.min_tokens for sequence in sequences])
    )
    for slot, sequence in enumerate(sequences):
        sampler.add_sequence(slot, sequence)
    sampler.penalties.count_tokens(slots[:1], np.array([len(earlier_output)]), np.array(earlier_output, int))
    positions = np.array([len(sequence.prompt) for sequence in sequences])
    rows = SamplingRows(slots, np.ones_like(slots), slots, positions, np.full(len(slots), NO_DRAFT, np.int32))
    logits = torch.tensor(WEIGHTS).log().repeat(len(slots), 1)
    sampled = sampler.sample(logits, rows, masks).verify_drafts(slots >= 0)
    return [
        (token, sampled.logprobs.get(slot, [None])[0]) for slot, token in enumerate(sampled.tokens.tolist())
    ]


def assert_distribution(tokens, weights):
    counts = Counter(tokens)
    expected = {token: len(tokens) * weight / sum(weights) for token, weight in enumerate(weights) if weight}
    assert set(counts) == set(expected)
    # Chi-squared with up to 7 degrees of freedom is over 30 once in 10,000 times.
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 30


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, WEIGHTS[:8]),
        ({"temperature": 2}, [math.sqrt(weight) for weight in WEIGHTS[:8]]),
        ({"temperature": 0}, [1]),
        ({"top_k": 3}, [40, 20, 10]),
        ({"top_p": 0.8}, [40, 20, 10, 8]),
        ({"top_p": 0.8, "top_k": 3}, [40, 20]),
        ({"temperature": 2, "top_p": 0.6, "temperature_last": True}, [math.sqrt(40), math.sqrt(20)]),
        ({"temperature": 2, "min_p": 0.3, "temperature_last": True}, [math.sqrt(40), math.sqrt(20)]),
        ({"min_p": 0.14}, [40, 20, 10, 8, 6]),
        ({"min_tokens": 1}, WEIGHTS[:6]),
        ({"grammar": LAST_FOUR}, [0, 0, 10, 8, 6, 1]),
        ({"grammar": LAST_FOUR, "top_k": 2}, [0, 0, 10, 8]),
        ({"grammar": LAST_FOUR, "top_k": 6}, [0, 0, 10, 8, 6, 1]),
        ({"grammar": LAST_FOUR, "top_p": 0.9}, [0, 0, 10, 8, 6]),
        ({"grammar": LAST_FOUR, "min_p": 0.7}, [0, 0, 10, 8]),
        ({"grammar": LAST_FOUR, "logit_bias": {0: 100, 6: 100, 9: 100, 5: math.log(9)}}, [0, 0, 10, 8, 6, 9]),
        ({"grammar": Grammar.from_gbnf("root ::= [ef]*"), "min_tokens": 1}, [0, 0, 0, 0, 6, 1]),
        ({"grammar": Grammar.from_gbnf("root ::= [ef]*")}, [0, 0, 0, 0, 6, 1, 3, 2]),
    ],
)
def test_distribution_over_seeds(options, weights):
    rows = sample_first_tokens([make_sequence(seed=seed, **options) for seed in range(5000)])
    assert_distribution([token for token, _ in rows], weights)


def test_distribution_over_the_positions_of_one_seed():
    rows = sample_first_tokens([make_sequence(prompt=[0] * length, seed=5) for length in range(1, 3000)])
    assert_distribution([token for token, _ in rows], WEIGHTS[:8])


def test_logprobs_follow_mask_and_penalties_but_not_temperature():
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    penalised = make_sequence(
        LAST_FOUR, [2], temperature=0.1, top_k=1, top_logprobs=9, logit_bias={3: -4}, **penalties
    )
    (token, logprobs), (_, none), (_, bare) = sample_first_tokens(
        [penalised, make_sequence(), make_sequence(temperature=0, top_logprobs=0)], earlier_output=[3, 3, 4]
    )

    logits = [math.log(10) / 2, math.log(8) / 2 - 4 - 0.5 - 2 * 0.25, math.log(6) / 2 - 0.5 - 0.25, 0]
    expected = dict(zip(range(2, 6), torch.tensor(logits).log_softmax(0).tolist(), strict=True))
    assert [item for item, _ in logprobs.top] == [2, 4, 5, 3]
    assert dict(logprobs.top) == pytest.approx(expected, abs=1e-5)
    assert (token, logprobs.logprob) == logprobs.top[0]
    assert none is None
    assert (bare.logprob, bare.top) == (pytest.approx(math.log(40 / 90)), [])


def test_penalty_window_counts_the_last_tokens_of_prompt_and_output():
    options = {"frequency_penalty": 1, "penalty_window": 3, "top_logprobs": 4}
    ((_, logprobs),) = sample_first_tokens(
        [make_sequence(LAST_FOUR, [2, 2, 5, 3], **options)], earlier_output=[3, 4]
    )
    logits = [math.log(10), math.log(8) - 2, math.log(6) - 1, 0]
    expected = dict(zip(range(2, 6), torch.tensor(logits).log_softmax(0).tolist(), strict=True))
    assert dict(logprobs.top) == pytest.approx(expected, abs=1e-5)
