"""The plugin's two writers against the SGLang kernels that they replace, byte for byte, on a Hopper GPU."""

import importlib.util

import pytest
import torch
from prologue_inputs import index_inputs, kv_inputs, poisoned, same_bytes

import dsa_plugin

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang"),
]
# A rounding in another place changes a code only rarely, so it takes many rows to find one.
each_size = pytest.mark.parametrize("rows", [1, 67, 65_600])
each_launch = pytest.mark.parametrize("use_pdl", [False, True], ids=["serial", "dependent"])
SPECIAL_VALUES = [0.0, -0.0, 1e-39, 448.0, 3.5, 3e38, torch.inf, -torch.inf, torch.nan]


def plant_special_values(vectors):
    """Each fills one row, and stands alone in the next."""
    if len(vectors) > 2 * len(SPECIAL_VALUES):
        for number, value in enumerate(SPECIAL_VALUES):
            vectors[2 * number + 1] = vectors[2 * number + 2, ..., 5] = value


def stock_index(q, keys, gates, positions, cos_sin, kv_cache, slots, interleaved):
    """It turns `q` and `keys` in place."""
    from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace
    from sglang.kernels.ops.kvcache.dsa_fused_store_index_cache import fused_store_index_k_cache
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant
    from sglang.kernels.ops.quantization.hadamard import hadamard_transform

    apply_rope_with_cos_sin_cache_inplace(
        positions=positions, q=q[..., :64], k=keys[:, None, :64], cos_sin_cache=cos_sin, is_neox=not interleaved
    )
    fused_store_index_k_cache(hadamard_transform(keys, 128**-0.5), kv_cache.flatten(1), slots)
    codes, scales = act_quant(hadamard_transform(q, 128**-0.5), 128, "ue8m0")
    return codes, gates * q.shape[1] ** -0.5 * scales[..., 0] * 128**-0.5


def stock_kv(kv_cache, slots, latent, rope):
    from sglang.kernels.ops.kvcache.mla_buffer import set_mla_kv_buffer_triton
    from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache_separate

    set_mla_kv_buffer_triton(kv_cache, slots, *quantize_k_cache_separate(latent[:, None], rope[:, None]))


@each_size
@each_launch
@pytest.mark.parametrize(("heads", "interleaved"), [(64, False), (32, True)], ids=["deepseek", "glm"])
def test_index_writer(rows, heads, interleaved, use_pdl):
    inputs = index_inputs(rows, heads, "cuda") | {"slots": torch.randperm(rows, device="cuda")}
    inputs["slots"][30::29] = -1
    plant_special_values(inputs["q"])
    plant_special_values(inputs["keys"])
    ours, theirs = (poisoned(dsa_plugin.new_index_cache(rows // 64 + 2, device="cuda")) for _ in range(2))
    codes, weights = dsa_plugin.prepare_index(**inputs, kv_cache=ours, interleaved=interleaved, use_pdl=use_pdl)
    stock_codes, stock_weights = stock_index(**inputs, kv_cache=theirs, interleaved=interleaved)
    assert torch.equal(ours, theirs)
    assert same_bytes(codes, stock_codes)
    assert same_bytes(weights, stock_weights)


@each_size
@each_launch
def test_kv_writer(rows, use_pdl):
    latent, rope = kv_inputs(rows, "cuda")
    plant_special_values(latent)
    plant_special_values(rope)
    slots = 1 + torch.randperm(rows, device="cuda")
    slots[30::29] = 0
    ours, theirs = (poisoned(dsa_plugin.new_kv_cache(rows + 2, device="cuda")) for _ in range(2))
    dsa_plugin.store_fp8_kv(ours, slots, latent, rope, reserved_slots=1, use_pdl=use_pdl)
    stock_kv(theirs, slots, latent, rope)
    assert torch.equal(ours, theirs)
