"""Each family, on a tiny random model, equals transformers."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from server.engine.device import Device
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from server.kernels.backends import load_reference_backend
from server.models.inspection import inspect_model
from server.models.interface import UnsupportedModelError
from server.models.transformers_model import TransformersModel
from tests.engine.conftest import SimulatedGpu
from tests.support.engine_harness import save_tiny_model
from tests.support.model_families import (
    ATTENTION_FAMILIES,
    SUPPORTED,
    check_family,
    compare_with_transformers,
    save_attention_family,
    save_family,
)


class ForbidHostSync(TorchDispatchMode):
    """Fails at each operation that would wait for a GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags
        if operation is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in operation.tags
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", SUPPORTED)
def test_logprobs_equal_transformers(tmp_path, name):
    engine, error = compare_with_transformers(tmp_path, name, "cpu", "float32")
    assert error < 1e-3
    assert engine.info.max_context == (64 if name == "phi3" else 256)


@pytest.mark.parametrize("device_class", [Device, SimulatedGpu], ids=["cpu", "gpu-order"])
@pytest.mark.parametrize("name", ATTENTION_FAMILIES)
def test_attention_variant_equals_transformers_without_host_sync(tmp_path, name, device_class):
    engine = check_family(save_attention_family(tmp_path, name), device_class(torch.float32))
    with torch.inference_mode(), ForbidHostSync():
        engine.runner.profile_run()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("latent", [(((1, 40 + 8),), 0)] * 2),
        ("shared-kv-and-two-head-sizes", [(((2, 32), (2, 32)), 9), (((2, 48), (2, 48)), 0)]),
    ],
)
@torch.inference_mode()
def test_latent_and_shared_keys_are_cached_once(tmp_path, name, expected):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_attention_family(tmp_path, name))
    assert [(spec.tensor_shapes, spec.window) for spec in inspect_model(model).spec.cache_specs] == expected


def test_yarn_extends_max_context_beyond_max_position_embeddings(tmp_path):
    rope_parameters = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    save_family(tmp_path, "qwen3", head_dim=16, max_position_embeddings=40, rope_parameters=rope_parameters)
    check_family(tmp_path)  # with sequences of up to 72 tokens
    assert start_engine(EngineConfig(str(tmp_path), "cpu")).info.max_context == 128


def add_previous_token_in_last_mlp(model):
    model.model.layers[-1].mlp.register_forward_hook(lambda _, __, output: output + 0.1 * output.roll(1, 1))


def rotate_by_index_in_batch(model):
    def replace_positions(_, args, kwargs):
        return (args[0], torch.arange(args[0].shape[1])[None]), {}

    model.model.rotary_emb.register_forward_pre_hook(replace_positions, with_kwargs=True)


@pytest.mark.parametrize("modify_model", [add_previous_token_in_last_mlp, rotate_by_index_in_batch])
@torch.inference_mode()
def test_model_that_depends_on_batch_neighbours_is_rejected(tmp_path, modify_model):
    model = save_tiny_model(tmp_path)
    modify_model(model)
    with pytest.raises(UnsupportedModelError, match="mixes tokens outside attention"):
        TransformersModel(model, inspect_model(model), load_reference_backend())


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("bloom", {}, "bypasses"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "do not start at 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is not causal"),
    ],
)
@torch.inference_mode()
def test_unsupported_attention_is_rejected(tmp_path, model_type, options, message):
    with pytest.raises(UnsupportedModelError, match=message):
        inspect_model(save_tiny_model(tmp_path, model_type, **options))
