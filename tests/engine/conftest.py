from types import SimpleNamespace

import pytest
import torch

from server.engine.device import CudaDevice, Device
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from tests.support.engine_harness import save_tiny_model


class SimulatedGpu(Device):
    """A CPU that follows the GPU's order of work, with its padded passes."""

    overlap_scheduling = True
    skips_masked_logits = False
    forward_pass_cost = CudaDevice.forward_pass_cost
    graph_sizes = (1, 4, 16)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(directory=str(directory), model=save_tiny_model(directory))


@pytest.fixture(params=[Device, SimulatedGpu], ids=["cpu", "gpu-order"])
def start_tiny_engine(request, tiny):
    def start(foreground_limits=None, **options):
        config = EngineConfig(tiny.directory, **options)
        return start_engine(config, request.param(torch.float32), foreground_limits)

    return start
