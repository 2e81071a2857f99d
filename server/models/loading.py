"""Loads a model and its tokenizer through transformers, from a hub name or a directory."""

import gc
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from grammar_engine import Vocabulary
from server.kernels.backends import KernelBackend
from server.models.fused_model import fuse_model
from server.models.inspection import inspect_model
from server.models.interface import Model, ModelError, UnsupportedModelError
from server.models.layers.fusion import fuse_modules
from server.models.sequential_model import SequentialModel
from server.models.tokenizer import load_tokenizer
from server.models.transformers_model import TransformersModel
from server.models.weight_files import WeightLoader, find_optional_file
from server.models.weights import create_random_module, load_pretrained_module

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Everything but the weights."""

    name: str
    revision: str | None
    config: Any
    tokenizer: Any
    generation_config: GenerationConfig

    @property
    def model_type(self) -> str:
        return self.config.get_text_config().model_type

    def get_sampling_defaults(self) -> dict[str, float]:
        """The values that generation_config.json sets. As in vLLM and SGLang, `do_sample` has no effect."""
        values = self.generation_config.to_diff_dict()
        return {name: values[name] for name in _SAMPLING_FIELDS if values.get(name) is not None}

    def get_suppressed_tokens(self, vocabulary_size: int) -> list[int]:
        return [
            token for token in self.generation_config.suppress_tokens or () if 0 <= token < vocabulary_size
        ]

    def build_vocabulary(self, size: int) -> Vocabulary:
        """The vocabulary for logits of width `size`, with the EOS tokens that any of the files names."""
        eos_tokens: set[int] = set()
        for source in (self.tokenizer, self.config, self.config.get_text_config(), self.generation_config):
            token_ids = getattr(source, "eos_token_id", None)
            eos_tokens.update([token_ids] if isinstance(token_ids, int) else token_ids or ())
        return Vocabulary.from_tokenizer(
            self.tokenizer,
            sorted(token for token in eos_tokens if 0 <= token < size),
            size,
            suppressed_tokens=self.get_suppressed_tokens(size),
        )


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    with _explain_errors(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        if scheme := _get_quantization_scheme(name, revision, config):
            raise ValueError(
                f"it is quantised with {scheme}, which is not supported. Use an unquantised checkpoint."
            )
        tokenizer = load_tokenizer(name, revision)
    try:
        generation_config = GenerationConfig.from_pretrained(name, revision=revision or "main")
    except OSError:  # the file is optional
        generation_config = GenerationConfig.from_model_config(config)
    return Checkpoint(name, revision, config, tokenizer, generation_config)


def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    kernels: KernelBackend,
    random_weights: bool,
) -> Model:
    def load_module(uses_own_cache: bool) -> Any:
        loader = WeightLoader(device, dtype)
        with _explain_errors(checkpoint.name):
            if random_weights:
                module = create_random_module(checkpoint.config, loader)
            else:
                module = load_pretrained_module(
                    checkpoint.name, checkpoint.revision, checkpoint.config, loader
                )
        fuse_modules(module.eval().requires_grad_(False), kernels, loader, uses_own_cache)
        return module

    try:
        module = load_module(uses_own_cache=False)
        inspection: Any = inspect_model(module)
        return fuse_model(module, inspection, kernels) or TransformersModel(module, inspection, kernels)
    except UnsupportedModelError as error:
        logger.warning(
            "%s runs on transformers' own cache, one sequence at a time, which is slower: %s.",
            checkpoint.model_type,
            error,
        )
    module = inspection = None  # frees the weights of the first attempt, whose modules have been changed
    gc.collect()
    module = load_module(uses_own_cache=True)
    with _explain_errors(checkpoint.name):
        return SequentialModel(module)


def _get_quantization_scheme(name: str, revision: str | None, config: Any) -> str | None:
    for source in (config, config.get_text_config()):
        if settings := getattr(source, "quantization_config", None):
            return settings.get("quant_method") or f"the settings {json.dumps(settings)[:80]}"
    if path := find_optional_file(name, revision, "hf_quant_config.json"):
        return f"ModelOpt {json.loads(Path(path).read_bytes()).get('quantization', {}).get('quant_algo')}"
    return None


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, transformers, tokenizers and safetensors each have their own types
        raise ModelError(f"Cannot load the model {name!r}: {_describe_error(name, error)}") from error


def _describe_error(name: str, error: Exception) -> str:
    directory = Path(name)
    if not directory.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        return "there is no such directory."
    if directory.is_dir() and not (directory / "config.json").exists():
        return "the directory has no config.json."
    if "trust_remote_code" in str(error):
        return "it needs code of its own, and gramserve runs no code that comes with a model."
    # The later lines are advice for programmers, or a list of every architecture.
    return str(error).strip().partition("\n")[0]
