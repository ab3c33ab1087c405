import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
