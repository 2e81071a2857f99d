"""Compiles the grammar core into the wheel, so that the first command after installation starts quickly.

With another Python, numba or processor, those files are ignored and the first import compiles the core.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileCore(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self._cache = TemporaryDirectory()  # has to outlive this call
        environment = {**os.environ, "NUMBA_CACHE_DIR": self._cache.name}
        subprocess.run(
            [sys.executable, "-Bc", "import grammar_engine"], cwd=self.root, env=environment, check=True
        )
        for path in Path(self._cache.name).rglob("entry_points.*"):
            build_data["force_include"][str(path)] = f"grammar_engine/core/compiled/{path.name}"
