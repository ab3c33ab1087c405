"""Runs the compiler's PTX of our kernels on the CPU, launched by their own host code, on CPU tensors.

These raise `KernelFault`: an unknown instruction, an invalid launch, a deadlock, an endless loop, lanes that diverge at
a collective, a misused mbarrier, and an access that is misaligned, outside the launch's shared memory, outside the
arguments' storage, or in a block that has exited. Other faults show as wrong results: shared memory and new tensors
start poisoned, warps run in a seeded order at very uneven speeds, and a copy poisons its target and lands late.

Not modelled: time, registers, anything that ptxas does, the memory model (fences do nothing), overlap between clusters
or launches, the asynchrony of `wgmma`, and the rounding of tensor cores and of `.approx` instructions. A collective
needs all 32 lanes, and a thread can wait only at a barrier: spinning on memory counts as an endless loop.
"""

from simulator.fixture import simulated_hopper
from simulator.translate import KernelFault

__all__ = ["KernelFault", "simulated_hopper"]
