"""Replacements for the methods of transformers' modules that mix tokens through a recurrent state.

Each reads its module's projections when it runs, so those may be replaced afterwards.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from server.kernels.backends import KernelBackend
from server.kernels.recurrent_interface import GatedNormConfig, RecurrentCache, RecurrentMetadata, ScanConfig
from server.models.cache_specs import RecurrentCacheSpec
from server.models.interface import UnsupportedModelError


@dataclass(frozen=True, slots=True)
class RecurrentBatch:
    """Reaches each layer through the model's keyword arguments, as `recurrent_batch`."""

    kernels: KernelBackend
    caches: list[RecurrentCache]  # parallel to `ModelSpec.recurrent_specs`
    metadata: RecurrentMetadata | None  # None if the model has no recurrent layers
    used_cache_indices: list[int] = field(default_factory=list)

    def take_cache(self, index: int) -> RecurrentCache:
        self.used_cache_indices.append(index)
        return self.caches[index]


class RecurrentLayer(ABC):
    required_attributes: ClassVar[tuple[str, ...]]  # that identify the module
    method_name: ClassVar[str] = "forward"
    spec: RecurrentCacheSpec

    def __init__(self, module: Any, cache_index: int) -> None:
        self._module = module
        self._cache_index = cache_index

    def __call__(
        self, hidden_states: Tensor, *_: object, recurrent_batch: RecurrentBatch | None = None, **__: object
    ) -> Tensor:
        if recurrent_batch is None:
            raise UnsupportedModelError("it does not pass keyword arguments to its recurrent layers")
        return self._compute_output(hidden_states, recurrent_batch)

    @abstractmethod
    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        """`inputs` and the result are [1, tokens, ...]."""

    def create_trial_inputs(self, random_values: Tensor) -> Tensor:
        """Valid inputs, from [1, tokens, `trial_width`] normal samples."""
        return random_values

    @property
    def trial_width(self) -> int:
        return (
            self._module.config.hidden_size if hasattr(self._module, "config") else self._module.hidden_size
        )

    def _gather_taps(self, inputs: Tensor, batch: RecurrentBatch, dilation: int = 1) -> Tensor:
        """Also stores `inputs`, [tokens, width], in the history."""
        kernels, history = batch.kernels, batch.take_cache(self._cache_index).history
        rows, tap_count = kernels.to_backend_array(inputs.contiguous()), self.spec.lookback // dilation + 1
        taps = kernels.gather_history(rows, history, batch.metadata, tap_count, dilation)
        kernels.store_history(rows, history, batch.metadata)
        return torch.as_tensor(taps)


class _ScanLayer(RecurrentLayer):
    def _configure(self, config: ScanConfig, norm: Any, norm_config: GatedNormConfig) -> None:
        if config.value_size % 16:
            raise UnsupportedModelError(
                f"its recurrent head size ({config.value_size}) is not a multiple of 16"
            )
        module, width = self._module, config.head_count * config.value_size
        self._config, self._norm_config = config, norm_config
        self._filters = _pack_filters(module.conv1d)
        decay_rates = -module.A_log.float().exp()
        skip_weights = torch.zeros_like(decay_rates) if config.has_delta_rule else module.D.float()
        self._head_parameters = torch.stack([decay_rates, module.dt_bias.float(), skip_weights])
        norm_weight = norm.weight.float() if norm_config.group_size else decay_rates.new_ones(1)
        self._norm_weight = norm_weight.repeat(width // len(norm_weight))
        state_shape = config.head_count, config.key_size, config.value_size
        self.spec = RecurrentCacheSpec(config.input_width, len(self._filters) - 2, state_shape)

    def _scan_and_gate(self, inputs: Tensor, gate: Tensor, batch: RecurrentBatch) -> Tensor:
        kernels, convert, cache = (
            batch.kernels,
            batch.kernels.to_backend_array,
            batch.take_cache(self._cache_index),
        )
        rows = convert(inputs[0].contiguous())
        values = kernels.convolve_and_scan(
            rows, convert(self._filters), convert(self._head_parameters), cache, self._config, batch.metadata
        )
        kernels.store_history(rows, cache.history, batch.metadata)
        gate_rows, norm_weight = convert(gate[0].contiguous()), convert(self._norm_weight)
        return torch.as_tensor(kernels.gated_rms_norm(values, gate_rows, norm_weight, self._norm_config))[
            None
        ]


class GatedDeltaNet(_ScanLayer):
    """With Qwen3.5's projections."""

    required_attributes: ClassVar[tuple[str, ...]] = ("conv1d", "A_log", "head_k_dim", "in_proj_qkv")
    norm_name = "norm"

    def __init__(self, module: Any, cache_index: int) -> None:
        super().__init__(module, cache_index)
        sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
        max_beta = 2.0 if getattr(module, "allow_neg_eigval", False) else 1.0
        norm = getattr(module, self.norm_name)
        has_sigmoid_gate = getattr(norm, "activation", None) == "sigmoid"
        self._configure(
            ScanConfig(*sizes, has_delta_rule=True, max_beta=max_beta),
            norm,
            GatedNormConfig(module.head_v_dim, norm.variance_epsilon, False, has_sigmoid_gate),
        )

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        module = self._module
        projected = torch.cat(
            [module.in_proj_qkv(inputs), module.in_proj_a(inputs), module.in_proj_b(inputs)], 2
        )
        return module.out_proj(self._scan_and_gate(projected, module.in_proj_z(inputs), batch))


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """With Qwen3-Next's projections, whose outputs are ordered by key head."""

    required_attributes = ("conv1d", "A_log", "head_k_dim", "in_proj_qkvz", "fix_query_key_value_ordering")

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        module = self._module
        parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(inputs), module.in_proj_ba(inputs))
        query, key, value, gate, beta, time_step = (part.flatten(2) for part in parts)
        projected = torch.cat([query, key, value, time_step, beta], 2)
        return module.out_proj(self._scan_and_gate(projected, gate, batch))


class UnmergedGatedDeltaNet(GatedDeltaNet):
    """With OLMo's projections, one for each input."""

    required_attributes = ("conv1d", "A_log", "head_k_dim", "q_proj", "a_proj", "g_proj", "o_norm")
    norm_name = "o_norm"

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        module = self._module
        projections = module.q_proj, module.k_proj, module.v_proj, module.a_proj, module.b_proj
        projected = torch.cat([projection(inputs) for projection in projections], 2)
        return module.o_proj(self._scan_and_gate(projected, module.g_proj(inputs), batch))


class Mamba2(_ScanLayer):
    required_attributes = ("conv1d", "A_log", "D", "in_proj", "n_groups", "ssm_state_size", "time_step_limit")

    def __init__(self, module: Any, cache_index: int) -> None:
        super().__init__(module, cache_index)
        sizes = module.num_heads, module.n_groups, module.ssm_state_size, module.head_dim
        min_time_step, max_time_step = map(float, module.time_step_limit)
        config = ScanConfig(*sizes, False, min_time_step=min_time_step, max_time_step=max_time_step)
        norm, norm_config = getattr(module, "norm", None), GatedNormConfig(0, 0.0, False, False)
        if norm is not None and not isinstance(norm, nn.Identity):
            group_size = getattr(norm, "group_size", len(norm.weight) // getattr(norm, "n_groups", 1))
            gates_before_norm = not getattr(norm, "norm_before_gate", False)
            norm_config = GatedNormConfig(group_size, norm.variance_epsilon, gates_before_norm, False)
        self._configure(config, norm, norm_config)
        self._output_scales = getattr(module, "mup_vector", None)  # Falcon-H1
        module.chunk_size = 16  # transformers pads the trial to this, at a cost that grows with its square

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        module = self._module
        if self._output_scales is None:
            projected = module.in_proj(inputs)
        else:
            projected = (module.in_proj(inputs * module.ssm_in_multiplier) * self._output_scales).to(
                inputs.dtype
            )
        gate, scan_inputs = projected.split([module.intermediate_size, self._config.input_width], 2)
        return module.out_proj(self._scan_and_gate(scan_inputs, gate, batch))


class _ConvolutionLayer(RecurrentLayer):
    convolution_name: ClassVar[str]

    def __init__(self, module: Any, cache_index: int) -> None:
        super().__init__(module, cache_index)
        convolution = getattr(module, self.convolution_name)
        filters = _pack_filters(convolution)
        self._weights, self._bias, self._dilation = filters[:-1, None], filters[-1], convolution.dilation[0]
        self.spec = RecurrentCacheSpec(convolution.in_channels, (len(self._weights) - 1) * self._dilation)

    def _convolve(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        taps = self._gather_taps(inputs[0], batch, self._dilation)
        return ((taps * self._weights).sum(0, keepdim=True) + self._bias).to(inputs.dtype)


class GatedShortConvolution(_ConvolutionLayer):
    """LFM2's."""

    required_attributes = ("conv", "in_proj", "out_proj")
    convolution_name = "conv"

    def __call__(self, hidden_states: Tensor, *_: object, **options: Any) -> Tensor:
        return self._compute_output(hidden_states, options.get("recurrent_batch") or options["seq_idx"])

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        input_gate, output_gate, values = self._module.in_proj(inputs).chunk(3, 2)
        return self._module.out_proj(output_gate * self._convolve(input_gate * values, batch))


class NgramConvolution(_ConvolutionLayer):
    """The dilated convolution over Qwen4's n-gram embeddings."""

    required_attributes = ("conv1d", "_short_conv", "ple_embedding")
    method_name = "_short_conv"
    convolution_name = "conv1d"

    @property
    def trial_width(self) -> int:
        return self.spec.width

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        return functional.silu(self._convolve(inputs, batch))


class NgramEmbedding(RecurrentLayer):
    """Gives the module each token's n-gram as a sequence of its own."""

    required_attributes = ("ngram_embedding", "ngram_size", "eos_token_id", "unigram_vocab_size")
    trial_width = 1

    def __init__(self, module: Any, cache_index: int) -> None:
        super().__init__(module, cache_index)
        self._embed_sequences = module.forward
        self.spec = RecurrentCacheSpec(1, module.ngram_size - 1, holds_token_ids=True)

    def create_trial_inputs(self, random_values: Tensor) -> Tensor:
        return (100 * random_values[..., 0]).long() % self._module.unigram_vocab_size

    def _compute_output(self, inputs: Tensor, batch: RecurrentBatch) -> Tensor:
        # After the XOR, the zeros before a sequence's start are the EOS tokens that the module pads with.
        eos_token = self._module.eos_token_id
        ngrams = self._gather_taps(inputs.int().T ^ eos_token, batch)[:, :, 0].T ^ eos_token
        return self._embed_sequences(ngrams, None)[None, :, -1]


def _pack_filters(convolution: Any) -> Tensor:
    """Float32 [taps + 1, channels], with the bias last."""
    weights = convolution.weight[:, 0].T
    bias = torch.zeros_like(weights[0]) if convolution.bias is None else convolution.bias
    return torch.cat([weights, bias[None]]).float().contiguous()
