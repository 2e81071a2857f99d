"""The projections around attention: merged QKV, then head norms and rotary embedding in one kernel.

Attention itself still goes through transformers' attention interface, with the module's own options.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from server.kernels.interface import Array, AttentionConfig
from server.models.layers.linear import (
    ALL_OUTPUTS,
    LinearMethod,
    LinearPart,
    flatten_tokens,
    unflatten_tokens,
)
from server.models.layers.norm import match_rms_norm
from server.models.layers.verification import PROBE_TOKEN_COUNT, ProbeMethod, get_parameter_names, is_close

_RECORDING_ATTENTION = "gramserve_recording"
_ATTENTION_FUNCTIONS = AttentionInterface()
_CACHE_PARAMETERS = ("cache", "past_key_values")
_KNOWN_PARAMETERS = {
    *("hidden_states", "position_embeddings", "attention_mask", "position_ids", "cache_position"),
    *("use_cache", "output_attentions", *_CACHE_PARAMETERS),
}
_PROBE_POSITION_STEP = 200_000  # some models scale their queries only at large positions


@dataclass(frozen=True, slots=True)
class _Layout:
    heads: AttentionConfig
    parts: list[LinearPart]  # queries, keys, values, and then the output gate if there is one
    output: nn.Module
    has_gate: bool
    norms: Tensor | None
    epsilon: float
    rotary_factor: int = 0  # rotated elements for each column of `cos`: 1, 2, or 0 without rotary embedding


class FusedProjections:
    def __init__(self, module: Any, layout: _Layout, options: dict[str, Any], method: LinearMethod) -> None:
        """`options` are the keyword arguments that `module` adds for its attention function."""
        self.has_gate, self._options = layout.has_gate, options
        self._module, self._kernels = module, method.kernels
        self._heads, self._epsilon, self._rotary_factor = layout.heads, layout.epsilon, layout.rotary_factor
        self._norms = None if layout.norms is None else method.kernels.to_backend_array(layout.norms)
        self._parameter_names = get_parameter_names(type(module))
        self._qkv = method.load_linear(layout.parts)
        self.project_output = method.load_linear([(layout.output, ALL_OUTPUTS)])

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        kwargs.update(zip(self._parameter_names, args, strict=False))
        if any(kwargs.pop(name, None) is not None for name in _CACHE_PARAMETERS):
            raise ValueError("fused projections do not update transformers' cache")
        states, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
        convert = self._kernels.to_backend_array
        tables = kwargs.pop("position_embeddings", None)
        cos_sin = (
            [flatten_tokens(convert, table) for table in tables] if self._rotary_factor and tables else []
        )
        projected, *qkv = self.project_inputs(flatten_tokens(convert, states), *cos_sin)
        by_head = [
            torch.as_tensor(heads.reshape(*states.shape[:2], *heads.shape[1:]).swapaxes(1, 2))
            for heads in qkv
        ]
        compute_attention = _ATTENTION_FUNCTIONS[self._module.config._attn_implementation]
        attended = compute_attention(self._module, *by_head, mask, **self._options | kwargs)[0]
        attended = attended.reshape(len(projected), -1)
        if self.has_gate:
            attended = attended * torch.as_tensor(projected[:, -attended.shape[1] :]).sigmoid()
        return unflatten_tokens(self.project_output(convert(attended.contiguous())), states), None

    def project_inputs(self, states: Array, cos: Array = None, sin: Array = None) -> tuple[Array, ...]:
        """Returns the merged projection, and the queries, keys and values as [tokens, heads, head_size]."""
        projected = self._qkv(states)
        rotary_size = 0 if cos is None else self._rotary_factor * cos.shape[1]
        if not rotary_size:
            cos = sin = None
        return projected, *self._kernels.split_qkv_and_apply_rope(
            projected, cos, sin, rotary_size, self._heads, self._norms, self._epsilon
        )


def fuse_projections(module: Any, method: LinearMethod, probe: ProbeMethod) -> FusedProjections | None:
    layout = _match_layout(module, method, probe)
    if layout is None:
        return None
    states = probe.create_states(layout.parts[0][0].in_features)
    positions = _PROBE_POSITION_STEP * torch.arange(PROBE_TOKEN_COUNT, device=probe.device)[None]
    # The width of the model's rotary tables is not known here, so try each that the module accepts.
    widths = (layout.heads.head_size, layout.heads.head_size // 4 * 2, layout.heads.head_size // 2)
    tables = [tuple(probe.create_random(2, 1, PROBE_TOKEN_COUNT, width)) for width in dict.fromkeys(widths)]
    trials = []
    with _use_recording_attention(module.config):
        for position_embeddings in [*tables, None]:
            inputs: dict[str, Any] = {"hidden_states": states, "position_embeddings": position_embeddings}
            inputs |= {"attention_mask": _Recording(probe), "position_ids": positions}
            output = probe.run_original(module, **inputs)
            if isinstance(output, tuple) and len(output) == 2 and len(inputs["attention_mask"].calls) == 1:
                trials.append((inputs, output[0]))
        if not any(inputs["position_embeddings"] for inputs, _ in trials):
            return None
        options = trials[0][0]["attention_mask"].calls[0][1]
        options = {name: value for name, value in options.items() if name not in _KNOWN_PARAMETERS}
        for rotary_factor in (1, 0, 2):
            layout = replace(layout, rotary_factor=rotary_factor)
            candidate = FusedProjections(module, layout, options, probe)
            if all(_passes_trial(candidate, *trial) for trial in trials):
                return FusedProjections(module, layout, options, method)
    return None


def _match_layout(module: Any, method: LinearMethod, probe: ProbeMethod) -> _Layout | None:
    head_size = getattr(module, "head_dim", None)
    if not isinstance(head_size, int) or not hasattr(module, "config"):
        return None
    if not _KNOWN_PARAMETERS.issuperset(get_parameter_names(type(module))):
        return None
    children: dict[str, Any] = dict(module.named_children())
    output = children.pop("o_proj", None) or children.pop("out_proj", None)
    names = ("qkv_proj",) if "qkv_proj" in children else ("q_proj", "k_proj", "v_proj")
    inputs = [children.pop(name, None) for name in names]
    if not all(map(method.can_load, [output, *inputs])):
        return None
    parts = [(linear, ALL_OUTPUTS) for linear in inputs]
    query_width, total_width = output.in_features, sum(linear.out_features for linear in inputs)
    head_count, has_gate = (
        query_width // head_size,
        len(inputs) == 3 and inputs[0].out_features == 2 * query_width,
    )
    if has_gate:  # each head's query is followed by its gate
        blocks = [
            (inputs[0], slice(start, start + head_size)) for start in range(0, 2 * query_width, head_size)
        ]
        parts = [*blocks[::2], *parts[1:], *blocks[1::2]]
    kv_head_count, remainder = divmod(total_width - query_width * (1 + has_gate), 2 * head_size)
    layout = _Layout(
        AttentionConfig(head_count, kv_head_count, head_size, 1.0), parts, output, has_gate, None, 0.0
    )
    if remainder or kv_head_count < 1:
        return None
    if not children:
        return layout
    query_norm, key_norm = (
        match_rms_norm(
            children.pop(f"{prefix}_norm", None) or children.pop(f"{prefix}_layernorm", nn.Identity()), probe
        )
        for prefix in "qk"
    )
    if children or query_norm is None or key_norm is None:
        return None
    weights = [norm.weight for norm in (query_norm, key_norm) if norm.weight is not None]
    if [len(weight) for weight in weights] != [head_size] * 2:
        return None
    return replace(layout, norms=torch.stack(weights), epsilon=query_norm.epsilon)


def _passes_trial(candidate: FusedProjections, inputs: dict[str, Any], expected_output: Tensor) -> bool:
    calls = inputs["attention_mask"].calls
    try:
        output = candidate(**inputs)[0]
    except RuntimeError:  # the rotary size exceeds the head size
        return False
    return all(map(is_close, [*calls[-1][0], output], [*calls[0][0], expected_output]))


class _Recording:
    """Passed as the attention mask, which the module must hand to its attention function unchanged."""

    def __init__(self, probe: ProbeMethod) -> None:
        self.calls: list[tuple[tuple[Tensor, ...], dict[str, Any]]] = []
        self._probe = probe
        self._output: Tensor | None = None

    def record_call(self, qkv: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
        self.calls.append((qkv, options))
        if self._output is None:
            self._output = self._probe.create_random(*qkv[0].transpose(1, 2).shape)
        return self._output.clone()


def _record_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Recording, **options: Any
) -> tuple[Tensor, None]:
    return attention_mask.record_call((query, key, value), options), None


@contextmanager
def _use_recording_attention(config: Any) -> Iterator[None]:
    previous, config._attn_implementation = config._attn_implementation, _RECORDING_ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = previous


AttentionInterface.register(_RECORDING_ATTENTION, _record_attention)
