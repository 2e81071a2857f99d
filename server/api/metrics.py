"""The Prometheus metrics. Label values come from fixed sets, never from a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from server.engine.process.client import EngineClient

_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_BUCKETS = (0.001, 0.002, 0.004, 0.006, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1)

# By field of `EngineStats`: the metric's name and help text.
_ENGINE_GAUGES = {
    "running": ("running_sequences", "Sequences in the batch."),
    "waiting": ("waiting_sequences", "Sequences in the queue."),
    "free_pages": ("kv_free_pages", "Pages of the KV cache that no sequence references."),
    "total_pages": ("kv_pages", "Pages of the KV cache."),
}
_ENGINE_COUNTERS = {
    "preemptions": ("preemptions", "Sequences preempted because no page was free."),
    "passes": ("passes", "Forward passes."),
    "pass_tokens": ("pass_tokens", "Tokens in forward passes."),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "cached_prompt_tokens": ("cached_prompt_tokens", "Tokens of prompts found in the prefix cache."),
    "drafted_tokens": ("drafted_tokens", "Draft tokens proposed."),
    "kept_draft_tokens": ("kept_draft_tokens", "Draft tokens accepted."),
    "masks": ("masks", "Token masks filled."),
    "mask_seconds": ("mask_seconds", "Time spent filling masks."),
}


@dataclass
class RequestSummary:
    """The outcome of one request."""

    status: int
    seconds: float
    error: str | None = None  # its `code`
    first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reasons: Mapping[str, int] | None = None  # choices, by reason


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        prometheus_client.disable_created_metrics()
        self._engine = engine
        registry = self._registry = CollectorRegistry()
        self.open_requests = Gauge("gramserve_open_requests", "HTTP requests in progress.", registry=registry)
        self._requests = Counter(
            "gramserve_requests", "Requests, by route and status.", ["route", "status"], registry=registry
        )
        self._choices = Counter(
            "gramserve_choices", "Choices, by finish reason.", ["finish_reason"], registry=registry
        )
        self._tokens = Counter("gramserve_completion_tokens", "Tokens generated.", registry=registry)
        self._request_seconds = Histogram(
            "gramserve_request_seconds",
            "Time from arrival to the end of a successful response.",
            ["route"],
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._first_token_seconds = Histogram(
            "gramserve_first_token_seconds",
            "Time from arrival to the first token.",
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._token_seconds = Histogram(
            "gramserve_token_seconds",
            "A request's mean time for each later token of one choice.",
            buckets=_TOKEN_BUCKETS,
            registry=registry,
        )

    def record_request(self, route: str, summary: RequestSummary) -> None:
        self._requests.labels(route, summary.status).inc()
        if summary.status == 200:
            self._request_seconds.labels(route).observe(summary.seconds)
        if not summary.finish_reasons:
            return
        for reason, count in summary.finish_reasons.items():
            self._choices.labels(reason).inc(count)
        if summary.completion_tokens and summary.first_token_seconds:
            self._tokens.inc(summary.completion_tokens)
            self._first_token_seconds.observe(summary.first_token_seconds)
            decode_token_count = summary.completion_tokens / sum(summary.finish_reasons.values()) - 1
            if decode_token_count >= 1:
                self._token_seconds.observe(
                    (summary.seconds - summary.first_token_seconds) / decode_token_count
                )

    async def collect(self) -> list[Metric]:
        engine = [
            family(f"gramserve_{name}", help_text, getattr(self._engine.stats, field))
            for family, fields in (
                (GaugeMetricFamily, _ENGINE_GAUGES),
                (CounterMetricFamily, _ENGINE_COUNTERS),
            )
            for field, (name, help_text) in fields.items()
        ]
        # The global registry has the compiler's, and those of the process.
        return [*engine, *self._registry.collect(), *prometheus_client.REGISTRY.collect()]


def encode_metrics(metrics: list[Metric]) -> bytes:
    collector: Any = SimpleNamespace(collect=lambda: metrics)
    return prometheus_client.generate_latest(collector)
