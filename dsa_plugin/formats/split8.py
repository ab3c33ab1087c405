"""split8: int8 codes under one float32 scale a vector, stored as a plane of high nibbles and a plane of low nibbles.

In either plane, byte `i` has the nibble of value `i` on top, and below it that of value `i + dim / 2`.
"""

import torch

MAX_CODE = 127
# What a scan takes each byte of the low plane for: two nibbles in the middle of their range.
UNREAD_PLANE = 0x88
# A row of up to this many tokens is scored from both planes at once, since a second pass would read as much again.
ONE_PASS_LENGTH = 16384
# How far below a scan's cutoff tokens are scored again: 1.25 standard deviations of an unread nibble.
MARGIN = 1.25 * 16 / 12**0.5
# The bits of a scale that remain after this shift can be summed over a row's picks in 32 bits.
SCALE_SUM_SHIFT = 13


def quantize(values: torch.Tensor, min_amax: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale that keeps the last dimension with size 1. A vector that is not finite gets zeros and NaN."""
    values = values.float()
    amax = values.abs().amax(-1, keepdim=True).clamp(min=min_amax)
    # Dividing by a tensor is exact division; by a number, CUDA multiplies by a rounded reciprocal.
    scale = amax.where(amax.isfinite(), torch.nan) / torch.full_like(amax, MAX_CODE)
    return (values * scale.reciprocal()).round().nan_to_num(0).to(torch.int8), scale


def split(codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and the low plane, each uint8 `[..., dim / 2]`."""
    first, second = codes.view(torch.uint8).chunk(2, dim=-1)
    return first & 0xF0 | second >> 4, first << 4 | second & 0x0F


def join(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    return torch.cat([high & 0xF0 | low >> 4, high << 4 | low & 0x0F], dim=-1).view(torch.int8)
