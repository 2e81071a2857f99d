"""Which modules are fused, and that fused and unfused modules both compute what transformers does."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from server.kernels.backends import load_cpu_backend
from server.models.fused_model import FusedModel
from server.models.layers.fusion import fuse_modules
from server.models.loading import load_model, open_checkpoint
from server.models.weight_files import WeightLoader
from server.models.weights import load_pretrained_module
from tests.support.engine_harness import make_prompt
from tests.support.model_families import ALTERNATING, EXPERTS, check_family, save_family

CPU = torch.device("cpu")
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
GATED_ATTENTION = {"layer_types": ["full_attention"] * 2, "head_dim": 32, **EXPERTS}
NEMOTRON = {"hybrid_override_pattern": "*E", "num_hidden_layers": ..., "n_routed_experts": 4, "head_dim": 16}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
LLAMA4 = {**LOCAL_EXPERTS, "head_dim": 16, "intermediate_size_mlp": 32, "no_rope_layer_interval": 2}

# The model type, its options, and the expected number of modules with each fused implementation.
CASES = {
    "offset-norms-and-gelu": (
        "gemma3_text",
        ALTERNATING,
        {"FusedRMSNorm": 13, "FusedMLP": 2, "FusedProjections": 2},
    ),
    "merged-and-partial-rotary": (
        "phi3",
        {"partial_rotary_factor": 0.5},
        {"FusedMLP": 2, "FusedProjections": 2},
    ),
    "gated-attention": ("qwen3_next", GATED_ATTENTION, {"FusedProjections": 2, "FusedExperts": 2}),
    "ungated-experts": ("nemotron_h", NEMOTRON, {"FusedExperts": 1, "FusedMLP": 0}),
    "input-scaled-experts": ("llama4_text", LLAMA4, {"InputScaledMoE": 2}),
    "conv1d": ("gpt2", {}, {"PackedLinear": 9, "FusedRMSNorm": 0}),
    # These have the structure of a pattern, but compute something else.
    "exact-gelu": ("llama", {"hidden_act": "gelu"}, {"FusedMLP": 0, "FusedProjections": 2}),
    "clamped-qkv": ("olmo", {"clip_qkv": 8.0}, {"FusedProjections": 0, "FusedRMSNorm": 0}),
    "interleaved-rotary-and-layer-norm": ("cohere", {}, {"FusedProjections": 0, "FusedRMSNorm": 0}),
    "position-scaled-queries": ("ministral3", {"head_dim": 16}, {"FusedProjections": 0}),
}


def save_bfloat16_family(directory, model_type, **options):
    """Returns transformers' float32 model of the saved bfloat16 weights."""
    save_family(directory, model_type, **options)
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(
        directory / "bfloat16"
    )
    (directory / "bfloat16" / "model.safetensors").replace(directory / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, experts_implementation="eager"
    )


def load_fused_module(directory, kernels):
    loader = WeightLoader(CPU, torch.float32)
    module = load_pretrained_module(str(directory), None, AutoConfig.from_pretrained(directory), loader)
    fuse_modules(module.requires_grad_(False), kernels, loader, uses_own_cache=False)
    return module


@pytest.mark.parametrize("name", CASES)
@torch.inference_mode()
def test_patterns_apply_only_where_they_equal_the_module(tmp_path, name):
    model_type, options, expected_counts = CASES[name]
    reference = save_bfloat16_family(tmp_path, model_type, **options)
    module = load_fused_module(tmp_path, load_cpu_backend())
    counts = Counter(type(child.forward).__name__ for child in module.modules())
    assert {kind: counts[kind] for kind in expected_counts} == expected_counts
    inputs = {"input_ids": torch.tensor([make_prompt(20)]), "use_cache": False}
    torch.testing.assert_close(module(**inputs).logits, reference(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "is_fused"),
    [
        ("granitemoe", LOCAL_EXPERTS | MULTIPLIERS, True),
        ("granite", MULTIPLIERS | {"tie_word_embeddings": True}, True),
        ("gemma", {"head_dim": 16}, True),
        ("llama", MULTIPLIERS, False),  # Llama ignores these options
        ("gpt_oss", LOCAL_EXPERTS | ALTERNATING, False),  # biased, transposed, interleaved, custom gate
    ],
)
def test_engine_equals_transformers_on_bfloat16_weights(tmp_path, model_type, options, is_fused):
    save_bfloat16_family(tmp_path, model_type, **options)
    with torch.inference_mode():
        model = load_model(open_checkpoint(str(tmp_path)), CPU, torch.float32, load_cpu_backend(), False)
    assert isinstance(model, FusedModel) == is_fused
    check_family(tmp_path)


@torch.inference_mode()
def test_output_head_of_transformers_model_skips_masked_tokens(tmp_path):
    save_family(tmp_path, "gemma2", **ALTERNATING, final_logit_softcapping=3.0)
    model = load_model(open_checkpoint(str(tmp_path)), CPU, torch.float32, load_cpu_backend(), False)
    hidden_states, masks = torch.randn(2, 64), torch.zeros((2, 10), dtype=torch.int32)
    masks[:, 1] = -1
    masked, unmasked = model.compute_logits(hidden_states, masks.numpy()), model.compute_logits(hidden_states)
    torch.testing.assert_close(masked[:, 32:64], unmasked[:, 32:64])
    assert not masked[:, 64:].any() and unmasked.all()


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["gated-attention", "ungated-experts", "input-scaled-experts"])
@torch.no_grad()
def test_expert_blocks_use_no_operator_that_synchronizes_with_the_host(tmp_path, name):
    model_type, options, _ = CASES[name]
    module = load_fused_module(save_family(tmp_path, model_type, **options), load_cpu_backend())
    block = next(child for child in module.modules() if hasattr(child, "experts"))
    with OperatorRecorder() as recorder:
        block(torch.randn(1, 5, 64))
    tags = {tag for operator in recorder.operators for tag in operator.tags}
    assert torch.ops.aten.topk.default in recorder.operators
    assert tags.isdisjoint({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
