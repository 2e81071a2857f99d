"""Compiles every Triton kernel for sm_90 with no GPU, and prints each variant's name.

The kernels are called as the engine calls them, with a driver that has no device and launches nothing.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from server.kernels.backends import load_cuda_backend
from server.kernels.interface import AttentionConfig, IndexerConfig
from tests.support import recurrent_cases
from tests.support.expert_cases import REAL_EXPERT_CASES, run_expert_case
from tests.support.kernel_cases import (
    SAMPLING_KERNEL_RUNNERS,
    AttentionCase,
    run_attention_case,
    run_indexer_case,
    run_layer_kernels,
)

MIN_SHARED_MEMORY = 99 * 1024  # what a block may have on the smallest GPUs since Ampere


class HopperDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(compiled):
    triton.runtime.driver.set_active(HopperDriver())

    def launcher(function, grid):
        def launch(*arguments, **options):
            kernel = function.warmup(*arguments, grid=grid, **options)
            assert kernel.asm["cubin"] and kernel.metadata.shared <= MIN_SHARED_MEMORY
            compiled[kernel.hash] = kernel

        return launch

    JITFunction.__getitem__ = launcher


if __name__ == "__main__":
    compiled = {}
    compile_only(compiled)
    kernels = load_cuda_backend()
    llama = AttentionConfig(32, 8, 128, 0.088)
    gemma = AttentionConfig(8, 4, 256, 0.0625, window=4096, softcap=50.0)
    deepseek = AttentionConfig(128, 1, 576, 0.07, value_size=512, is_latent=True)
    chunked = AttentionConfig(8, 1, 512, 1.0, window=8192, is_chunked=True)  # the largest head size in use
    for case in [
        AttentionCase(llama, [(100, 101)], 4),
        AttentionCase(llama, [(100, 101)] * 16, 4),
        AttentionCase(llama, [(100, 400)], 32),
        AttentionCase(gemma, [(0, 300), (300, 301)], 32),
        AttentionCase(deepseek, [(200, 330)], 32),
        AttentionCase(chunked, [(300, 600)], 32, has_sinks=True),
        AttentionCase(AttentionConfig(24, 2, 256, 0.0625), [(300, 600)], 32, selection_width=2051),
    ]:
        run_attention_case(kernels, case, torch.bfloat16)
    run_indexer_case(kernels, (IndexerConfig(4, 512, 262144), 16, 256, [(0, 600)]), torch.bfloat16)
    run_layer_kernels(kernels, torch.bfloat16)
    for config in recurrent_cases.REAL_SCAN_CONFIGS.values():
        recurrent_cases.run_scan_case(kernels, config, torch.bfloat16)
    recurrent_cases.run_gather_case(kernels, torch.zeros(2, 51, 2048, dtype=torch.bfloat16), 1)
    recurrent_cases.run_norm_case(kernels, recurrent_cases.NORM_CONFIGS[0], torch.bfloat16)
    for case in REAL_EXPERT_CASES.values():
        run_expert_case(kernels, case, torch.bfloat16, fill=False)
    for run in SAMPLING_KERNEL_RUNNERS:
        run(kernels, 50257)
    print(*(kernel.name for kernel in compiled.values()))
