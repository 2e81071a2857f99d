import pytest

from server.kernels.backends import load_cpu_backend, load_reference_backend
from tests.kernels.interpreter import load_interpreted_backend


@pytest.fixture(params=["numba", "triton"])
def kernels(request):
    return {"torch": load_reference_backend, "numba": load_cpu_backend, "triton": load_interpreted_backend}[
        request.param
    ]()
