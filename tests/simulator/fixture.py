"""Makes the `cute_dsl` backends take CPU tensors and launch on the simulator."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from dsa_plugin.cute.cache import Kernel
from simulator.program import load


@dataclass
class Hopper:
    """A test may change these between calls."""

    sms: int = 4
    seed: int = 0
    edit_ptx: Callable[[str], str] = str

    def launch(self, kernel, *arguments):
        load(kernel, self.edit_ptx).run(arguments, self.seed)


def _library_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith("dsa_plugin.")]


def _forget_plans():
    """The ops remember which backend serves a device."""
    for module in _library_modules():
        for value in vars(module).values():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()


@pytest.fixture
def simulated_hopper(monkeypatch):
    pytest.importorskip("cutlass")
    hopper = Hopper()
    monkeypatch.setattr(Kernel, "launch", property(lambda kernel: functools.partial(hopper.launch, kernel)))
    for module in _library_modules():
        if module.__name__.endswith(".cute_dsl"):
            monkeypatch.setattr(module, "hopper_refusal", lambda device: None, raising=False)
            monkeypatch.setattr(module, "sm_count", lambda device: hopper.sms, raising=False)
    _forget_plans()
    # This fills `torch.empty` with NaN. Otherwise an earlier call's result could stand in for a missing store.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield hopper
    torch.use_deterministic_algorithms(False)
    _forget_plans()
