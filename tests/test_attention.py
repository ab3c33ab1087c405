import pytest
import torch
from inputs import SCALE, expected_attention, ints, kv_cache, relative_error

import dsa_plugin
from dsa_plugin.attention import cute_dsl, triton_backend

K, SLOTS = 2048, 8192
# Rounding the output to bf16 alone costs 1.7e-3. On bf16 tokens, the weights are rounded too.
TOLERANCE = {"fp8": 2.2e-3, "bf16": 3e-3}
both_formats = pytest.mark.parametrize("kv_format", TOLERANCE)


def queries(rows, heads, device, magnitudes=1.0):
    return (torch.randn(rows, heads, 576, device=device) * magnitudes).bfloat16()


def picks(rows, device, k=K):
    """Never the first or the last slot, where a mishandled -1 would land."""
    return torch.rand(rows, SLOTS - 2, device=device).argsort()[:, :k].int() + 1


def poisoned_cache(kv_format, device, magnitudes=1.0):
    cache = kv_cache(SLOTS, kv_format, device, magnitudes)
    cache.view(torch.uint8)[[0, -1]] = 255
    return cache


def check(q, cache, indices, backend, tolerance=None):
    out = torch.full((*q.shape[:2], 512), torch.nan, dtype=torch.bfloat16, device=q.device)
    assert dsa_plugin.sparse_mla(q, cache, indices, SCALE, out=out, backend=backend) is out
    error = relative_error(out, expected_attention(q, cache, indices))
    assert error < (tolerance or TOLERANCE["fp8" if cache.dtype == torch.uint8 else "bf16"])
    return error


@both_formats
@pytest.mark.parametrize("heads", [4, 8, 12, 16, 32, 64, 100, 128])
def test_head_counts(target, kv_format, heads):
    for rows in (1, 5, 40, 140) if target.device == "cuda" else (2,):
        cache = poisoned_cache(kv_format, target.device)
        check(queries(rows, heads, target.device), cache, picks(rows, target.device), target.backend)


def check_rising_scores_and_holes(backend, device, kv_format, heads, k=K):
    """The scores of later tiles dwarf those of earlier ones, so the running peak has to move."""
    cache = poisoned_cache(kv_format, device, torch.linspace(0.1, 8, SLOTS, device=device)[:, None])
    indices = picks(4, device, k).sort().values
    indices[1, 100 : k * 3 // 4] = indices[2, torch.rand(k) < 0.3] = indices[3] = -1
    check(queries(4, heads, device), cache, indices, backend, tolerance=3e-3)


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize("block_heads", [8, 16, 32, 64])
@pytest.mark.parametrize("splits", [1, 3, 9, 32])
def test_every_partition_with_rising_scores_and_holes(monkeypatch, kv_format, block_heads, splits):
    monkeypatch.setattr(cute_dsl, "partition", lambda *_: [cute_dsl.Launch(4, block_heads, splits)])
    check_rising_scores_and_holes("cute_dsl", "cuda", kv_format, heads=72)


@pytest.mark.gpu
@pytest.mark.parametrize("block_heads", [8, 16])
def test_paired_blocks_with_rising_scores_and_holes(monkeypatch, block_heads):
    monkeypatch.setattr(cute_dsl, "partition", lambda *_: [cute_dsl.Launch(4, block_heads, 1, paired=True)])
    check_rising_scores_and_holes("cute_dsl", "cuda", "fp8", heads=72)


@both_formats
@pytest.mark.parametrize("heads", [8, 12, 64])
def test_a_prefills_rows(gpu_backend, kv_format, heads):
    check(queries(700, heads, "cuda"), poisoned_cache(kv_format, "cuda"), picks(700, "cuda"), gpu_backend)


@pytest.mark.gpu(portable=True)
@both_formats
@pytest.mark.parametrize("splits", [1, 2, 3, 8, 9, 17, 64])
def test_tritons_splits_with_rising_scores_and_holes(monkeypatch, kv_format, splits):
    monkeypatch.setattr(triton_backend, "split_count", lambda *_: splits)
    check_rising_scores_and_holes("triton", "cuda", kv_format, heads=72)


@both_formats
@pytest.mark.parametrize("repeats", [1, 20])
def test_missing_picks_anywhere(target, kv_format, repeats):
    column = torch.arange(K, device=target.device)
    holes = torch.stack([column < 64, column < 1024, column < K - 1, column >= 0, column >= 5, column % 3 == 0])
    indices = picks(6, target.device).masked_fill(holes, -1).repeat(repeats, 1)
    q = queries(len(indices), 8, target.device)
    q[3] = torch.nan  # a row without picks gives zeros whatever its query
    check(q, poisoned_cache(kv_format, target.device), indices, target.backend)


@both_formats
@pytest.mark.parametrize("k", [1, 63, 65, 1000, 4096])
def test_any_number_of_picks(target, kv_format, k):
    cache = poisoned_cache(kv_format, target.device)
    check(queries(3, 16, target.device), cache, picks(3, target.device, k), target.backend)


def test_an_index_past_the_cache_is_no_pick(target):
    q, cache, indices = queries(2, 8, target.device), kv_cache(SLOTS, "fp8", target.device), picks(2, target.device)
    results = [
        dsa_plugin.sparse_mla(q, cache, indices.masked_fill(indices % 2 == 0, hole), SCALE, backend=target.backend)
        for hole in (-1, SLOTS, 2**31 - 1, -(2**31))
    ]
    assert all(torch.equal(result, results[0]) for result in results)


def latent_only(factor):
    return torch.where(torch.arange(576) < 512, factor, 1.0)


def group_spread(bits):
    return (2 ** (bits * torch.rand(SLOTS, 5) - bits + 2)).repeat_interleave(128, 1)[:, :576]


MAGNITUDES = {
    "gaussian": lambda: (torch.tensor(1.0), torch.tensor(1.0)),
    "sharp softmax": lambda: (torch.tensor(16.0), torch.tensor(1.0)),
    "scales over 2^12": lambda: (torch.tensor(1.0), group_spread(12)),
    "scales over 2^40": lambda: (torch.tensor(1.0), group_spread(40)),
    "large queries": lambda: (latent_only(1e6), latent_only(1e-6)),
    "large keys": lambda: (latent_only(1e-6), latent_only(1e6)),
    "limits of the range": lambda: (torch.tensor(2.0**40), torch.tensor(2.0**-40)),
    "limits, reversed": lambda: (torch.tensor(2.0**-40), torch.tensor(2.0**40)),
    "uneven heads": lambda: (torch.logspace(-6, 0.5, 64)[:, None], torch.tensor(1.0)),
    "zero queries": lambda: (torch.tensor(0.0), torch.tensor(1.0)),
    "zero tokens": lambda: (torch.tensor(1.0), (torch.rand(SLOTS, 1) < 0.5).float()),
}


def scaled_inputs(name, kv_format, device, rows=2):
    q_size, token_size = (size.to(device) for size in MAGNITUDES[name]())
    return queries(rows, 64, device, q_size), poisoned_cache(kv_format, device, token_size), picks(rows, device)


@both_formats
@pytest.mark.parametrize("name", MAGNITUDES)
def test_magnitudes(target, kv_format, name):
    for rows in (1, 4, 100) if target.device == "cuda" else (1,):  # each kind of MMA, with and without splits
        check(*scaled_inputs(name, kv_format, target.device, rows), target.backend, tolerance=4e-3)


@both_formats
@pytest.mark.parametrize("name", MAGNITUDES)
@pytest.mark.gpu
def test_as_accurate_as_flash_mla(gpu_backend, kv_format, name):
    flash_mla = pytest.importorskip("flash_mla")
    q, cache, indices = scaled_inputs(name, kv_format, "cuda")
    if kv_format == "fp8":
        theirs = flash_mla.flash_mla_with_kvcache(
            *(q[:, None], cache.view(-1, 64, 1, 656), None, None, 512, flash_mla.get_mla_metadata()[0]),
            softmax_scale=SCALE,
            is_fp8_kvcache=True,
            indices=indices[:, None],
            use_legacy=True,
        )[0]
    else:
        theirs = flash_mla.flash_mla_sparse_fwd(q, cache, indices[:, None], SCALE, use_legacy=True)[0]
    their_error = relative_error(theirs.reshape(2, 64, 512), expected_attention(q, cache, indices))
    assert their_error < 0.1
    check(q, cache, indices, gpu_backend, tolerance=1.25 * their_error)


@both_formats
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_broken_head_leaves_the_others_alone(target, kv_format, poison):
    q, cache, indices = queries(1, 8, target.device), kv_cache(SLOTS, kv_format, target.device), picks(1, target.device)
    q[0, 7, 9] = poison
    out = dsa_plugin.sparse_mla(q, cache, indices, SCALE, backend=target.backend)
    assert relative_error(out[:, :7], expected_attention(q[:, :7], cache, indices)) < TOLERANCE[kv_format]


@both_formats
def test_views_and_query_parts(target, kv_format):
    cache, indices = poisoned_cache(kv_format, target.device), picks(6, target.device, 2100)[::2, 3 : K + 3]
    padded = queries(3, 64, target.device)
    padded[:, 8:] = torch.nan
    q = padded[:, :8]
    expected = dsa_plugin.sparse_mla(q.contiguous(), cache, indices.contiguous(), SCALE, backend=target.backend)
    head_major = q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    for query in (q, (head_major, q[..., 512:])):
        buffer = torch.ones(3, 16, 512, dtype=torch.bfloat16, device=target.device)
        dsa_plugin.sparse_mla(query, cache, indices, SCALE, out=buffer[:, :8], backend=target.backend)
        assert torch.equal(buffer[:, :8], expected)
        assert (buffer[:, 8:] == 1).all()


@pytest.mark.parametrize(("kv_format", "edges"), [("fp8", [3_273_604, 6_547_207]), ("bf16", [1_864_135, 3_728_271])])
def test_slots_past_two_gigabytes(gpu_backend, kv_format, edges):
    slots = ints([edge + step for edge in edges for step in range(-2, 3)], "cuda")
    tokens, q = torch.randn(len(slots), 576, device="cuda"), queries(1, 8, "cuda")
    large, small = (dsa_plugin.new_kv_cache(size, kv_format, "cuda") for size in (edges[-1] + 3, len(slots)))
    packed = torch.arange(len(slots), dtype=torch.int32, device="cuda")
    dsa_plugin.write_kv(large, slots, tokens)
    dsa_plugin.write_kv(small, packed, tokens)
    pairs = (large, slots), (small, packed)
    assert torch.equal(*(dsa_plugin.sparse_mla(q, c, s[None], SCALE, backend=gpu_backend) for c, s in pairs))


def test_more_rows_than_a_grid_dimension(gpu_backend):
    q, cache = queries(70_000, 4, "cuda"), kv_cache(SLOTS, "fp8", "cuda")
    indices = torch.randint(SLOTS, (len(q), 8), dtype=torch.int32, device="cuda")
    out = dsa_plugin.sparse_mla(q, cache, indices, SCALE, backend=gpu_backend)
    assert relative_error(out[-3:], expected_attention(q[-3:], cache, indices[-3:])) < TOLERANCE["fp8"]
