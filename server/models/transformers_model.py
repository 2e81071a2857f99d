"""Runs a model on transformers' own code, with the engine's attention and matmuls swapped in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from server.kernels.backends import KernelBackend
from server.kernels.interface import Array
from server.models.inspection import Inspection, set_attention_implementation
from server.models.interface import ForwardBatch
from server.models.isolation_check import check_sequence_isolation
from server.models.layers.linear import use_token_masks
from server.models.layers.recurrent import RecurrentBatch

# No mask function is registered under this name, so transformers builds no masks.
_PAGED_ATTENTION = "gramserve"


class TransformersModel:
    """`forward` runs the backbone. `compute_logits` runs the whole model with an identity as its backbone.

    The model's own code thus applies whatever follows its output head, such as a scale or a soft cap.
    """

    def __init__(self, model: Any, inspection: Inspection, kernels: KernelBackend) -> None:
        self.spec = inspection.spec
        self._model = model
        self._attention_layers = inspection.attention_layers
        self._kernels = kernels
        dtype, device = model.dtype, model.device
        set_attention_implementation(model, _PAGED_ATTENTION)
        backbone = _find_backbone(model)
        self._run_backbone, backbone.forward = backbone.forward, _return_embeddings  # type: ignore[method-assign]
        check_sequence_isolation(self, kernels, dtype, device)

    def forward(self, batch: ForwardBatch) -> Tensor:
        attention_layers = iter(self._attention_layers)

        def compute_attention(query: Tensor, key: Tensor, value: Tensor, indexer_inputs: object) -> Tensor:
            return next(attention_layers).forward(query, key, value, indexer_inputs, batch, self._kernels)

        inputs = {"input_ids": batch.token_ids.long()[None]}
        if batch.embeddings is not None:
            inputs = {"inputs_embeds": batch.embeddings[None]}
        output = self._run_backbone(
            **inputs,
            position_ids=batch.positions.long()[None],
            use_cache=False,
            compute_attention=compute_attention,
            recurrent_batch=RecurrentBatch(self._kernels, batch.recurrent_caches, batch.recurrent),
        )
        return output[0][0].index_select(0, batch.output_indices)

    def compute_logits(self, hidden_states: Tensor, masks: Array | None = None) -> Tensor:
        with use_token_masks(self._model.get_output_embeddings(), masks, self.spec.vocabulary_size):
            return self._model(inputs_embeds=hidden_states[None], use_cache=False).logits[0]


class _BackboneOutput:
    """Replaces any of transformers' output classes. Fields other than the hidden states are None."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.last_hidden_state = hidden_states

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _return_embeddings(*_: object, inputs_embeds: Tensor, **__: object) -> _BackboneOutput:
    return _BackboneOutput(inputs_embeds)


def _find_backbone(model: Any) -> nn.Module:
    """The first submodel without the output head that `forward` calls, which is not always `base_model`."""

    class BackboneCalledError(Exception):
        pass

    def stop_at_call(module: nn.Module, _: object) -> None:
        raise BackboneCalledError(module)

    output_head = model.get_output_embeddings()
    submodels = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and module is not model and output_head not in module.modules()
    ]
    hooks = [module.register_forward_pre_hook(stop_at_call) for module in submodels]
    try:
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device))
    except BackboneCalledError as called:
        return called.args[0]
    finally:
        for hook in hooks:
            hook.remove()
    return model.base_model


def _run_paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    compute_attention: Callable[..., Tensor],
    indexer_inputs: object = None,
    **_: object,
) -> tuple[Tensor, None]:
    token_major = (states[0].transpose(0, 1) for states in (query, key, value))
    return compute_attention(*token_major, indexer_inputs)[None], None


AttentionInterface.register(_PAGED_ATTENTION, _run_paged_attention)
