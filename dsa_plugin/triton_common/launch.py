"""Which GPUs the portable kernels take, and how they are launched."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from dsa_plugin.backends import gpu_refusal
from dsa_plugin.checks import VECTOR_BYTES


class Gpu(NamedTuple):
    capability: tuple[int, int]
    sms: int

    @property
    def programs(self) -> int:
        """How many fill it. An SM has the registers for two of four warps; if only one fits, both waves are full."""
        return 2 * self.sms

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_pdl(self) -> bool:
        return self.capability >= (9, 0)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu((found.major, found.minor), found.multi_processor_count)


def refusal(device: torch.device, limit: str | None = None) -> str | None:
    """`limit` is the stage's own reason to refuse, if it has one."""
    return gpu_refusal(device, "an NVIDIA GPU from SM80 on", lambda found: found >= (8, 0)) or limit


def vector_stride(tensor: torch.Tensor, dim: int) -> int:
    """A stride for `device.advance`. Counted in vectors, it is known to be aligned without being a compile key."""
    return tensor.stride(dim) * tensor.element_size() // VECTOR_BYTES


def start(kernel: Any, programs: int | tuple[int, int], *arguments: Any, use_pdl: bool, **options: Any) -> Any:
    """Launch on the device of the first argument, and return the compiled kernel.

    Multiply-adds are fused only where a kernel says `tl.fma`, so that all its variants round alike.
    """
    use_pdl = use_pdl and gpu_of(arguments[0].device).has_pdl
    grid = programs if isinstance(programs, tuple) else (programs,)
    with torch.cuda.device_of(arguments[0]):
        return kernel[grid](*arguments, use_pdl=use_pdl, launch_pdl=use_pdl, enable_fp_fusion=False, **options)


def programs_per_sm(compiled: Any, device: torch.device) -> int:
    from cuda.bindings import driver

    threads, shared = compiled.metadata.num_warps * compiled.metadata.target.warp_size, compiled.metadata.shared
    with torch.cuda.device(device):
        status, count = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(compiled.function, threads, shared)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA cannot tell how many programs of {compiled.name} fit an SM: {status.name}")
    return int(count)


_PER_SM: dict[Hashable, int] = {}


def start_wave(kernel: Any, variant: Hashable, *arguments: Any, **options: Any) -> None:
    """Launch as many programs as the GPU holds at once. `variant` stands for all that is compiled into the kernel.

    A dependent launch fills the SMs that are free first, so fewer programs would leave the others idle.
    """
    device = arguments[0].device
    if variant not in _PER_SM:
        _PER_SM[variant] = programs_per_sm(start(kernel, 0, *arguments, **options), device)
    start(kernel, _PER_SM[variant] * gpu_of(device).sms, *arguments, **options)
