"""Makes the `cute_dsl` backends take CPU tensors and launch on the simulator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from cpu_kernels import forget_plans, library_modules, poisoned_allocations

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


@pytest.fixture
def simulated_hopper(monkeypatch):
    pytest.importorskip("cutlass")
    hopper = Hopper()
    monkeypatch.setattr(Kernel, "launch", property(lambda kernel: functools.partial(hopper.launch, kernel)))
    for module in library_modules():
        if module.__name__.endswith(".cute_dsl"):
            monkeypatch.setattr(module, "hopper_refusal", lambda device: None, raising=False)
            monkeypatch.setattr(module, "sm_count", lambda device: hopper.sms, raising=False)
    forget_plans()
    with poisoned_allocations():
        yield hopper
    forget_plans()
