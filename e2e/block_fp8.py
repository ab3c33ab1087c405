"""DeepSeek-V3.2's checkpoint format: e4m3 matrices, with a power-of-two scale for each block of 128 by 128."""

import torch
from torch.nn.functional import pad

from dsa_plugin.formats.fp8 import E4M3, E4M3_MAX

_BLOCK = 128
QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [_BLOCK, _BLOCK],
}
_UNQUANTIZED_MODULES = ("embed_tokens", "lm_head", "eh_proj", "gate", "weights_proj")


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and name.split(".")[-2] not in _UNQUANTIZED_MODULES


def quantize(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """The checkpoint's two entries for a matrix. Despite its name, the scale multiplies the codes."""
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    blocks = padded.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = (blocks.abs().amax((1, 3)) / E4M3_MAX).log2().ceil().exp2()
    codes = (blocks / scales[:, None, :, None]).view_as(padded)[:rows, :columns].to(E4M3)
    return {name: codes.contiguous(), f"{name}_scale_inv": scales}
