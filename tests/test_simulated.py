"""Our Hopper kernels on the simulator, through the checks that they face on a GPU; then the simulator itself."""

import re
from types import SimpleNamespace

import pytest
import test_attention as attention
import test_chain as chain
import test_dense as dense
import test_logits as logits
import test_mxfp4 as mxfp4
import test_ragged as ragged
import test_split8 as split8
import test_topk as topk
import test_windowed as windowed
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inputs import indexer, ints
from simulator import KernelFault, simulated_hopper  # noqa: F401

import dsa_plugin
from dsa_plugin.attention import cute_dsl
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.plan import ModelShape, make_plan
from dsa_plugin.topk import cute_dsl as topk_kernels

TARGET = SimpleNamespace(backend="cute_dsl", device="cpu")


@pytest.fixture(autouse=True)
def hopper(simulated_hopper):  # noqa: F811
    return simulated_hopper


# Each page size and type, an odd number of draft tokens, and more columns than one MMA takes.
@pytest.mark.parametrize(
    ("heads", "next_n", "page_size", "dtype"),
    [(32, 1, 64, torch.float32), (16, 3, 128, torch.bfloat16), (64, 5, 32, torch.float16)],
)
def test_logits(heads, next_n, page_size, dtype):
    logits.test_heads_pages_and_output_types(TARGET, heads, next_n, page_size, dtype)


@pytest.mark.parametrize("sms", [1, 7, 132])
def test_logits_share_a_batch_with_empty_requests(hopper, sms):
    hopper.sms = sms
    logits.check(indexer([0] * 40 + [4100, 0, 1] + [0] * 30 + [65, 700], "cpu"), "cute_dsl")


# Four, three and two scorers in turn, and two that share each tile.
@pytest.mark.parametrize(
    ("query_format", "heads", "next_n", "page_size", "dtype"),
    [
        ("fp8", 32, 1, 64, torch.float32),
        ("mxfp4", 32, 3, 128, torch.float16),
        ("fp8", 64, 2, 32, torch.bfloat16),
        ("mxfp4", 64, 5, 64, torch.float32),
    ],
)
def test_mxfp4_logits(hopper, query_format, heads, next_n, page_size, dtype):
    hopper.sms = 2
    mxfp4.test_heads_draft_tokens_pages_and_output_types(TARGET, query_format, heads, next_n, page_size, dtype)


def test_mxfp4_scales():
    for bits in (11, 12, 60):
        mxfp4.test_any_spread_of_a_keys_scales(TARGET, "fp8", bits)
        mxfp4.test_any_spread_of_a_querys_scales(TARGET, 64, 5, bits)
    mxfp4.test_the_ends_of_the_scales_range(TARGET, 0)
    mxfp4.test_a_logit_depends_on_its_own_key_and_query_alone(TARGET)


@pytest.mark.parametrize(("heads", "next_n", "page_size"), [(32, 1, 64), (64, 5, 32)])
def test_split8_logits(heads, next_n, page_size):
    split8.test_logits(TARGET, heads, next_n, page_size)


def test_split8_extremes():
    split8.test_the_largest_dots_are_exact(TARGET)
    split8.test_ties_go_to_the_lower_position(TARGET)


def test_split8_long_and_short_rows():
    split8.test_long_rows_take_two_passes_and_short_ones_one(TARGET, 16, 32, 100)


# One block streams the row, and three hold it whole.
@pytest.mark.parametrize("name", split8.HARD_KEYS)
def test_split8_picks_do_not_depend_on_the_cluster(monkeypatch, name):
    inputs = split8.split8([24_003], "cpu")
    split8.rewrite(inputs, 0, split8.HARD_KEYS[name](24_003))
    picks = []
    for size in (1, 3):
        monkeypatch.setattr(topk_kernels, "cluster_size", lambda *_, size=size: size)
        picks.append(split8.check(inputs, "cute_dsl"))
    assert torch.equal(*picks)


def test_prefill_selection():
    ragged.test_prefill_picks_what_decoding_would(TARGET, "mxfp4", "mxfp4")
    ragged.test_few_rows_and_groups_that_reach_back(TARGET, [0, 200], [2, 3], 1)
    ragged.test_rows_before_the_first_request_pick_nothing(TARGET)


@pytest.mark.parametrize(("sms", "heads", "dim"), [(3, 4, 64), (40, 64, 128)])
def test_windows(hopper, sms, heads, dim):
    hopper.sms = sms
    windowed.test_requests_end_to_end(TARGET, heads, dim)
    windowed.check(windowed.random_windows(300, heads, dim, "cpu"), "cute_dsl")


def test_keys_before_a_groups_windows_are_skipped():
    logits = windowed.check(windowed.flat([640] * 8, [700] * 8, 700, 4, 128, "cpu"), "cute_dsl")
    assert logits[:, :640].isnan().all()


# One block and a cluster, each with a share that fits shared memory and with one that is streamed.
@pytest.mark.parametrize(("cluster", "length"), [(1, 5000), (1, 65_536), (3, 65_536), (8, 8320)])
def test_top_k_of_hard_distributions(hopper, cluster, length):
    hopper.sms = cluster * len(topk.PATTERNS) + 6 * max(0, cluster - 2)
    topk.test_hard_distributions(TARGET, length)


@pytest.mark.parametrize("length", [10_000, 65_536])
def test_prefills_smaller_top_k_blocks_on_hard_distributions(monkeypatch, length):
    run = topk_kernels.run

    def run_as_groups(logits, *arguments):
        run(logits, *arguments, groups=torch.arange(len(logits), dtype=torch.int32)[:, None].repeat(1, 2))

    monkeypatch.setattr(topk_kernels, "run", run_as_groups)
    topk.test_hard_distributions(TARGET, length)


def test_top_k_of_short_rows_and_windows(hopper):
    hopper.sms = 16
    topk.test_short_and_padded_rows(TARGET)
    topk.test_a_length_past_the_width_stops_there(TARGET)
    topk.test_scores_outside_the_window_never_win(TARGET, repeats=1)


def test_start_up_loads_the_kernels_that_calls_use(hopper, monkeypatch):
    launched, launch = [], hopper.launch
    monkeypatch.setattr(hopper, "launch", lambda kernel, *rest: (launched.append(kernel), launch(kernel, *rest)))
    chain.decode(*chain.layer([50], "cpu", heads=8))
    ragged.Prefill([70], [3], "cpu").select()
    loaded = make_plan(dsa_plugin.DSAConfig(), ModelShape(32, 8, prefill=True), "cpu").kernels()
    assert len(launched) == 7
    assert set(launched) <= set(loaded)


def test_selection():
    chain.test_selection_is_the_top_k_of_the_logits(TARGET, next_n=1)


# Both kinds of MMA in both formats, no merge and both merges. A single split wraps the ring.
@pytest.mark.parametrize(
    ("kv_format", "launch"),
    [
        *(("fp8", launch) for launch in [(8, 1), (16, 9), (16, 1, True), (32, 1), (64, 2)]),
        *(("bf16", launch) for launch in [(16, 2), (32, 1), (64, 1), (64, 2)]),
    ],
    ids=str,
)
def test_attention_with_rising_scores_and_holes(monkeypatch, kv_format, launch):
    block_heads = launch[0]
    monkeypatch.setattr(cute_dsl, "partition", lambda *_: [cute_dsl.Launch(3, *launch)])
    cache = attention.poisoned_cache(kv_format, "cpu", torch.linspace(0.1, 8, attention.SLOTS)[:, None])
    indices = attention.picks(3, "cpu", 700).sort().values
    indices[1, 100:400] = indices[1, ::3] = indices[2] = -1
    attention.check(attention.queries(3, block_heads + 4, "cpu"), cache, indices, "cute_dsl", tolerance=3e-3)


def test_attention_on_views():
    attention.test_views_and_query_parts(TARGET, "fp8")


# Each format, both kinds of block, and heads that fill several blocks.
@pytest.mark.parametrize(("kv_format", "next_n", "heads"), [("fp8", 3, 8), ("bf16", 2, 50), ("fp16", 1, 4)])
def test_dense_attention(kv_format, next_n, heads):
    dense.test_heads_and_query_tokens(TARGET, kv_format, next_n, heads)


@pytest.mark.parametrize("sms", [4, 60])
def test_dense_attention_with_few_splits_and_with_many(hopper, sms):
    hopper.sms = sms
    dense.test_fp16_values_at_their_maximum(TARGET, 1e-4, 4)
    dense.dense([3000], "cpu", "fp16", heads=2, page_size=48).check("cute_dsl")
    dense.test_a_length_for_each_row(TARGET, "fp8")


@pytest.mark.parametrize(("kv_format", "heads", "page_size"), [("fp8", 16, 48), ("bf16", 12, 48), ("bf16", 72, 192)])
def test_dense_pages_with_each_kind_of_copy(kv_format, heads, page_size):
    dense.test_any_page_size(TARGET, kv_format, heads, page_size)
    dense.test_a_page_outside_the_cache_holds_no_tokens(TARGET, kv_format, heads)


def test_a_tensor_map_follows_the_caches_strides():
    dense.test_views(TARGET, "bf16", 72, spaced_dim=2)
    dense.test_pages_that_are_one_in_memory(TARGET)


def test_a_merge_of_many_heads_a_block():
    dense.test_split_requests_throughout_a_large_batch(TARGET)


@pytest.mark.parametrize("requests", [32, 33])
def test_dense_attention_with_and_without_a_launch_for_the_splits(requests):
    dense.test_batches_on_both_sides_of_a_launch_for_the_splits(TARGET, requests)


@pytest.mark.parametrize("query_size", [1e-4, 65_504])
def test_wide_blocks_at_fp16s_maximum(query_size):
    dense.test_fp16_values_at_their_maximum(TARGET, query_size, 32)


def dense_splits(lengths, splits, per_wave):
    firsts, owners = ints([0] * (len(lengths) + 1), "cpu"), ints([-1] * splits, "cpu")
    launch = Kernel("attention.hopper.dense_splits").launch
    launch(ints(lengths, "cpu")[:, None], firsts, owners, 1, 2**20, per_wave, True)
    return firsts, owners


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(-5, 2**20 + 100), min_size=1, max_size=70),
    repeats=st.sampled_from([1, 8]),
    spare=st.integers(0, 140),
)
def test_a_dense_batch_is_split_as_finely_as_fits(lengths, repeats, spare):
    lengths = lengths * repeats
    firsts, owners = dense_splits(lengths, len(lengths) + spare, len(lengths) + spare)
    tiles = -(-torch.tensor(lengths).clamp(0, 2**20) // 64)
    by_run = -(-tiles // torch.arange(1, 2**14 + 1)[:, None])
    finest = by_run[by_run.sum(1) <= len(owners)][0]
    # Splits that would shorten the longest request by no more than they cost are left out.
    if tiles.max() <= int((by_run.sum(1) > len(owners)).sum()) + 1 + 4:
        finest = tiles.sign()
    assert firsts.tolist() == [0, *finest.cumsum(0).tolist()]
    assert owners[: firsts[-1]].tolist() == torch.repeat_interleave(finest).tolist()


@pytest.mark.parametrize(("requests", "splits"), [(12, 1), (7, 2)])
def test_a_dense_batch_that_fills_its_waves_is_not_split(requests, splits):
    assert dense_splits([8192] * requests, 6 * -(-requests // 3), 6)[0].diff().tolist() == [splits] * requests


@pytest.mark.parametrize(
    ("tiles", "splits"), [([100, 100, 100], [2, 2, 2]), ([50, 30, 30], [2, 2, 2]), ([500, 300, 300], [5, 3, 3])]
)
def test_a_dense_batch_takes_a_second_wave_only_if_it_ends_sooner(tiles, splits):
    assert dense_splits([64 * count for count in tiles], 12, 6)[0].diff().tolist() == splits


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"bar\.sync 0;", "", KernelFault, "mbarrier is not initialized"),
        (r"bar\.sync \S+ 256;", "", AssertionError, "nan"),
        (r"@p mbarrier\.arrive\..*?;", "", KernelFault, r"(?s)deadlock.*mbarrier\.try_wait"),
        (r"(ld\.global\.v4\.b32 .*)\];", r"\1+16];", KernelFault, "outside the arguments"),
    ],
    ids=["no barrier at the start", "no barrier around the queries", "stages never freed", "read past the queries"],
)
def test_a_broken_logits_kernel_fails(hopper, pattern, replacement, error, message):
    hopper.edit_ptx = lambda ptx: re.sub(pattern, replacement, ptx)
    with pytest.raises(error, match=message):
        logits.check(indexer([3000], "cpu"), "cute_dsl")


def run_snippet(hopper, snippet):
    """Takes the place of the top-k kernel, in a cluster of two. Returns the `d` of the first block's thread 0."""
    body = f"""{{
        .reg .b16 h; .reg .b32 d, t, rank, s; .reg .b64 out; .reg .pred p, first;
        mov.u32 t, %tid.x; mov.u32 rank, %cluster_ctarank; mov.b32 s, __dynamic_shmem__0; ld.param.b64 out, [param_2];
        or.b32 d, t, rank; setp.eq.b32 first, d, 0;
        {snippet}
        @first st.global.b32 [out], d;
    }}"""
    hopper.sms, hopper.edit_ptx = 2, lambda ptx: ptx[: ptx.index("{")] + body
    return dsa_plugin.topk(torch.zeros(1, 4), ints([4], "cpu"), 1, backend="cute_dsl").item() & 0xFFFFFFFF


# Cases that the kernels above do not reach.
@pytest.mark.parametrize(
    ("snippet", "expected"),
    [
        ("prmt.b32 d, 0x0080017F, 0xC3000000, 0x7A81;", 0xC3FF0001),
        ("max.u16x2 d, 0x80000001, 0x7FFF0002;", 0x80000002),
        ("min.s16x2 d, 0x0001FFFF, 0x80000002;", 0x8000FFFF),
        ("bfe.u32 d, 0xF0000000, 28, 8;", 0xF),
        ("bfe.s32 d, 0x00000A00, 8, 4;", 0xFFFFFFFA),
        ("bfi.b32 d, 0xFF, 0x10000001, 4, 4;", 0x100000F1),
        ("lop3.b32 d, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("rem.u32 d, -1, 10;", 5),
        ("shr.s32 d, -8, 40; shl.b32 t, 1, 32; add.s32 d, d, t;", 0xFFFFFFFF),
        ("mov.b16 h, 0xFE01; cvt.rn.f16x2.e4m3x2 d, h;", 0xDF001800),
        ("cvt.rn.bf16x2.f32 d, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("setp.eq.b32 p, t, 31; vote.sync.any.pred p, p, -1; selp.b32 d, 1, 0, p;", 1),
        ("setp.lt.u32 p, t, 70; bar.red.popc.u32 d, 0, p;", 70),
        ("st.shared.b32 [s], 0x8100; ld.shared.u8 d, [s+1]; ld.shared.s8 t, [s+1]; xor.b32 d, d, t;", 0xFFFFFF00),
        ("ld.shared.b32 d, [s];", 0xFFFFFFFF),
        (
            "@first st.global.b32 [out], 7; st.shared.b32 [s], 1;"
            "cp.async.ca.shared.global [s], [out], 4; ld.shared.b32 d, [s];",
            0xFFFFFFFF,
        ),
    ],
)
def test_instructions(hopper, snippet, expected):
    assert run_snippet(hopper, snippet) == expected


@pytest.mark.parametrize(
    ("snippet", "message"),
    [
        ("tanh.approx.f32 d, d;", "unknown instruction.*tanh"),
        ("ld.global.b32 d, [out+4];", "outside the arguments"),
        ("ld.global.u16 h, [out+1];", "misaligned global"),
        ("ld.shared.v2.b32 {d, t}, [s+4];", "misaligned shared"),
        ("st.shared.b32 [s+200000], d;", "outside the launch"),
        ("@first bar.warp.sync -1; bar.sync 0;", "diverged"),
        ("AGAIN: bra AGAIN;", "endless loop"),
        (
            "@!first ret; barrier.cluster.arrive; barrier.cluster.wait;"
            "mapa.shared::cluster.u32 s, s, 1; ld.shared::cluster.b32 d, [s];",
            "has exited",
        ),
    ],
)
def test_faults(hopper, snippet, message):
    with pytest.raises(KernelFault, match=message):
        run_snippet(hopper, snippet)
