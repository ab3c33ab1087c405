from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


class Target(NamedTuple):
    backend: str
    device: str


KERNELS = [
    pytest.param(Target("cute_dsl", "cuda"), marks=pytest.mark.gpu, id="cute_dsl"),
    pytest.param(Target("triton", "cuda"), marks=pytest.mark.gpu(portable=True), id="triton"),
]


def pytest_runtest_setup(item):
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    for marker in item.iter_markers("gpu"):
        if not marker.kwargs.get("portable") and major != 9:
            pytest.skip("needs a Hopper GPU")
        if major < 8:
            pytest.skip("needs a GPU from SM80 on")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=[pytest.param(Target("torch", "cpu"), id="torch"), *KERNELS])
def target(request):
    """Runs a test on the reference and on our kernels."""
    return request.param


@pytest.fixture(params=KERNELS)
def gpu_backend(request):
    """For a case too large for the reference, or one that needs a GPU."""
    return request.param.backend
