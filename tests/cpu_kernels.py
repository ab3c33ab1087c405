"""What the simulator and Triton's interpreter both need, to run GPU backends on CPU tensors."""

import sys
from contextlib import contextmanager

import torch


def library_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith("dsa_plugin.")]


def forget_plans():
    """The ops remember which backend serves a device."""
    for module in library_modules():
        for value in vars(module).values():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()


@contextmanager
def poisoned_allocations():
    """Fills `torch.empty` with NaN. Otherwise an earlier call's result could stand in for a missing store."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
