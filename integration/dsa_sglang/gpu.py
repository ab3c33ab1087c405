"""The GPU that the server runs on."""

import torch
from sglang.srt.runtime_context import get_device, get_platform

from dsa_plugin import backends


def capability() -> tuple[int, int] | None:
    """None unless it is NVIDIA's. SAIL accelerators, which SGLang 1.0 knows, pose as `cuda` devices too."""
    if get_device().device != "cuda" or getattr(get_platform(), "is_sail", False):
        return None
    return backends.capability(torch.device("cuda"))


def major() -> int | None:
    return found[0] if (found := capability()) else None


def is_hopper() -> bool:
    return capability() == (9, 0)
