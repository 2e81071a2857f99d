import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest


def test_triton_kernels_compile_for_hopper_in_few_variants():
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_hopper"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert Counter(result.stdout.split()) == {
        "_store_kv": 5,
        "_paged_attention": 7,
        "_score_blocks": 1,
        "_write_top_blocks": 1,
        "_merge_splits": 1,
        "_convolve": 2,
        "_scan": 2,
        "_gather_history": 1,
        "_store_history": 3,
        "_gated_rms_norm": 1,
        "_fused_add_rms_norm": 3,
        "_split_qkv_and_apply_rope": 4,
        "_activate_and_mul": 2,
        "_sort_routes": 1,
        "_grouped_matmul": 6,
        "_sample": 1,
        "_apply_penalties": 1,
    }
