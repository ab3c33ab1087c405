"""What the adapters for other libraries share."""

import importlib.metadata
import importlib.util

import torch
from torch.torch_version import TorchVersion

from dsa_plugin.lengths import row_lengths


def package_refusal(module: str, package: str, oldest: str) -> str | None:
    """Imports nothing. A copy that pip did not install has no version to check, and is taken on trust."""
    if importlib.util.find_spec(module) is None:
        return f"needs the {package} package, {oldest} or later"
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
    return None if TorchVersion(found) >= oldest else f"needs the {package} package, {oldest} or later, not {found}"


def request_lengths(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """`[B, 1]`. Kernels like DeepGEMM's scan a request's rows equally far, and run out of bounds on a length of 0."""
    return row_lengths(context_lens, next_n).amax(1, keepdim=True).clamp(min=1)


def bounded_table(block_table: torch.Tensor, kv_cache: torch.Tensor) -> torch.Tensor:
    """Kernels like DeepGEMM's load keys in groups of pages, so they may follow entries past a request's length."""
    return block_table.clamp(0, len(kv_cache) - 1).contiguous()
