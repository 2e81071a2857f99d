"""The messages between `EngineClient` and the engine process.

The client sends an `EngineConfig`, then `Submit` and `Abort` commands. The engine sends a `ModelInfo` or an
`EngineError`, then one `Update` for each step.
"""

from dataclasses import dataclass

from server.engine.protocol import EngineStats, Request, StepOutput


@dataclass(frozen=True, slots=True)
class Submit:
    requests: list[Request]


@dataclass(frozen=True, slots=True)
class Abort:
    request_ids: list[int]


@dataclass(frozen=True, slots=True)
class Update:
    events: StepOutput
    stats: EngineStats
