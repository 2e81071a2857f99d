"""What goes into the engine and what comes out. Imports no torch, so the front end can use it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # importing numba would delay every command, including --help
    from grammar_engine import Grammar

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    model: str  # a hub name or a directory
    device: str = "auto"
    dtype: str = "auto"
    random_weights: bool = False
    max_context: int | None = None  # tokens; None: the model's own, or as many as the KV cache holds
    max_sequences: int = 256  # running at once
    max_queue: int = 2048  # sequences that may wait beyond those; `EngineClient` rejects more
    max_step_tokens: int | None = None  # tokens in one forward pass; None: chosen for the device
    kv_cache_tokens: int | None = None  # None: sized from free memory
    drafts: bool = True  # speculative decoding
    prefix_cache: bool = True
    revision: str | None = None  # a branch, tag or commit of `model` on the hub


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What the engine reports once it is ready."""

    device: str
    dtype: str
    max_context: int  # the max token count of one request's prompt and output together
    vocabulary_size: int  # the width of the logits, which may exceed the tokenizer's size
    end_tokens: tuple[int, ...]
    # Fields of `Sampling` that the model's generation_config.json sets, for requests that omit them.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    top_logprobs: int | None = None  # None: no logprobs; 0: only the sampled token's
    finish_in_time: bool = False  # steer the grammar to a sentence within `max_tokens`, or fail at once
    score_prompt: bool = False  # also give the prompt's logprobs; needs `top_logprobs`
    explain: bool = False  # say with each logprob what the grammar did; needs `top_logprobs`
    # These two follow llama.cpp.
    temperature_last: bool = False  # `top_p` and `min_p` apply at temperature 1
    penalty_window: int = 0  # all three penalties count this many last tokens, of the prompt too; 0 is off

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate. A call with `n` choices or several prompts makes several."""

    id: int
    prompt_tokens: list[int]
    sampling: Sampling
    grammar: "Grammar | None" = None
    # Text and token ids that `grammar` consumes before the first output token, such as an assistant prefill.
    grammar_prefix: tuple[bytes | int, ...] = ()
    cache_namespace: bytes = b""  # only requests with equal namespaces share cached pages


@dataclass(frozen=True, slots=True)
class Explanation:
    """What the grammar did at one token."""

    forced: bool  # every sentence continues with this token's text
    overruled: int | None  # the argmax of the unmasked logits, if the mask excluded it


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), in descending order, all finite
    explanation: Explanation | None = None


class Output(NamedTuple):
    """The tokens that one step added to a request. The last `Output` has a `finish_reason`."""

    request_id: int
    tokens: list[int]  # an EOS token, if one was sampled, comes last
    logprobs: list[TokenLogprobs] | None = None  # one for each token
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # how much of the prompt came from the prefix cache
    steered: bool = False  # so far, `finish_in_time` has replaced a sampled token at least once
    # From the prompt's second token on, in consecutive pieces whose `Output`s have no tokens.
    prompt_logprobs: Sequence[TokenLogprobs] | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends one request."""

    request_id: int
    message: str
    caused_by_request: bool  # such as a grammar past its work limit, as opposed to a server error
    param: str | None = None  # this and the next as in `RequestError`
    code: str | None = None


Event = Output | Failure


@dataclass(slots=True)
class StepOutput:
    """The events of one step. Iterating yields each `Output`, then each `Failure`.

    Outputs are stored as columns, which are built from arrays and pickled without a loop over sequences.
    """

    request_ids: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)
    cached_token_counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of all outputs, concatenated
    # Sparse columns, by index into `request_ids`.
    finish_reasons: dict[int, FinishReason] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, Sequence[TokenLogprobs]] = field(default_factory=dict)
    steered_indices: set[int] = field(default_factory=set)
    failures: list[Failure] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.request_ids) + len(self.failures)

    def __iter__(self) -> Iterator[Event]:
        end = 0
        for index, request_id in enumerate(self.request_ids):
            start, end = end, end + self.token_counts[index]
            yield Output(
                request_id,
                self.tokens[start:end],
                self.logprobs.get(index),
                self.finish_reasons.get(index),
                self.cached_token_counts[index],
                index in self.steered_indices,
                self.prompt_logprobs.get(index),
            )
        yield from self.failures


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The first four are current values. The others count from the start."""

    running: int
    waiting: int
    free_pages: int  # pages that no request holds, whether or not they keep a cached prefix
    total_pages: int
    preemptions: int
    drafted_tokens: int = 0
    kept_draft_tokens: int = 0
    passes: int = 0
    pass_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    masks: int = 0
    mask_seconds: float = 0.0


class EngineError(Exception):
    """The engine cannot start. The message names the cause, for the person who started it."""
