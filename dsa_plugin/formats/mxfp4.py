"""MXFP4: e2m1 values, two a byte with the even one low, under a power-of-two scale for each block of 32.

A vector's scales are the bytes of one int32, the first block's lowest. Byte `b` stands for `2^(b - 127)`, and 255 for
NaN. A vector of 64 leaves the upper two bytes unused.
"""

import torch

BLOCK = 32
BLOCK_BYTES = BLOCK // 2
SCALE_BIAS = 127
NAN_SCALE = 255
# By a code's low three bits. The fourth is the sign.
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MIN_SCALE = 1e-4


def _power_of_two(scale_bytes: torch.Tensor) -> torch.Tensor:
    exact = ((scale_bytes.long() + (1023 - SCALE_BIAS)) << 52).view(torch.float64)
    return exact.masked_fill(scale_bytes == NAN_SCALE, torch.nan)


def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, uint8 `[..., dim / 2]`, and scales, int32 `[...]`. Ties go to even, and no zero is negative."""
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    least_scale = (blocks.abs().amax(-1, keepdim=True) / MAGNITUDES[-1]).clamp(min=_MIN_SCALE)
    # Any mantissa bit carries into the exponent. A block that is not finite gets NaN.
    scale_bytes = ((least_scale.view(torch.int32).long() + 0x7FFFFF) >> 23 & 511).clamp(max=NAN_SCALE)
    sizes = (blocks.abs() / _power_of_two(scale_bytes).float()).nan_to_num(0)
    # The magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2.
    codes = torch.where(
        sizes < 2, (2 * sizes).round(), torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round() + 4)
    )
    codes = (codes + 8 * ((blocks < 0) & (codes > 0))).to(torch.uint8).flatten(-2)
    scales = torch.nn.functional.pad(scale_bytes.squeeze(-1).to(torch.uint8), (0, 4 - blocks.shape[-2]))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), scales.contiguous().view(torch.int32).squeeze(-1)


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The exact values, float64 `[..., dim]`."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).unflatten(-1, (-1, BLOCK))
    # Computed, since a graph capture cannot copy a table from the host.
    index = (nibbles & 7).double()
    magnitudes = torch.maximum(index / 2, torch.maximum(index - 2, 2 * index - 8))
    shifts = 8 * torch.arange(nibbles.shape[-2], device=codes.device)
    block_scales = _power_of_two(scales.unsqueeze(-1) >> shifts & 255)
    return (torch.where(nibbles < 8, magnitudes, -magnitudes) * block_scales.unsqueeze(-1)).flatten(-2)
