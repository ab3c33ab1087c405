import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsa_plugin
from dsa_plugin.formats.index_cache import index_planes, read_index_pages
from dsa_plugin.formats.kv_cache import read_kv

slot_lists = st.lists(st.integers(-40, 255), unique=True, max_size=30)


def assert_within_e4m3_rounding(actual, expected):
    """Half a step of three mantissa bits, or of the subnormals below the vector's largest value."""
    assert ((actual - expected).abs() <= expected.abs() / 16 + expected.abs().amax(-1, keepdim=True) / 448 / 1000).all()


def test_index_page_bytes():
    cache, key = dsa_plugin.new_index_cache(2), torch.zeros(1, 128)
    key[0, 5], key[0, 6] = 896, -2
    dsa_plugin.write_index_keys(cache, torch.tensor([64 + 3]), key)
    expected = torch.zeros(2, 8448, dtype=torch.uint8)
    expected[1, 3 * 128 + 5], expected[1, 3 * 128 + 6] = 0x7E, 0xB8
    expected[1, 8192:].view(torch.float32)[3] = 2.0
    assert torch.equal(cache.flatten(1), expected)


def test_mxfp4_page_bytes():
    cache, key = dsa_plugin.new_index_cache(2, index_format="mxfp4"), torch.zeros(1, 128)
    key[0, :10] = torch.tensor([6, -0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5, 0.26, -5.1])  # mostly ties
    key[0, 32], key[0, 127] = 6.1, -0.75
    dsa_plugin.write_index_keys(cache, torch.tensor([64 + 3]), key, index_format="mxfp4")
    expected = torch.zeros(2, 4352, dtype=torch.uint8)
    codes, scales = expected[1, 3 * 64 :], expected[1, 4096 + 3 * 4 :]
    codes[:5], codes[16], codes[63] = torch.tensor([0x07, 0xA2, 0x44, 0x6E, 0xF1]), 0x05, 0xF0
    scales[:4] = torch.tensor([127, 128, 114, 124])
    assert torch.equal(cache.flatten(1), expected)


@given(dim=st.sampled_from([64, 128]), seed=st.integers(0, 999))
def test_mxfp4_keys_take_the_nearest_value_under_the_least_scale(dim, seed):
    sizes = 2.0 ** torch.randint(-8, 60, (64, dim // 32, 1), generator=torch.manual_seed(seed))
    blocks, cache = torch.randn(64, dim // 32, 32) * sizes, dsa_plugin.new_index_cache(1, index_format="mxfp4", dim=dim)
    dsa_plugin.write_index_keys(cache, torch.arange(64), blocks.flatten(1), index_format="mxfp4")
    scales = 2 ** (blocks.double().abs().amax(2, keepdim=True) / 6).log2().ceil()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = grid[((blocks.abs() / scales)[..., None] - grid).abs().argmin(3)] * scales * blocks.sign()
    assert torch.equal(read_index_pages(cache, torch.tensor([0]), "mxfp4"), nearest.flatten(1))


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf])
def test_an_mxfp4_block_that_is_not_finite_reads_as_nan(poison):
    cache, key = dsa_plugin.new_index_cache(1, index_format="mxfp4"), torch.ones(1, 128)
    key[0, 40] = poison
    dsa_plugin.write_index_keys(cache, torch.tensor([0]), key, index_format="mxfp4")
    assert (
        read_index_pages(cache, torch.tensor([0]), "mxfp4")[0].nan_to_num(7).tolist() == [1] * 32 + [7] * 32 + [1] * 64
    )


def test_split8_page_bytes():
    cache, key = dsa_plugin.new_index_cache(2, index_format="split8"), torch.zeros(1, 128)
    key[0, :3], key[0, 64:67] = torch.tensor([254, -2, 5]), torch.tensor([36, -254, 7])  # the last of each is a tie
    dsa_plugin.write_index_keys(cache, torch.tensor([64 + 3]), key, index_format="split8")
    expected = torch.zeros(2, 8448, dtype=torch.uint8)
    high, scales, low = expected[1].split([4096, 256, 4096])
    high[3 * 64 :][:3], low[3 * 64 :][:3] = torch.tensor([0x71, 0xF8, 0x00]), torch.tensor([0xF2, 0xF1, 0x24])
    scales.view(torch.float32)[3] = 2.0
    assert torch.equal(cache.flatten(1), expected)


@given(dim=st.sampled_from([64, 128]), exponent=st.integers(-8, 60))
def test_split8_keys_are_within_half_a_step(dim, exponent):
    keys, cache = torch.randn(64, dim) * 2.0**exponent, dsa_plugin.new_index_cache(1, index_format="split8", dim=dim)
    dsa_plugin.write_index_keys(cache, torch.arange(64), keys, index_format="split8")
    errors = read_index_pages(cache, torch.tensor([0]), "split8") - keys
    assert (errors.abs() <= 0.5001 * keys.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, -torch.inf])
def test_a_split8_key_that_is_not_finite_reads_as_nan(poison):
    cache, keys = dsa_plugin.new_index_cache(1, index_format="split8"), torch.full((2, 128), 127.0)
    keys[0, 40] = poison
    dsa_plugin.write_index_keys(cache, torch.arange(2), keys, index_format="split8")
    assert read_index_pages(cache, torch.tensor([0]), "split8")[:2].nan_to_num(7).tolist() == [[7] * 128, [127] * 128]


def test_fp8_token_bytes():
    cache, token = dsa_plugin.new_kv_cache(1), torch.zeros(1, 576)
    token[0, :512:128], token[0, 575] = torch.tensor([448, 896, -224, 448]), 1.5
    dsa_plugin.write_kv(cache, torch.tensor([0]), token)
    assert cache[0, 0, :512:128].tolist() == [0x7E, 0x7E, 0xFE, 0x7E]
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [1, 2, 0.5, 1]
    assert cache[0, 0, 528:].view(torch.bfloat16).tolist() == [0] * 63 + [1.5]


@given(slots=slot_lists, page_size=st.sampled_from([32, 64, 128]), exponent=st.integers(-8, 30))
def test_index_keys_round_trip_and_touch_only_their_slots(slots, page_size, exponent):
    cache = dsa_plugin.new_index_cache(256 // page_size, page_size).fill_(7)
    slots, keys = torch.tensor(slots, dtype=torch.int32), torch.randn(len(slots), 128) * 2.0**exponent
    dsa_plugin.write_index_keys(cache, slots, keys)
    written = slots[slots >= 0]
    assert_within_e4m3_rounding(read_index_pages(cache, torch.arange(len(cache)))[written], keys[slots >= 0])
    untouched = ~torch.isin(torch.arange(256), written)
    assert all((plane.flatten(0, 1)[untouched] == 7).all() for plane in index_planes(cache))


@given(slots=slot_lists, kv_format=st.sampled_from(["fp8", "bf16"]), exponent=st.integers(-30, 30))
def test_kv_round_trips_and_touches_only_its_slots(slots, kv_format, exponent):
    cache = dsa_plugin.new_kv_cache(256, kv_format).fill_(7)
    slots, tokens = torch.tensor(slots, dtype=torch.int64), torch.randn(len(slots), 576) * 2.0**exponent
    dsa_plugin.write_kv(cache, slots, tokens)
    assert_within_e4m3_rounding(read_kv(cache, slots[slots >= 0]), tokens[slots >= 0])
    assert (cache[~torch.isin(torch.arange(256), slots)] == 7).all()


@pytest.mark.parametrize("kv_format", ["fp8", "bf16"])
def test_zeros_stay_zeros(kv_format):
    cache = dsa_plugin.new_kv_cache(1, kv_format)
    dsa_plugin.write_kv(cache, torch.tensor([0]), torch.zeros(1, 576))
    assert (read_kv(cache, torch.tensor([0])) == 0).all()


def test_query_scales_move_into_the_weights():
    q, weights = torch.randn(2, 3, 16, 128) * torch.logspace(-2, 2, 16)[:, None], torch.randn(6, 16)
    codes, folded = dsa_plugin.quantize_index_queries(q, weights)
    assert_within_e4m3_rounding(codes.float() * (folded / weights).view(2, 3, 16, 1), q)
