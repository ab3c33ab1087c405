"""Quantization to e4m3 with one float32 scale a vector."""

import torch

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0


def quantize(values: torch.Tensor, min_amax: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale that keeps the last dimension with size 1."""
    values = values.float()
    amax = values.abs().amax(-1, keepdim=True).clamp(min=min_amax)
    # Dividing by a tensor is exact division; by a number, CUDA multiplies by a rounded reciprocal.
    scale = amax / torch.full_like(amax, E4M3_MAX)
    return (values * scale.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), scale
