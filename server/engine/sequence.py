"""A validated request, and the statuses that it passes through."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from server.engine.protocol import FinishReason, Request


class SequenceStatus(IntEnum):
    WAITING = 0  # holds no pages: not admitted yet, or preempted
    RUNNING = 1
    WAITING_FOR_MASK = 2  # the background matcher has it, so it is not scheduled
    FINISHED = 3  # its slot is free


class LogitBias(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, slots=True, eq=False)
class Sequence:
    """What never changes. Choices of one request share their arrays."""

    request: Request
    prompt: np.ndarray
    max_length: int  # of prompt and output together
    logit_bias: LogitBias | None = None
    deferred_finish_reason: FinishReason | None = None  # if it runs only for its prompt's logprobs

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def finishes_in_time(self) -> bool:
        return self.request.sampling.finish_in_time and self.request.grammar is not None
