"""The clients that the test extra does not install, run as in `test_clients.py`.

pip install openai-agents
npm install --prefix DIRECTORY openai ai @ai-sdk/openai @ai-sdk/openai-compatible zod
NPM_CLIENTS=DIRECTORY pytest -m extended tests/api/test_other_clients.py
"""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from openai import AsyncOpenAI

from tests.api.test_clients import QUESTION, Depot, Stock, both_stream_modes, environment  # noqa: F401

pytestmark = pytest.mark.extended


@both_stream_modes
@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_openai_agents(api, streamed):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)  # or it sends each run to OpenAI
    agents.set_default_openai_api(api)
    agents.set_default_openai_client(AsyncOpenAI(), use_for_tracing=False)
    queried_depots = []

    @agents.function_tool(is_enabled=lambda *_: not queried_depots)
    def count_crates(depot: Depot) -> int:
        """Count the crates in a depot."""
        queried_depots.append(depot)
        return 7

    settings = agents.ModelSettings(temperature=0, tool_choice="count_crates")
    agent = agents.Agent(
        "depot", model="any", tools=[count_crates], output_type=Stock, model_settings=settings
    )

    async def run():
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert isinstance(asyncio.run(run()).final_output, Stock)
    assert len(queried_depots) == 1


@pytest.mark.skipif("NPM_CLIENTS" not in os.environ, reason="NPM_CLIENTS is not set")
def test_npm_clients(tmp_path):
    (tmp_path / "node_modules").symlink_to(Path(os.environ["NPM_CLIENTS"], "node_modules").resolve())
    script = shutil.copy(Path(__file__).with_name("clients.mjs"), tmp_path)
    result = subprocess.run(["node", script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
