import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from grammar_engine import Grammar
from server.engine.device import check_triton_toolchain, choose_cuda_dtype
from server.engine.protocol import EngineConfig, EngineError
from server.engine.startup import start_engine
from tests.support.engine_harness import EOS, make_prompt, make_request, measure_logprob_error, run_requests


@pytest.fixture
def directory(tiny, tmp_path):
    return shutil.copytree(tiny.directory, tmp_path / "model")


def update_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "./no/such/model"}, "no such directory"),
        ({"device": "tpu"}, "Unknown device 'tpu'"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"dtype": "int4"}, "Unknown dtype 'int4'"),
        ({"max_sequences": 0}, "max_sequences must be at least 1"),
        ({"max_context": 257}, "the model's is 256"),
        ({"max_context": 100, "kv_cache_tokens": 64}, r"capacity \(64 tokens\)"),
    ],
)
def test_invalid_setting_gets_a_short_message(tiny, options, message):
    with pytest.raises(EngineError, match=message) as caught:
        start_engine(EngineConfig(**{"model": tiny.directory, **options}))
    assert len(str(caught.value)) < 200


def test_remote_code_never_runs(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    update_json(directory / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(EngineError, match="runs no code"):
        start_engine(EngineConfig(str(directory)))
    assert not (directory / "ran").exists()


def test_missing_or_damaged_weights_are_rejected(directory):
    path = directory / "model.safetensors"
    weights = {
        name: weight.clone() for name, weight in load_file(path).items() if name != "model.norm.weight"
    }
    save_file(weights, path)
    with pytest.raises(EngineError, match=r"lack .*model\.norm\.weight"):
        start_engine(EngineConfig(str(directory)))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(EngineError, match="Cannot load"):
        start_engine(EngineConfig(str(directory)))


def test_random_weights_need_no_weights(directory):
    (directory / "model.safetensors").unlink()
    (directory / "generation_config.json").unlink()
    engine = start_engine(EngineConfig(str(directory), random_weights=True))
    assert len(run_requests(engine, [make_request(0, [1], 4, min_tokens=4)])[0].tokens) == 4


def test_eos_tokens_of_all_files_stop_generation(directory):
    update_json(directory / "config.json", eos_token_id=10)
    update_json(directory / "generation_config.json", eos_token_id=[11, 12])
    engine = start_engine(EngineConfig(str(directory)))
    assert engine.info.end_tokens == (10, 11, 12, EOS)
    completions = run_requests(
        engine, [make_request(token, [1], logit_bias={token: 100}) for token in engine.info.end_tokens]
    )
    assert [(*completion.tokens, completion.finish_reason) for completion in completions] == [
        (token, "stop") for token in (10, 11, 12, EOS)
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_on_a_cpu(tiny, dtype):
    engine = start_engine(EngineConfig(tiny.directory, device="cpu", dtype=dtype))
    (completion,) = run_requests(engine, [make_request(0, make_prompt(20), temperature=0, top_logprobs=0)])
    assert engine.info.dtype == dtype and measure_logprob_error(tiny.model, make_prompt(20), completion) < 0.3


@pytest.mark.parametrize(
    ("name", "is_unused"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", False),
        ("mtp.layers.0.weight", True),
        ("model.visual.weight", True),
        ("model.layers.2.eh_proj.weight", True),
        ("model.layers.1.eh_proj.weight", False),
    ],
)
def test_ignored_weights_are_rejected_unless_known_to_be_unused(directory, name, is_unused):
    path = directory / "model.safetensors"
    save_file({key: weight.clone() for key, weight in load_file(path).items()} | {name: torch.ones(1)}, path)
    if is_unused:
        assert start_engine(EngineConfig(str(directory))).info.max_context == 256
    else:
        with pytest.raises(EngineError, match=f"would ignore, such as {name}"):
            start_engine(EngineConfig(str(directory)))


def test_generation_config_gives_sampling_defaults_and_suppressed_tokens(directory):
    update_json(
        directory / "generation_config.json",
        do_sample=True,
        temperature=0.6,
        top_k=20,
        suppress_tokens=[64, 999],
    )
    engine = start_engine(EngineConfig(str(directory)))
    assert engine.info.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert engine.vocabulary.token_bytes[65] == b"b"  # so token 64 is "a"
    options = {"logit_bias": {64: 100, 65: 50}}
    requests = [
        make_request(0, [1], 3, **options),
        make_request(1, [1], 3, Grammar.from_gbnf("root ::= [ab]+"), **options),
    ]
    assert [completion.tokens for completion in run_requests(engine, requests)] == [[65] * 3] * 2


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", torch.float16),
        ("gemma2", torch.float32),
        ("gemma3_text", torch.float32),
        ("glm4", torch.float32),
    ],
)
def test_default_dtype_does_not_overflow_without_bfloat16(model_type, expected):
    assert choose_cuda_dtype(model_type, supports_bfloat16=False) == expected
    assert choose_cuda_dtype(model_type, supports_bfloat16=True) == torch.bfloat16


def test_missing_triton_toolchain_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(EngineError, match="needs a C compiler, and no-such-compiler is not on PATH"):
        check_triton_toolchain()
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(EngineError, match="needs Python's C headers"):
        check_triton_toolchain()
