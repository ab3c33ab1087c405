"""Logits over MXFP4 keys."""

import pytest
import torch
from inputs import indexer

import dsa_plugin
from dsa_plugin.formats.index_cache import index_planes

both_queries = pytest.mark.parametrize("query_format", ["fp8", "mxfp4"])


def mxfp4(lengths, device, *shape, query_format="fp8", **options):
    return indexer(lengths, device, *shape, index_format="mxfp4", query_format=query_format, **options)


def live(inputs, logits):
    return torch.cat([row[:length] for row, length in zip(logits, inputs.row_lengths, strict=True)])


def check(inputs, backend, dtype=torch.float32, rows=None):
    """A norm over the row would see only its largest keys, so each logit is held to the size of its own terms."""
    logits = inputs.logits(backend=backend, output_dtype=dtype)
    assert (logits.shape, logits.dtype) == ((len(inputs.weights), inputs.capacity), dtype)
    for row in rows or range(len(logits)):
        terms = (inputs.weights[row, :, None] * inputs.query_values(row)).square() @ inputs.key_values(row).square().T
        expected = inputs.expected_logits(row)
        allowed = 4e-3 * terms.sum(0).sqrt() + torch.finfo(dtype).eps / 2 * expected.abs()
        assert ((logits[row, : len(expected)] - expected).abs() <= allowed).all(), row
    return logits


def spread(scale_bytes, bits, share=1.0):
    """Lowers the scales of a share of the vectors by up to `bits`, in place. NaN stays."""
    drops = torch.randint_like(scale_bytes, bits + 1) * (torch.rand_like(scale_bytes[..., :1].float()) < share)
    scale_bytes.copy_(torch.where(scale_bytes == 255, 255, 127 + bits // 2 - drops))


def scale_bytes_of(q):
    return q[1].unsqueeze(-1).view(torch.uint8)


@both_queries
@pytest.mark.parametrize(
    ("heads", "next_n", "page_size", "dtype"),
    [
        (16, 1, 32, torch.float32),
        (16, 7, 128, torch.bfloat16),
        (32, 1, 64, torch.float32),
        (32, 3, 128, torch.float16),
        (32, 4, 64, torch.float32),
        (32, 6, 32, torch.float32),
        (64, 1, 64, torch.bfloat16),
        (64, 2, 32, torch.float32),
        (64, 4, 64, torch.float32),
        (64, 5, 64, torch.float16),
        (64, 8, 128, torch.float32),
    ],
)
def test_heads_draft_tokens_pages_and_output_types(target, query_format, heads, next_n, page_size, dtype):
    inputs = mxfp4([9, 1111, 0, 96, 2049], target.device, next_n, heads, page_size, query_format=query_format)
    check(inputs, target.backend, dtype=dtype)


@both_queries
@pytest.mark.parametrize("bits", [11, 12, 15, 80])
def test_any_spread_of_a_keys_scales(target, query_format, bits):
    """Each draft token's query is zero on two blocks, so a key's small blocks often decide its logit."""
    inputs = mxfp4([700, 67], target.device, 4, query_format=query_format)
    spread(index_planes(inputs.kv_cache)[1], bits)
    codes = inputs.q[0] if query_format == "mxfp4" else inputs.q.view(torch.uint8)
    for token, blocks in enumerate([[0, 1], [1, 2], [2, 3], [0, 3]]):
        codes.unflatten(3, (4, -1))[:, token, :, blocks] = 0
    check(inputs, target.backend)


@pytest.mark.parametrize(("heads", "next_n"), [(16, 1), (32, 4), (64, 5)])
@pytest.mark.parametrize("bits", [11, 12, 60])
def test_any_spread_of_a_querys_scales(target, heads, next_n, bits):
    """One head counts in each row, and most keys have a single block."""
    inputs = mxfp4([300, 67, 130], target.device, next_n, heads, query_format="mxfp4")
    spread(scale_bytes_of(inputs.q)[:, ::2], bits)
    inputs.weights.mul_(torch.rand_like(inputs.weights).argsort() == 0)
    blocks = index_planes(inputs.kv_cache)[0].unflatten(2, (4, 16))
    blocks.mul_(torch.rand_like(blocks[..., :1].float()) < 0.3)
    check(inputs, target.backend)


@pytest.mark.parametrize("scale_byte", [0, 1, 6, 7, 200])
def test_the_ends_of_the_scales_range(target, scale_byte):
    inputs = mxfp4([128], target.device)
    index_planes(inputs.kv_cache)[1].fill_(scale_byte)
    # Keeps every sum a normal float32, whatever its order.
    inputs = inputs._replace(weights=inputs.weights * 2.0 ** (30 if scale_byte < 127 else 0))
    check(inputs, target.backend)


def test_a_logit_depends_on_its_own_key_and_query_alone(target):
    inputs = mxfp4([500, 90], target.device, 4, query_format="mxfp4")
    before = inputs.logits(backend=target.backend)
    spread(index_planes(inputs.kv_cache)[1][:, ::3], 40)
    spread(scale_bytes_of(inputs.q)[:, 1], 40)
    after = check(inputs, target.backend)
    untouched = (torch.arange(80, device=target.device) % 64 % 3 != 0).nonzero().flatten()
    assert torch.equal(before[[0, 2, 7]][:, untouched], after[[0, 2, 7]][:, untouched])
    options = {"heads": 32, "index_format": "mxfp4", "query_format": "mxfp4", "backend": target.backend}
    schedule = dsa_plugin.paged_mqa_schedule(inputs.context_lens, 4, max_native_next_n=1, **options)
    assert torch.equal(live(inputs, after), live(inputs, inputs.logits(schedule)))


@both_queries
def test_selection(target, query_format):
    inputs = mxfp4([700, 30], target.device, 2, query_format=query_format)
    lengths = torch.tensor(inputs.row_lengths, dtype=torch.int32, device=target.device)
    expected = dsa_plugin.topk(inputs.logits(backend=target.backend), lengths, 64, backend="torch")
    options = {"index_format": "mxfp4", "returns": "positions", "backend": target.backend}
    assert torch.equal(dsa_plugin.select_tokens(*inputs, 64, **options), expected)


@pytest.mark.parametrize(("heads", "next_n"), [(32, 1), (64, 2), (64, 4), (64, 6)])
def test_long_mixed_batch_wraps_the_ring(gpu_backend, heads, next_n):
    inputs = mxfp4([int(131072 * 50 ** (-(i * 13 % 32) / 31)) for i in range(32)], "cuda", next_n, heads)
    check(inputs, gpu_backend, rows=range(0, 32 * next_n, 3))
