"""Which GPUs the portable kernels take, and how they are launched."""

import functools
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


def start(kernel: Any, programs: int, *arguments: Any, use_pdl: bool, **options: Any) -> None:
    """Launch on the device of the first argument.

    Multiply-adds are fused only where a kernel says `tl.fma`, so that all its variants round alike.
    """
    use_pdl = use_pdl and gpu_of(arguments[0].device).has_pdl
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, use_pdl=use_pdl, launch_pdl=use_pdl, enable_fp_fusion=False, **options)
