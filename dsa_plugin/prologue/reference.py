"""The prologue in plain torch."""

import torch

from dsa_plugin.formats import split8
from dsa_plugin.formats.fp8 import E4M3, E4M3_MAX
from dsa_plugin.formats.index_cache import INDEX_DIM, MIN_AMAX, write_index_keys
from dsa_plugin.formats.kv_cache import write_kv
from dsa_plugin.prologue.interface import INDEX_ROPE_DIM, IndexInputs, PrologueProblem

NAME = "torch"


def refusal(problem: PrologueProblem) -> str | None:
    return None


def prepare_index(
    inputs: IndexInputs,
    interleaved: bool,
    index_format: str,
    q_codes: torch.Tensor,
    weights: torch.Tensor,
    kv_cache: torch.Tensor,
    use_pdl: bool,
) -> None:
    angles = inputs.cos_sin[inputs.positions.clamp(0, len(inputs.cos_sin) - 1), None]
    vectors = hadamard(_rope(torch.cat([inputs.q, inputs.keys[:, None]], dim=1), angles, interleaved))
    store_index_keys(kv_cache, inputs.slots, vectors[:, -1], index_format, use_pdl)

    q = vectors[:, :-1].float()
    codes, scale = split8.quantize(q, MIN_AMAX) if index_format == "split8" else _e4m3_under_a_power_of_two(q)
    q_codes.copy_(codes)
    weights.copy_(inputs.gates * q.shape[1] ** -0.5 * scale.squeeze(2) * INDEX_DIM**-0.5)


def store_index_keys(
    kv_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, index_format: str, use_pdl: bool
) -> None:
    capacity = kv_cache.shape[0] * kv_cache.shape[1]
    write_index_keys(kv_cache, _within(slots, 0, capacity), keys, index_format=index_format)


def store_fp8_kv(
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    reserved_slots: int,
    use_pdl: bool,
) -> None:
    write_kv(kv_cache, _within(slots, reserved_slots, len(kv_cache)), torch.cat([latent, rope], dim=1))


def _e4m3_under_a_power_of_two(q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (q.abs().amax(2, keepdim=True).clamp(min=MIN_AMAX).double() / E4M3_MAX).log2().ceil().exp2().float()
    return (q / scale).to(E4M3), scale


def _within(slots: torch.Tensor, first: int, end: int) -> torch.Tensor:
    return torch.where((slots >= first) & (slots < end), slots, -1)


def _rope(vectors: torch.Tensor, angles: torch.Tensor, interleaved: bool) -> torch.Tensor:
    pair_dim, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    x, y = vectors[..., :INDEX_ROPE_DIM].float().unflatten(-1, pairs).unbind(pair_dim)
    cos, sin = angles.chunk(2, dim=-1)
    # The cosine's product is exact in float64, as it is in a fused multiply-add.
    turned = torch.stack([x * cos.double() - y * sin, y * cos.double() + x * sin], dim=pair_dim)
    return torch.cat([turned.flatten(-2).float().bfloat16(), vectors[..., INDEX_ROPE_DIM:]], dim=-1)


def hadamard(vectors: torch.Tensor) -> torch.Tensor:
    values = vectors.float()
    for stage in range(INDEX_DIM.bit_length() - 1):
        low, high = values.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        values = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return (values * INDEX_DIM**-0.5).bfloat16()
