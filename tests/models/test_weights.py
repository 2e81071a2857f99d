"""Checkpoint files as they are published: sharded, in mixed dtypes, quantised, multimodal, revised."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from server.engine.protocol import EngineConfig, EngineError
from server.engine.startup import start_engine
from server.kernels.backends import load_cpu_backend, load_reference_backend
from server.models.layers.fusion import fuse_modules
from server.models.weight_files import WeightLoader
from server.models.weights import create_random_module, load_pretrained_module
from tests.support.engine_harness import make_prompt, save_tiny_model
from tests.support.model_families import ALTERNATING, VISION, save_family

CPU = torch.device("cpu")
INPUTS = {"input_ids": torch.tensor([make_prompt(12)]), "use_cache": False}

pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture
def inference_mode():
    with torch.inference_mode():
        yield


def load_module(directory, kernels=None):
    loader = WeightLoader(CPU, torch.float32)
    module = load_pretrained_module(str(directory), None, AutoConfig.from_pretrained(directory), loader)
    fuse_modules(module.requires_grad_(False), kernels or load_cpu_backend(), loader, uses_own_cache=False)
    return module


def rewrite_weights(directory, convert):
    path = directory / "model.safetensors"
    save_file(convert({key: weight.clone() for key, weight in load_file(path).items()}), path)


@pytest.mark.parametrize("load_backend", [load_cpu_backend, load_reference_backend])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_dtypes_load_exactly_and_independently_of_the_file(tmp_path, dtype, load_backend):
    save_tiny_model(tmp_path, "mixtral", num_local_experts=4, tie_word_embeddings=True)
    float32_parts = ("norm", "gate.weight", "k_proj")
    rewrite_weights(
        tmp_path,
        lambda weights: {
            key: weight if any(part in key for part in float32_parts) else weight.to(dtype)
            for key, weight in weights.items()
        },
    )
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(**INPUTS).logits
    module, path = load_module(tmp_path, load_backend()), tmp_path / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(module(**INPUTS).logits, expected, atol=1e-4, rtol=1e-4)
    assert module.dtype == torch.float32 and module.get_input_embeddings().weight.table.dtype == dtype


@pytest.mark.parametrize("file_format", ["shards", "pickle"])
def test_other_file_layouts_load(tmp_path, file_format):
    model = save_tiny_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if file_format == "shards":
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    else:
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(
        load_module(tmp_path)(**INPUTS).logits, model(**INPUTS).logits, atol=1e-4, rtol=0
    )


def test_vision_tower_is_dropped_and_may_be_absent_from_the_files(tmp_path):
    save_family(tmp_path, "gemma3", VISION, **ALTERNATING)
    module = load_module(tmp_path)
    assert not any("vision_tower" in name for name, _ in module.named_modules())
    rewrite_weights(
        tmp_path, lambda weights: {key: weights[key] for key in weights if "vision_tower" not in key}
    )
    assert torch.equal(load_module(tmp_path)(**INPUTS).logits, module(**INPUTS).logits)


def test_random_matrices_are_bfloat16_and_other_tensors_initialized(tmp_path):
    config = save_tiny_model(tmp_path, "mixtral", num_local_experts=4, tie_word_embeddings=True).config
    module = create_random_module(config, WeightLoader(CPU, torch.float32))
    for parameter in module.parameters():
        if parameter.dim() == 1:
            assert (parameter == 1).all()
        else:
            assert parameter.dtype == torch.bfloat16 and parameter.float().std() == pytest.approx(
                0.2, rel=0.2
            )
    assert module.lm_head.weight is module.get_input_embeddings().weight
    assert module.model.rotary_emb.inv_freq[0] == 1


@pytest.mark.parametrize(
    ("filename", "content", "scheme"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ("config.json", {"quantization_config": {"group_size": 64, "bits": 4}}, "group_size"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "ModelOpt NVFP4"),
    ],
)
def test_quantised_checkpoint_error_names_the_scheme(tmp_path, filename, content, scheme):
    save_tiny_model(tmp_path)
    path = tmp_path / filename
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    with pytest.raises(EngineError, match=f"quantised with .*{scheme}"):
        start_engine(EngineConfig(str(tmp_path)))


def test_revision_selects_config_tokenizer_generation_config_and_weights(tmp_path, monkeypatch):
    """The hub's cache has only the revision, so any file that is read from `main` is missing."""
    commit, repository = "1" * 40, tmp_path / "models--owner--name"
    snapshot = repository / "snapshots" / commit
    save_tiny_model(snapshot)
    (snapshot / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.25}')
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    engine = start_engine(EngineConfig("owner/name", "cpu", revision="v2", kv_cache_tokens=64))
    assert engine.info.sampling_defaults == {"temperature": 0.25}
    with pytest.raises(EngineError, match="Cannot load the model 'owner/name'"):
        start_engine(EngineConfig("owner/name", "cpu"))
