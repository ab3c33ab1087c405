"""The portable kernels in Triton's interpreter, through the checks that they face on a GPU.

`test_triton.py` runs this file. By itself: `TRITON_INTERPRET=1 pytest tests/triton_cases.py`.
"""

from types import SimpleNamespace

import pytest
import test_attention as attention
import test_chain as chain
import test_dense as dense
import test_logits as logits
import test_mxfp4 as mxfp4
import test_ragged as ragged
import test_topk as topk
import test_triton
import test_windowed as windowed
import torch
import triton
import triton.language as tl
from cpu_kernels import poisoned_allocations
from inputs import SCALE, indexer, ints
from triton_tools import interpret_like_a_gpu, pose_as  # noqa: F401

import dsa_plugin
from dsa_plugin.attention import triton_backend
from dsa_plugin.plan import ModelShape
from dsa_plugin.self_check import checked_plan
from dsa_plugin.triton_common.device import widen_e4m3

TARGET = SimpleNamespace(backend="triton", device="cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaN and overflow


@pytest.fixture(autouse=True)
def pose(pose_as, monkeypatch):  # noqa: F811
    interpret_like_a_gpu(monkeypatch)
    pose_as(89)
    with poisoned_allocations():
        yield pose_as


@triton.jit
def widen_codes(codes, out, has_fp8: tl.constexpr):
    tl.store(out + tl.arange(0, 256), widen_e4m3(tl.load(codes + tl.arange(0, 256)), has_fp8))


@pytest.mark.parametrize("has_fp8", [False, True])
def test_every_e4m3_code_widens_exactly(has_fp8):
    codes, out = torch.arange(256).byte(), torch.zeros(256, dtype=torch.float16)
    widen_codes[(1,)](codes, out, has_fp8)
    torch.testing.assert_close(out, codes.view(torch.float8_e4m3fn).half(), rtol=0, atol=0, equal_nan=True)


def test_an_access_past_a_tensor_is_caught():
    with pytest.raises(triton.TritonError, match="outside the arguments"):
        widen_codes[(1,)](torch.zeros(256).byte(), torch.zeros(255, dtype=torch.float16), True)


# With and without FP8 instructions. Later GPUs add dependent launch, which the interpreter lacks.
@pytest.mark.parametrize("architecture", [80, 89])
@test_triton.each_format
@test_triton.each_shape
def test_logits(pose, architecture, formats, shape):
    pose(architecture)
    test_triton.check_logits("cpu", formats, *shape)


@pytest.mark.parametrize("sms", [1, 5])
def test_logits_share_a_batch_with_empty_requests(pose, sms):
    """The lengths are read 32 at a time, and some such steps are all empty."""
    pose(89, sms)
    logits.check(indexer([0] * 253 + [700, 0, 65] + [-1] * 256 + [1, 130], "cpu"), "triton")


@pytest.mark.parametrize("capacity", [4, 252, 256, 260])
def test_logits_stop_at_the_width_and_at_the_tables_end(capacity):
    inputs = indexer([capacity] * 2, "cpu", page_size=4)
    expected = logits.check(inputs, "triton")
    inputs.context_lens.fill_(2**31 - 1)
    for width in (capacity // 2, 2 * capacity):
        actual = dsa_plugin.fp8_paged_mqa_logits(*inputs, None, width, backend="triton")
        assert torch.equal(actual[:, :capacity], expected[:, :width])


def test_logits_of_unusual_batches(monkeypatch):
    monkeypatch.setattr(logits, "device_of", lambda _: "cpu")
    logits.test_a_length_for_each_row("triton")
    logits.test_no_rows("triton")
    logits.test_strided_table_and_lengths("triton")
    logits.test_expansion_gives_the_same_bits(TARGET, next_n=6, limit=4, native=3)


def test_mxfp4_scales():
    mxfp4.test_any_spread_of_a_keys_scales(TARGET, "fp8", 80)
    mxfp4.test_any_spread_of_a_querys_scales(TARGET, 16, 1, 60)
    for scale_byte in (0, 1, 200):
        mxfp4.test_the_ends_of_the_scales_range(TARGET, scale_byte)


@pytest.mark.parametrize("dim", [64, 128])
def test_split8_products_are_exact(dim):
    test_triton.check_exact_split8_products("cpu", dim)


def test_top_k_of_hard_distributions():
    topk.test_hard_distributions(TARGET, 8320)


@pytest.mark.parametrize(
    ("patterns", "lengths", "k"),
    [
        (["any bits", "plateau", "mostly nan"], [32_768, 32_769], 2048),
        (["ascending", "all equal"], [262_145], 4096),
        (["normal"], [5, 40_003, 262_144], 3),
    ],
)
def test_top_k_through_levels_of_maxima(patterns, lengths, k):
    test_triton.check_top_k("cpu", patterns, lengths, k)


def test_top_k_of_short_rows_and_windows():
    topk.test_short_and_padded_rows(TARGET)
    topk.test_a_length_past_the_width_stops_there(TARGET)
    topk.test_scores_outside_the_window_never_win(TARGET, repeats=1)
    topk.check(torch.randn(2, 100), [100, 100], 4096, "triton", starts=ints([60, 101], "cpu"))


@pytest.mark.parametrize("page_size", [1, 64])
def test_top_k_slots_and_offsets(page_size):
    topk.test_slots_and_offsets(TARGET, page_size, repeats=1)


def test_selection():
    chain.test_selection_is_the_top_k_of_the_logits(TARGET, next_n=3)
    ragged.test_prefill_picks_what_decoding_would(TARGET, "fp8", "fp8")


def test_split8_prefill():
    ragged.test_prefill_picks_what_decoding_would(TARGET, "split8", "fp8")


def test_windows():
    windowed.test_requests_end_to_end(TARGET, heads=4, dim=64)


# No merge, a merge of wide parts and of narrow ones, and more splits than tiles.
@pytest.mark.parametrize(
    ("architecture", "kv_format", "heads", "splits"),
    [(80, "fp8", 4, 1), (89, "fp8", 20, 3), (89, "bf16", 12, 1), (89, "bf16", 2, 17)],
)
def test_attention_with_rising_scores_and_holes(pose, monkeypatch, architecture, kv_format, heads, splits):
    pose(architecture)
    monkeypatch.setattr(triton_backend, "split_count", lambda *_: splits)
    attention.check_rising_scores_and_holes("triton", "cpu", kv_format, heads, k=500)


@attention.both_formats
@pytest.mark.parametrize("name", attention.MAGNITUDES)
def test_attention_at_any_magnitude(kv_format, name):
    q, cache, indices = attention.scaled_inputs(name, kv_format, "cpu", rows=1)
    attention.check(q[:, ::16], cache, indices[:, :129], "triton", tolerance=4e-3)


@attention.both_formats
def test_attention_ignores_indices_outside_the_cache_and_other_heads(kv_format):
    cache, q = attention.poisoned_cache(kv_format, "cpu"), attention.queries(1, 4, "cpu")
    expected = dsa_plugin.sparse_mla(q, cache, ints([[-1, 5, -1, -1, 9]], "cpu"), SCALE, backend="triton")
    q[0, 3] = torch.nan
    indices = ints([[len(cache), 5, 2**31 - 1, -(2**31), 9]], "cpu")
    assert torch.equal(dsa_plugin.sparse_mla(q, cache, indices, SCALE, backend="triton")[:, :3], expected[:, :3])


def test_attention_on_views(monkeypatch):
    monkeypatch.setattr(attention, "K", 130)
    attention.test_views_and_query_parts(TARGET, "fp8")


@pytest.mark.parametrize(("kv_format", "sms"), [("fp8", 1), ("bf16", 20), ("fp16", 1)])
def test_dense_attention(pose, kv_format, sms):
    pose(89, sms)
    dense.dense([1, 0, 65, 200], "cpu", kv_format, next_n=2, heads=4, page_size=48).check("triton")
    dense.test_a_length_for_each_row(TARGET, kv_format)


def test_dense_attention_at_its_limits():
    dense.test_fp16_values_at_their_maximum(TARGET, 1e-4, 4)
    dense.test_a_page_outside_the_cache_holds_no_tokens(TARGET, "bf16", 12)
    dense.test_a_length_past_the_table_stops_there(TARGET)
    dense.test_views(TARGET, "fp8", 12, spaced_dim=1)


@pytest.mark.parametrize(
    ("architecture", "index_format", "kv_format"), [(80, "fp8", "fp8"), (89, "mxfp4", "bf16"), (90, "split8", "fp8")]
)
def test_the_self_check_passes(pose, architecture, index_format, kv_format):
    pose(architecture, sms=3)
    backends = {f"{stage}_backend": "triton" for stage in ("logits", "topk", "attention")}
    shape = ModelShape(index_heads=32, heads=8, top_k=256, kv_format=kv_format, next_ns=(2,))
    plan, faults = checked_plan(dsa_plugin.DSAConfig(index_format=index_format, **backends), shape, "cpu")
    assert (set(plan.backends.values()), faults) == ({"triton"}, {})
