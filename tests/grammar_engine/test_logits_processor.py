import random
import re

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

from grammar_engine import Grammar, GrammarError, Matcher, Vocabulary
from grammar_engine.logits_processor import GrammarLogitsProcessor
from tests.support.masks import get_allowed_tokens

PAD, END, OTHER_END = 0, 1, 2
TOKENS = [b"", b"", b"", *(bytes([byte]) for byte in b"abc012(),."), b"ab", b"12", b"),", b"\xc3", b"\xa9"]
VOCABULARY = Vocabulary(TOKENS, [END, OTHER_END])
WIDTH = 70  # the logits are wider than the vocabulary, and than its bitmask
LETTERS, DIGITS, LONG = r"\([abcé]{3,6}\)\.", r"[012]{2}(,[012]{2}){2}", r"\((ab,12,){4}[abc]{4}\)"
SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 3, "num_return_sequences": 3},
    "beams": {"num_beams": 4, "num_return_sequences": 4},
    "sampled-beams": {"do_sample": True, "num_beams": 3, "num_return_sequences": 2},
}
every_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def create_tiny_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": [END, OTHER_END]}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WIDTH, initializer_range=0.3, **sizes, **ids)).eval()


@pytest.fixture
def model():
    return create_tiny_model(0)


def create_processor(*patterns):
    return GrammarLogitsProcessor(
        [pattern and Grammar.from_regex(pattern) for pattern in patterns], VOCABULARY
    )


def encode_prompts(*prompts):
    """Padded on the left."""
    width = max(map(len, prompts))
    rows = [[TOKENS.index(character.encode()) for character in prompt] for prompt in prompts]
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows])


def generate_sequences(model, prompts, processor, **options):
    options = {"max_new_tokens": 40, "attention_mask": prompts != PAD, **options}
    return model.generate(prompts, logits_processor=[processor] if processor else None, **options)


def decode_outputs(sequences, prompt_length):
    texts = []
    for output in sequences[:, prompt_length:].tolist():
        end = next(index for index, token in enumerate(output) if token in VOCABULARY.end_tokens)
        assert all(TOKENS[token] for token in output[:end])
        texts.append(b"".join(TOKENS[token] for token in output[:end]).decode())
    return texts


def assert_outputs_match(sequences, prompt_length, *patterns):
    texts = decode_outputs(sequences, prompt_length)
    for row, text in enumerate(texts):
        assert re.fullmatch(patterns[row * len(patterns) // len(texts)], text)


@every_search
def test_each_prompt_of_a_padded_batch_follows_its_own_grammar(model, search):
    prompts = encode_prompts("a", "cab,12", "a")
    sequences = generate_sequences(model, prompts, create_processor(LETTERS, LONG, DIGITS), **search)
    assert_outputs_match(sequences, 6, LETTERS, LONG, DIGITS)


@every_search
def test_outputs_are_valid_with_fewer_sentences_than_beams(model, search):
    assert_outputs_match(
        generate_sequences(model, encode_prompts("a", "b"), create_processor("c", "0|12"), **search),
        1,
        "c",
        "0|12",
    )


def test_beam_search_finds_max_probability_sentence(model):
    prompt = encode_prompts("ab")
    sentences = [encode_prompts(f"ab{letter}{digit}") for letter in "abc" for digit in "012"]
    candidates = [torch.cat([ids, torch.tensor([[end]])], 1) for ids in sentences for end in (END, OTHER_END)]
    best = min(candidates, key=lambda ids: model(ids, labels=ids).loss.item())
    assert (
        generate_sequences(model, prompt, create_processor("[abc][012]"), num_beams=12).tolist()
        == best.tolist()
    )


def test_row_without_grammar_is_unconstrained(model):
    prompts = encode_prompts("abc", "012")
    mixed, unconstrained = (
        generate_sequences(model, prompts, create_processor(None, LONG)),
        generate_sequences(model, prompts, None),
    )
    length = min(mixed.shape[1], unconstrained.shape[1])
    assert mixed[0, :length].tolist() == unconstrained[0, :length].tolist()
    assert_outputs_match(mixed[1:], 3, LONG)


@every_search
def test_processor_is_reusable_across_calls(model, search):
    processor = GrammarLogitsProcessor(Grammar.from_regex(LETTERS), VOCABULARY)
    for texts in (["abc"], ["abc"], ["abc0"], ["a"], ["a,0", "b"], ["012" * 9], ["012" * 9 + "ba"]):
        prompts = encode_prompts(*texts)
        sequences = generate_sequences(model, prompts, processor, **search)
        assert_outputs_match(sequences, prompts.shape[1], LETTERS)
    next_turn = torch.cat([sequences[:1], encode_prompts("ab")], 1)
    assert_outputs_match(
        generate_sequences(model, next_turn, processor, **search), next_turn.shape[1], LETTERS
    )


def test_prompt_extended_by_one_token_restarts_grammar(model):
    processor = create_processor("[012]")
    for prompt in ("a", "ab", "abc", "ab", "ac"):
        token = generate_sequences(model, encode_prompts(prompt), processor, max_new_tokens=1)[0, -1]
        assert TOKENS[token] in (b"0", b"1", b"2")


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_an_unfinished_output_is_continued(model, search):
    processor = create_processor(LONG, "c")
    unfinished = generate_sequences(model, encode_prompts("a", "bc"), processor, max_new_tokens=6, **search)
    assert_outputs_match(generate_sequences(model, unfinished, processor, **search), 2, LONG, "c")


def test_matcher_constraint_continues_prompt_text(model):
    matcher = Matcher(Grammar.from_regex(DIGITS), VOCABULARY)
    assert matcher.advance_bytes(b"12,0")
    processor = GrammarLogitsProcessor(matcher, VOCABULARY)
    for _ in range(2):
        assert_outputs_match(generate_sequences(model, encode_prompts("c12,0"), processor), 1, DIGITS)
    assert not matcher.is_complete


@pytest.mark.parametrize("proposer", ["prompt lookup", "assistant"])
def test_speculative_decoding_preserves_output(model, proposer):
    options = (
        {"assistant_model": create_tiny_model(1)}
        if proposer == "assistant"
        else {"prompt_lookup_num_tokens": 4}
    )
    prompt, processor = encode_prompts("(ab,12,ab,0,(c"), create_processor(LONG)
    assert (
        generate_sequences(model, prompt, processor, **options).tolist()
        == generate_sequences(model, prompt, processor).tolist()
    )
    assert_outputs_match(
        generate_sequences(model, prompt, processor, do_sample=True, **options), prompt.shape[1], LONG
    )


@pytest.mark.parametrize("option", [{"min_new_tokens": 30}, {"no_repeat_ngram_size": 1}], ids=str)
def test_grammar_overrides_options_that_exclude_all_tokens(model, option):
    assert_outputs_match(
        generate_sequences(model, encode_prompts("c"), create_processor(LONG), do_sample=True, **option),
        1,
        LONG,
    )


def test_encoder_decoder_output_is_valid():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=WIDTH, decoder_start_token_id=PAD, **sizes)).eval()
    processor = create_processor(LETTERS, DIGITS)
    for search in ({}, {"num_beams": 2}):
        assert_outputs_match(
            generate_sequences(model, encode_prompts("abc", "0"), processor, **search), 1, LETTERS, DIGITS
        )


def test_masks_equal_new_matcher_after_reordering_and_rollback():
    rng, grammar = random.Random(0), Grammar.from_gbnf('root ::= ("(" root ")" | [abc] | "12" ",")*')

    def expected(output):
        matcher = Matcher(grammar, VOCABULARY)
        for token in output:
            if token in VOCABULARY.end_tokens:
                return [END, OTHER_END]
            if not matcher.advance(token):
                matcher = Matcher(grammar, VOCABULARY)
        return get_allowed_tokens(matcher, VOCABULARY)

    processor, outputs = GrammarLogitsProcessor(grammar, VOCABULARY), [[]] * 3
    for _ in range(400):
        scores = torch.randn(3, WIDTH)
        original = scores.clone()
        masked = processor(torch.tensor([[5, 6, *output] for output in outputs]), scores)
        assert torch.equal(scores, original)
        assert torch.equal(masked[masked.isfinite()], scores[masked.isfinite()])
        assert [row.isfinite().nonzero()[:, 0].tolist() for row in masked] == list(map(expected, outputs))
        prefix_length = max(0, len(outputs[0]) - rng.choice([0, 0, 0, 0, 0, 1, 4]))
        parents = [output[:prefix_length] for output in rng.choice([outputs, rng.choices(outputs, k=3)])]
        outputs = [[*row, rng.choice(rng.choice([expected(row)] * 4 + [range(WIDTH)]))] for row in parents]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [6, 32, WIDTH])
def test_logits_of_any_dtype_and_width_are_masked(dtype, width):
    a, b, c = (TOKENS.index(letter) for letter in (b"a", b"b", b"c"))
    scores = torch.randn(width, 3).to(dtype).T
    scores[0, c] = torch.nan
    scores[1, [a, b]] = -torch.inf
    expected = scores.clone()
    expected[:2] = -torch.inf
    expected[0, [a, b]], expected[1, [a, b]] = scores[0, [a, b]], 0
    assert torch.equal(
        create_processor("[ab]", "[ab]", None)(encode_prompts("a", "a", "a"), scores), expected
    )


def test_token_outside_logits_width_is_not_allowed():
    with pytest.raises(GrammarError, match="row 1"):
        create_processor("a", "2")(encode_prompts("a", "a"), torch.zeros(2, 6))


def test_each_token_is_matched_once(monkeypatch):
    advanced, advance = [], Matcher.advance
    monkeypatch.setattr(Matcher, "advance", lambda *call: advanced.append(call) or advance(*call))
    processor, sequences = create_processor("[ab]*"), encode_prompts("c" + "a" * 200, "c" + "b" * 200)
    for length in range(1, 202):
        sequences = sequences.flip(0)
        processor(sequences[:, :length], torch.zeros(2, WIDTH))
    assert len(advanced) == 400


def test_invalid_arguments_are_rejected(model):
    with pytest.raises(ValueError, match=r"batch size \(3\) is not a multiple .* \(2\)"):
        generate_sequences(model, encode_prompts("a", "b", "c"), create_processor("a", "b"))
    with pytest.raises(ValueError, match="scores has 2 rows, expected 1"):
        create_processor("a")(encode_prompts("a"), torch.zeros(2, WIDTH))
    with pytest.raises(GrammarError, match="no token of this model encodes"):
        generate_sequences(model, encode_prompts("a"), create_processor("az"))
    with pytest.raises(TypeError, match="not str"):
        GrammarLogitsProcessor('root ::= "a"', VOCABULARY)
    with pytest.raises(TypeError, match="from_tokenizer"):
        GrammarLogitsProcessor(None, TOKENS)
    with pytest.raises(ValueError, match="no end token"):
        GrammarLogitsProcessor(None, Vocabulary(TOKENS, ()))
