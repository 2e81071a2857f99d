import os

import pytest

from server.engine.process.client import ENGINE_ENVIRONMENT_DEFAULTS

# In-process engines need these too, and OpenMP reads them when torch is imported.
for name, value in ENGINE_ENVIRONMENT_DEFAULTS.items():
    os.environ.setdefault(name, value)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real server with default settings. Packages that need other settings override it."""
    from tests.support.server_process import MODEL, ServerProcess  # here, so that `tests/gpu` needs no psutil

    with ServerProcess(tmp_path_factory.mktemp("server"), MODEL) as process:
        process.wait_until_serving()
        yield process
