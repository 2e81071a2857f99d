import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from grammar_engine.jit_cache import JitCache

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "flipped_bit": lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
}


@pytest.fixture
def function(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("def add_one(value):\n    return value + 1\n")
    namespace = {"__name__": __name__}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace["add_one"]


def is_cache_hit(function, source_digest=b"1", prebuilt_directory=None):
    dispatcher = JitCache(function, source_digest, prebuilt_directory).create_dispatcher()
    assert dispatcher(2) == 3
    return bool(dispatcher.stats.cache_hits)


def get_cache_directory(function):
    return Path(JitCache(function, b"").cache_path)


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_file_is_recompiled_and_replaced(function, corrupt):
    assert not is_cache_hit(function)
    (path,) = get_cache_directory(function).iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert not is_cache_hit(function)
    assert is_cache_hit(function)


def test_corrupt_prebuilt_file_falls_back_to_cache_directory(function, tmp_path):
    assert not is_cache_hit(function)
    prebuilt_directory = Path(shutil.move(get_cache_directory(function), tmp_path / "prebuilt"))
    assert is_cache_hit(function, prebuilt_directory=prebuilt_directory)
    (path,) = prebuilt_directory.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert not is_cache_hit(function, prebuilt_directory=prebuilt_directory)
    assert is_cache_hit(function, prebuilt_directory=prebuilt_directory)


def test_changed_source_digest_invalidates_entry(function):
    assert not is_cache_hit(function, b"1")
    assert not is_cache_hit(function, b"2")
    assert is_cache_hit(function, b"2")


def test_import_loads_core_from_cache_without_warnings_or_torch():
    script = (
        "import sys, grammar_engine.jit_cache; from grammar_engine.core import entry_points as core;"
        "assert 'torch' not in sys.modules;"
        "functions = core.analyze_program, core.load_grammar, core.advance_token;"
        "assert not any(function.stats.cache_misses for function in functions)"
    )
    result = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
