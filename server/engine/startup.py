"""Builds an engine: loads the model, sizes the KV cache and compiles every kernel."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from grammar_engine import Grammar
from server.engine.device import Device, open_device
from server.engine.engine import Engine
from server.engine.host_resources import trim_heap
from server.engine.kv_cache.layout import CacheLayout
from server.engine.kv_cache.manager import KVCacheManager
from server.engine.kv_cache.page_group import PageGroup
from server.engine.kv_cache.state_group import StateGroup
from server.engine.output_processor import OutputProcessor
from server.engine.protocol import EngineConfig, EngineError, Failure, ModelInfo, Request, Sampling
from server.engine.request_queue import RequestQueue
from server.engine.runner.model_runner import ModelRunner
from server.engine.sampling.sampler import Sampler
from server.engine.sampling.token_masks import MaskBuilder
from server.engine.scheduler.input_batch import InputBatch
from server.engine.scheduler.output import NO_DRAFT, SamplingRows
from server.engine.scheduler.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.speculative.proposer import DraftProposer
from server.engine.structured_output.manager import ForegroundLimits, StructuredOutputManager
from server.kernels.interface import PAGE_TOKENS
from server.models.interface import Model, ModelError
from server.models.loading import Checkpoint, load_model, open_checkpoint

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 256  # for drafts and prompt logprobs, even if few sequences run at once
_ALL_OPTIONS = Sampling(
    max_tokens=2, top_p=0.9, top_k=8, min_p=0.01, repetition_penalty=1.1, logit_bias={0: 1}, top_logprobs=20
)


@torch.inference_mode()
def start_engine(
    config: EngineConfig, device: Device | None = None, foreground_limits: ForegroundLimits | None = None
) -> Engine:
    """Raises `EngineError` if the configuration or the model is invalid."""
    _validate_config(config)
    try:
        checkpoint = open_checkpoint(config.model, config.revision)
        device = device or open_device(config, checkpoint.model_type)
        model = load_model(checkpoint, device.torch, device.dtype, device.kernels, config.random_weights)
    except ModelError as error:
        raise EngineError(str(error)) from error
    if model.spec.owns_cache:
        config = replace(config, drafts=False, prefix_cache=False)
        device.overlap_scheduling, device.graph_sizes = False, ()
    engine = build_engine(config, device, checkpoint, model, foreground_limits or ForegroundLimits())
    _warm_up(engine)
    trim_heap()
    return engine


def build_engine(
    config: EngineConfig, device: Device, checkpoint: Checkpoint, model: Model, limits: ForegroundLimits
) -> Engine:
    if (config.max_context or 0) > model.spec.max_context:
        raise EngineError(
            f"max_context is {config.max_context}, but the model's is {model.spec.max_context}."
        )
    max_step_tokens = config.max_step_tokens or device.default_step_tokens
    slot_count = min(config.max_sequences, max_step_tokens)
    max_logit_rows = min(max(slot_count, _MIN_LOGIT_ROWS), max_step_tokens)
    vocabulary = checkpoint.build_vocabulary(model.spec.vocabulary_size)
    suppressed_tokens = checkpoint.get_suppressed_tokens(vocabulary.size)
    mask_builder = MaskBuilder(
        vocabulary, checkpoint.tokenizer.get_vocab().values(), suppressed_tokens, device
    )
    sampler = Sampler(slot_count, vocabulary.size, device)

    max_context = config.max_context or model.spec.max_context
    layout = CacheLayout(
        model.spec.cache_specs,
        device.dtype.itemsize,
        max_context,
        slot_count,
        max_step_tokens,
        recurrent_specs=model.spec.recurrent_specs,
    )
    if layout.recurrent_specs or not config.kv_cache_tokens:
        profile_run = partial(_run_largest_step, model, device, layout, sampler, mask_builder, max_logit_rows)
        token_count = config.kv_cache_tokens or max_context
        byte_count = device.measure_cache_bytes(layout.count_preferred_bytes(token_count), profile_run)
        layout = layout.fit_states(byte_count, token_count).fit_to_bytes(byte_count)
    if config.kv_cache_tokens:
        layout = layout.with_tokens(config.kv_cache_tokens)
    if (capacity := layout.page_count * PAGE_TOKENS) < (config.max_context or 1):
        raise EngineError(
            f"KV cache capacity ({capacity} tokens) is less than max_context ({max_context}). "
            "Free some memory, increase kv_cache_tokens or decrease max_context."
        )
    layout = replace(layout, max_context=min(max_context, capacity))
    runner = ModelRunner(model, device, layout)
    runner.capture_graphs()

    groups = [
        PageGroup(window, layout.count_group_pages(window), slot_count, layout.max_context, max_step_tokens)
        for window in layout.windows
    ]
    states = StateGroup(layout.state_count, slot_count) if layout.state_count else None
    if states and states.max_running_count < slot_count:
        logger.info(
            "At most %d sequences run at once, since each recurrent state takes %.0f MB.",
            states.max_running_count,
            layout.state_bytes / 1e6,
        )
    cache = KVCacheManager(groups, slot_count, config.prefix_cache, states)
    scheduler = Scheduler(InputBatch(slot_count, layout.max_context), cache, max_step_tokens, max_logit_rows)
    grammars = StructuredOutputManager(vocabulary, mask_builder, scheduler, limits)
    proposer = DraftProposer(vocabulary, device, scheduler, grammars) if config.drafts else None
    output_processor = OutputProcessor(vocabulary, scheduler, sampler, grammars, proposer)
    info = ModelInfo(
        device=str(device.torch),
        dtype=str(device.dtype).removeprefix("torch."),
        max_context=layout.max_context,
        vocabulary_size=vocabulary.size,
        end_tokens=tuple(vocabulary.end_tokens),
        sampling_defaults=checkpoint.get_sampling_defaults(),
    )
    return Engine(
        info,
        vocabulary,
        device,
        RequestQueue(info),
        scheduler,
        runner,
        sampler,
        grammars,
        proposer,
        output_processor,
    )


def _validate_config(config: EngineConfig) -> None:
    for name in ("max_context", "max_sequences", "max_step_tokens", "kv_cache_tokens"):
        if (value := getattr(config, name)) is not None and value < 1:
            raise EngineError(f"{name} must be at least 1, not {value}.")


def _run_largest_step(
    model: Model,
    device: Device,
    layout: CacheLayout,
    sampler: Sampler,
    mask_builder: MaskBuilder,
    row_count: int,
) -> None:
    """Uses as much working memory as any step: the most tokens and rows, and the most expensive options."""
    runner, indices = ModelRunner(model, device, layout), np.arange(row_count)
    request = Request(0, [0], replace(_ALL_OPTIONS, top_k=model.spec.vocabulary_size - 1))
    sampler.add_sequence(0, Sequence(request, np.zeros(1, np.int32), max_length=2))
    slots, draft_tokens = np.zeros_like(indices), np.full(row_count, NO_DRAFT, np.int32)
    rows = SamplingRows(slots, np.ones_like(indices), indices, indices, draft_tokens)
    masks = mask_builder.allocate(row_count, indices)
    masks.grammar_masks[:] = -1
    sampler.sample(runner.compute_logits(runner.profile_run(), indices), rows, masks)


def _warm_up(engine: Engine) -> None:
    """Runs one request, so that the first real one compiles nothing."""
    sampling = replace(_ALL_OPTIONS, score_prompt=True)
    prompt = [0, 0][: engine.info.max_context - 1] or [0]
    engine.add(Request(0, prompt, sampling, Grammar.from_gbnf("root ::= .* | !<[0]>")))
    while engine.busy:
        for event in engine.step():
            if isinstance(event, Failure):
                raise EngineError(f"The model fails a trial request. {event.message}")
