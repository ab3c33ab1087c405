"""The portable `triton` backends: what only they serve, and what they compile to on each architecture."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest
import test_dense as dense
import test_logits as logits
import test_mxfp4 as mxfp4
import test_topk as topk
import torch
from inputs import SCALE, indexer, ints, kv_cache
from torch.torch_version import TorchVersion
from triton_tools import (
    compile_instead_of_launching,
    pose_as,  # noqa: F401
    repeated_shared_stores,
    run_interpreted,
    spilled_bytes,
)

import dsa_plugin
from dsa_plugin import backends
from dsa_plugin.attention.triton_backend import split_count
from dsa_plugin.formats.index_cache import index_planes
from dsa_plugin.logits import triton_backend
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.triton_common.launch import Gpu

CPU = torch.device("cpu")
# The most that a block may have, by architecture.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# Triton 3.6 spills a little more in top-k, off Hopper.
SPILL_BYTES = 64 if TorchVersion(version("triton")) >= "3.8" else 160
FORMATS = [("fp8", "fp8"), ("mxfp4", "fp8"), ("split8", "fp8"), ("mxfp4", "mxfp4")]
each_format = pytest.mark.parametrize("formats", FORMATS, ids="-".join)
# Heads, draft tokens, page size, dimension and output type.
each_shape = pytest.mark.parametrize(
    "shape",
    [
        (4, 8, 4, 64, torch.float32),
        (12, 3, 48, 128, torch.float16),
        (48, 1, 128, 64, torch.bfloat16),
        (64, 6, 32, 128, torch.float32),
    ],
    ids=str,
)


def batch_of(lengths, device, formats, heads, next_n, page_size=64, dim=128):
    return indexer(lengths, device, next_n, heads, page_size, index_format=formats[0], query_format=formats[1], dim=dim)


def check_logits(device, formats, heads, next_n, page_size, dim, dtype):
    inputs = batch_of([9, 200, 0, 64], device, formats, heads, next_n, page_size, dim)
    (logits if formats[0] == "fp8" else mxfp4).check(inputs, "triton", dtype=dtype)


@pytest.mark.gpu(portable=True)
@each_format
@each_shape
def test_logits_of_any_heads_page_size_and_dimension(formats, shape):
    check_logits("cuda", formats, *shape)


def check_exact_split8_products(device, dim):
    """With every code, the extremes included. One head has all the weight, so nothing is rounded."""
    inputs = batch_of([256], device, ("split8", "fp8"), 64, 1, dim=dim)
    high, scales, low = index_planes(inputs.kv_cache.random_(256), "split8")
    scales.view(torch.float32).fill_(1)
    high[:, 0], low[:, 0] = 0x88, 0
    inputs.q.random_(-128, 128)[0, 0, 5] = -128
    for head in (5, 63):
        inputs.weights.zero_()[0, head] = 1
        assert torch.equal(inputs.logits(backend="triton")[0].double(), inputs.expected_logits(0))


@pytest.mark.gpu(portable=True)
@pytest.mark.parametrize("dim", [64, 128])
def test_split8_products_are_exact(dim):
    check_exact_split8_products("cuda", dim)


def check_top_k(device, patterns, lengths, k):
    for name in patterns:
        scores = topk.PATTERNS[name](max(lengths)).to(device)
        topk.check(scores.expand(len(lengths), -1), lengths, k, "triton", [f"{name}, {n}" for n in lengths])


@pytest.mark.gpu(portable=True)
@pytest.mark.parametrize("k", [1, 1025, 2048, 4096])
def test_top_k_at_the_edges_of_each_level(k):
    check_top_k("cuda", topk.PATTERNS, [(1 << bits) + extra for bits in range(12, 19) for extra in (0, 1)], k)
    check_top_k("cuda", topk.PATTERNS, [(1 << 20) - 9, 1 << 20], k)


def test_the_interpreter():
    run_interpreted(Path(__file__).with_name("triton_cases.py"))


@pytest.mark.parametrize(
    ("capability", "heads", "reason"),
    [
        ((7, 5), 64, "needs an NVIDIA GPU from SM80 on, not compute capability 7.5"),
        ((8, 0), 65, "takes 1 to 64 heads, not 65"),
        ((12, 0), 64, None),
    ],
)
def test_refusals(monkeypatch, capability, heads, reason):
    monkeypatch.setattr(backends, "capability", lambda _: capability)
    assert triton_backend.refusal(LogitsProblem(CPU, heads, 64)) == reason


@pytest.mark.parametrize(
    ("blocks", "k", "splits"),
    [(1, 4096, 64), (1, 256, 8), (1, 1, 1), (4, 2048, 32), (32, 2048, 8), (132, 2048, 2), (999, 2048, 1)],
)
def test_splits_fill_one_wave(blocks, k, splits):
    assert split_count(blocks, k, Gpu((9, 0), sms=132)) == splits


@pytest.fixture(params=SHARED_KB, ids="sm_{}".format)
def architecture(request):
    return request.param


@pytest.fixture
def kernels(architecture, pose_as, monkeypatch):  # noqa: F811
    """Those that the test's calls would have launched."""
    pose_as(architecture, sms=100)
    return compile_instead_of_launching(monkeypatch, architecture)


def score_most_tokens(formats, heads):
    next_n = triton_backend.max_next_n(LogitsProblem(CPU, heads, 64, *formats))
    batch_of([9], CPU, formats, heads, next_n).logits(backend="triton")


def attend(kv_format, rows=1, k=2048, slots=3):
    q, indices = torch.zeros(rows, 16, 576).bfloat16(), torch.zeros(rows, k + 1, dtype=torch.int32)[:, rows % 2 :]
    dsa_plugin.sparse_mla(q, kv_cache(slots, kv_format, CPU), indices, SCALE, backend="triton")


def test_the_largest_kernels_fit_and_wait_for_the_one_before(architecture, kernels, tmp_path):
    for formats in FORMATS:
        score_most_tokens(formats, heads=64)
    score_most_tokens(FORMATS[1], heads=32)
    score_most_tokens(FORMATS[2], heads=32)
    dsa_plugin.select_tokens(*indexer([9], CPU), 2048, backend="triton")
    attend("fp8")
    attend("bf16")
    for kv_format in ("fp8", "fp16"):
        dense.dense([9], CPU, kv_format).attend("triton")
    stages = {"dsa_paged_logits", "dsa_group_maxima", "dsa_topk", "dsa_sparse_mla", "dsa_merge_splits"}
    assert {kernel.name for kernel in kernels} == stages
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_KB[architecture] * 1024, kernel.name
        assert spilled_bytes(kernel, tmp_path) <= SPILL_BYTES, kernel.name
        assert not repeated_shared_stores(kernel), kernel.name
        first = re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", kernel.asm["ptx"])[0]
        assert (first == "griddepcontrol.wait") == kernel.metadata.launch_pdl == (architecture >= 90), kernel.name


def summed_layouts(kernel):
    """Of the matrices that it sums along an axis."""
    ir = kernel.asm["ttgir"]
    names = re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\)", ir)
    return {re.search(f"^{name} = (.*)", ir, re.MULTILINE)[1] for name in names}


@pytest.mark.parametrize("formats", FORMATS[:3], ids="-".join)
def test_heads_add_up_in_one_order_for_any_number_of_draft_tokens(kernels, formats):
    """The order follows the layout that the compiler picks, which the interpreter does not show."""
    batch_of([9], CPU, formats, heads=64, next_n=1).logits(backend="triton")
    score_most_tokens(formats, heads=64)
    alone, together = map(summed_layouts, dict.fromkeys(kernels))
    assert len(alone) == 1
    assert alone == together


@pytest.mark.parametrize("architecture", [90])
def test_sizes_strides_and_alignment_compile_nothing(kernels):
    """Triton would specialize on 1, on multiples of 16 and on aligned addresses."""

    def serve(batch, pages, k):
        inputs = indexer([[64 * pages] * 2] * batch, CPU, next_n=2)
        lengths, table = (tensor.repeat(2, 1)[batch:] for tensor in (inputs.context_lens, inputs.block_table))
        for context_lens in (lengths, lengths[:, 1]):
            views = inputs._replace(context_lens=context_lens, block_table=table)
            dsa_plugin.select_tokens(*views, k, backend="triton")
        scores, column = torch.zeros(batch, pages + 1)[:, pages % 2 :], ints([[1] * pages] * batch, CPU)[:, -1]
        dsa_plugin.topk(scores, column, k, starts=column, offsets=column, backend="triton")
        attend("fp8", batch, k, slots=pages)

    serve(1, 1, 2048)
    at_start_up = set(kernels)
    for sizes in [(2, 16, 1), (16, 3, 255), (17, 2, 16), (256, 1, 4095)]:
        serve(*sizes)
    assert set(kernels) == at_start_up
    assert len(at_start_up) == 7
