"""Tiny models, and ways to drive an engine."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grammar_engine import Grammar
from server.engine.protocol import Failure, Request, Sampling

EOS = 256  # the tiny tokenizer has a token for each byte, then this one
DIGITS = Grammar.from_gbnf("root ::= [0-9]{12}")
WORD = Grammar.from_gbnf("root ::= [a-z]+")
RECORDS = Grammar.from_gbnf(r"""root ::= ("{\"name\":" " "? "\"" [ab]{1,4} "\", \"n\": " [0-2] "}\n"){1,3}""")
TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large, so that every part of the model shows in the logits
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}


def save_byte_tokenizer(directory):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[EOS]).save_pretrained(
        directory
    )


def save_tiny_model(directory, model_type="llama", **changes):
    """Returns the model, with random weights and transformers' plainest attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:  # norms and biases start as ones and zeros
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    save_byte_tokenizer(directory)
    return model.eval()


def make_prompt(length, seed=0):
    return torch.randint(EOS, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def make_request(request_id, prompt, max_tokens=8, grammar=None, **sampling):
    return Request(request_id, prompt, Sampling(max_tokens, **{"seed": request_id, **sampling}), grammar)


def make_mixed_requests():
    prefix = make_prompt(40)
    options = [
        {"temperature": 0},
        {"top_p": 0.8, "top_k": 30},
        {"min_p": 0.1, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"grammar": DIGITS},
        {"grammar": WORD, "top_logprobs": 2},
    ]
    return [
        make_request(index, prefix[: 5 * index] + make_prompt(3, index), 40, seed=index, **options[index % 5])
        for index in range(10)
    ]


def make_draftable_requests():
    """Forced text and repetition give drafts to each way of sampling."""
    options = [
        {"temperature": 0},
        {"top_logprobs": 3},
        {"top_p": 0.8, "top_k": 2, "min_tokens": 40},
        {"repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 0.5, "top_logprobs": 2},
        {"grammar": None, "logit_bias": {5: 12, 6: 9}, "frequency_penalty": 0.05, "top_logprobs": 2},
    ]
    return [
        make_request(
            index, make_prompt(5 + 4 * index), 70, seed=index, **{"grammar": RECORDS, **options[index % 5]}
        )
        for index in range(10)
    ]


@dataclass
class Completion:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | Failure | None = None
    cached_tokens: int = 0
    steered: bool = False
    prompt_logprobs: list | None = None

    def add_event(self, event):
        assert self.finish_reason is None
        if isinstance(event, Failure):
            self.finish_reason = event
        else:
            if event.prompt_logprobs is not None:
                assert not self.tokens
                self.prompt_logprobs = [*(self.prompt_logprobs or ()), *event.prompt_logprobs]
            self.steered = event.steered
            self.tokens += event.tokens
            self.logprobs += event.logprobs or []
            self.finish_reason, self.cached_tokens = event.finish_reason, event.cached_tokens


def run_requests(engine, requests, steps_between=0):
    """Runs the requests to their ends, and returns a `Completion` for each."""
    completions = defaultdict(Completion)

    def step():
        for event in engine.step():
            completions[event.request_id].add_event(event)

    for item in requests:
        engine.add(item)
        for _ in range(steps_between):
            step()
    while engine.busy:
        step()
    assert engine.stats.free_pages == engine.stats.total_pages
    return [completions[item.id] for item in requests]


def decode_text(engine, completion):
    return b"".join(engine.vocabulary.token_bytes[token] for token in completion.tokens).decode()


@torch.inference_mode()
def compute_reference_logits(model, prompt, tokens):
    """transformers' logits at each position where one of `tokens` was sampled."""
    ids = torch.tensor([prompt + tokens[:-1]], device=model.device)
    return model(ids, use_cache=False).logits[0, len(prompt) - 1 :].float().cpu()


def measure_logprob_error(model, prompt, completion):
    """The largest difference from transformers among the logprobs of a completion from a tiny model."""
    expected = compute_reference_logits(model, prompt, completion.tokens)[:, : EOS + 1].log_softmax(1)
    return max(
        abs(logprob - row[token].item())
        for row, sampled, scores in zip(expected, completion.tokens, completion.logprobs, strict=True)
        for token, logprob in [(sampled, scores.logprob), *scores.top]
    )
