"""Runs pre-norm decoders, such as Llama's, without transformers' code between the kernels.

It calls the same fused modules as `TransformersModel`, but converts no arrays to tensors between them, fuses
the residual additions into the norms, and skips the tokens of the last layer that nothing reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from server.kernels.backends import KernelBackend
from server.kernels.interface import Array
from server.models.inspection import Inspection
from server.models.interface import ForwardBatch
from server.models.isolation_check import check_sequence_isolation
from server.models.layers.linear import PackedLinear
from server.models.layers.mlp import FusedMLP
from server.models.layers.norm import FusedRMSNorm
from server.models.layers.projections import FusedProjections
from server.models.layers.verification import is_close, override_forwards

_PROBE_TOKENS = [3, 4, 5]
_PROBE_POSITIONS = [0, 7, 30]
_PROBE_LOGIT_SCALE = 100.0  # large enough to reveal a soft cap


@dataclass(frozen=True, slots=True)
class _Decoder:
    """The modules of a model that has the expected structure."""

    embedding: nn.Module
    rotary: nn.Module | None
    norms: list[Any]  # before each sublayer, and before the head
    sublayers: list[Any]  # attention and MLP modules, alternating
    head: Any
    embedding_scale: float
    update_scale: float
    logit_divisor: float


class FusedModel:
    def __init__(self, decoder: _Decoder, inspection: Inspection, kernels: KernelBackend) -> None:
        self.spec = inspection.spec
        self._decoder, self._kernels = decoder, kernels
        self._norms = [(norm.forward.weight, norm.forward.epsilon) for norm in decoder.norms]
        self._layers = [
            (attention.forward, layer.config, self._get_array_function(mlp))
            for attention, mlp, layer in zip(
                decoder.sublayers[::2], decoder.sublayers[1::2], inspection.attention_layers, strict=True
            )
        ]

    def forward(self, batch: ForwardBatch) -> Tensor:
        decoder, kernels, convert = self._decoder, self._kernels, self._kernels.to_backend_array
        embeddings = decoder.embedding(batch.token_ids) if batch.embeddings is None else batch.embeddings
        residual, norms, scale = (
            convert(embeddings * decoder.embedding_scale),
            iter(self._norms),
            decoder.update_scale,
        )
        cos_sin = [convert(table[0].contiguous()) for table in _compute_cos_sin(decoder, batch.positions)]
        states = kernels.rms_norm(residual, *next(norms))
        layers = zip(self._layers, batch.caches, batch.attention, strict=True)
        for (projections, config, compute_mlp), cache, metadata in layers:
            _, query, key, value = projections.project_inputs(states, *cos_sin)
            attended = kernels.paged_attention(query, key, value, cache, config, metadata)
            if projections is self._layers[-1][0]:  # nothing reads the other tokens from here on
                attended, residual = (
                    convert(torch.as_tensor(array).index_select(0, batch.output_indices))
                    for array in (attended, residual)
                )
            update = projections.project_output(attended.reshape(len(attended), -1))
            states = kernels.fused_add_rms_norm(residual, update, *next(norms), scale)
            states = kernels.fused_add_rms_norm(residual, compute_mlp(states), *next(norms), scale)
        return torch.as_tensor(states)

    def compute_logits(self, hidden_states: Tensor, masks: Array | None = None) -> Tensor:
        logits = self._decoder.head.forward.matmul(self._kernels.to_backend_array(hidden_states), masks)
        if self._decoder.logit_divisor != 1:
            logits /= self._decoder.logit_divisor
        return torch.as_tensor(logits)

    def _get_array_function(self, mlp: nn.Module) -> Callable[[Array], Array]:
        if isinstance(mlp.forward, FusedMLP):
            return mlp.forward.compute_output
        return lambda states: self._kernels.to_backend_array(
            mlp(torch.as_tensor(states)[None])[0].contiguous()
        )


def fuse_model(model: Any, inspection: Inspection, kernels: KernelBackend) -> FusedModel | None:
    """Returns None unless `model` has the expected structure and computes what `FusedModel` would."""
    decoder = _match_decoder(model)
    if decoder is None or len(inspection.spec.cache_specs) != len(decoder.sublayers) // 2:
        return None
    if inspection.spec.recurrent_specs:
        return None
    if any(layer.sinks is not None or layer.temperature for layer in inspection.attention_layers):
        return None
    try:
        is_equivalent = _check_data_flow(model, decoder)
    except Exception:  # whatever the model's code raises, it calls its modules in another way
        return None
    if not is_equivalent:
        return None
    fused = FusedModel(decoder, inspection, kernels)
    check_sequence_isolation(fused, kernels, model.dtype, model.device)  # an unfused MLP may mix tokens
    return fused


def _match_decoder(model: Any) -> _Decoder | None:
    backbone, head, config = (
        model.get_decoder(),
        model.get_output_embeddings(),
        model.config.get_text_config(),
    )
    if not all(hasattr(backbone, name) for name in ("embed_tokens", "layers", "norm")):
        return None
    norms, sublayers = [], []
    for layer in backbone.layers:
        children = dict(layer.named_children())
        norms += [children.pop(name, None) for name in ("input_layernorm", "post_attention_layernorm")]
        attention = children.pop("self_attn", None)
        if len(children) != 1 or not _is_plain_attention(attention):
            return None
        sublayers += [attention, *children.values()]
    norms.append(backbone.norm)
    if not all(isinstance(getattr(norm, "forward", None), FusedRMSNorm) for norm in norms):
        return None
    if not isinstance(getattr(head, "forward", None), PackedLinear):
        return None
    names = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
    scales = (float(getattr(config, name, None) or 1) for name in names)
    return _Decoder(
        backbone.embed_tokens, getattr(backbone, "rotary_emb", None), norms, sublayers, head, *scales
    )


def _is_plain_attention(module: Any) -> bool:
    projections = getattr(module, "forward", None)
    return isinstance(projections, FusedProjections) and not projections.has_gate


def _compute_cos_sin(decoder: _Decoder, positions: Tensor) -> tuple[Tensor, ...]:
    if decoder.rotary is None:
        return ()
    return decoder.rotary(positions.new_empty(0, dtype=torch.float32), positions[None])


def _check_data_flow(model: Any, decoder: _Decoder) -> bool:
    """Runs the model with random outputs for its sublayers and head, and checks the input of each."""
    tokens, positions = torch.tensor([_PROBE_TOKENS, _PROBE_POSITIONS], device=model.device)
    residual = decoder.embedding(tokens[None]) * decoder.embedding_scale
    generator = torch.Generator().manual_seed(0)

    def create_random(width: int, deviation: float) -> Tensor:
        return (deviation * torch.randn(1, len(tokens), width, generator=generator)).to(residual)

    deviation = float(residual.float().std()) / decoder.update_scale
    outputs = {module: create_random(residual.shape[-1], deviation) for module in decoder.sublayers}
    outputs[decoder.head] = create_random(decoder.head.out_features, _PROBE_LOGIT_SCALE)
    attention_modules, calls = set(decoder.sublayers[::2]), []

    def record_call(module: nn.Module, hidden_states: Tensor, **options: Any) -> Any:
        calls.append((module, hidden_states.clone(), options))
        return (outputs[module].clone(), None) if module in attention_modules else outputs[module].clone()

    with override_forwards({module: partial(record_call, module) for module in outputs}):
        logits = model(input_ids=tokens[None], position_ids=positions[None], use_cache=False).logits

    tolerance = 1e-5 if residual.dtype == torch.float32 else 3e-2
    cos_sin = _compute_cos_sin(decoder, positions)
    for (module, states, options), expected_module, norm in zip(calls, outputs, decoder.norms, strict=True):
        if module is not expected_module or not is_close(norm(residual), states, tolerance):
            return False
        if module in attention_modules:
            tables = zip(cos_sin, options.get("position_embeddings") or (), strict=True)
            if not all(is_close(*pair, tolerance) for pair in tables):
                return False
        elif options:
            return False
        if module is not decoder.head:
            residual = residual + outputs[module] * decoder.update_scale
    return is_close(outputs[decoder.head] / decoder.logit_divisor, logits, tolerance)
