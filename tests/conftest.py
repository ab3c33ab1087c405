from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


class Target(NamedTuple):
    backend: str
    device: str


def pytest_runtest_setup(item):
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    if item.get_closest_marker("gpu") and not hopper:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(
    scope="session",
    params=[Target("torch", "cpu"), pytest.param(Target("cute_dsl", "cuda"), marks=pytest.mark.gpu)],
    ids=lambda target: target.backend,
)
def target(request):
    """Runs a test on the reference and on our kernels."""
    return request.param
