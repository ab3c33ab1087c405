import pytest
import torch
from inputs import indexer, ints, relative_error

import dsa_plugin
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.logits.schedule import BACKENDS

# FP8 tensor cores keep about 14 bits while they accumulate.
TOLERANCE = {torch.float32: 5e-4, torch.float16: 8e-4, torch.bfloat16: 4e-3}


@pytest.fixture(
    params=[
        "torch",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cute_dsl", "deep_gemm")),
        pytest.param("triton", marks=pytest.mark.gpu(portable=True)),
    ],
)
def backend(request):
    if request.param == "deep_gemm":
        pytest.importorskip("deep_gemm")
    return request.param


def device_of(backend):
    return "cpu" if backend == "torch" else "cuda"


def check(inputs, backend, schedule=None, dtype=torch.float32, rows=None):
    logits = inputs.logits(schedule, output_dtype=dtype, backend=backend)
    assert (logits.shape, logits.dtype) == ((len(inputs.weights), inputs.capacity), dtype)
    for row in rows or range(len(logits)):
        expected = inputs.expected_logits(row)
        if len(expected):
            # In a row of a few keys the heads may cancel by chance, so its scale is that of their terms.
            terms = (
                inputs._replace(weights=inputs.weights.abs()).expected_logits(row) if len(expected) < 32 else expected
            )
            size = terms.norm().item()
            assert (logits[row, : len(expected)] - expected).norm().item() < TOLERANCE[dtype] * size, row
    return logits


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("next_n", range(1, 9))
def test_every_draft_length_across_page_edges(backend, heads, next_n):
    check(indexer([2047, 2048, 2049, 2050, 4097], device_of(backend), next_n, heads), backend)


@pytest.mark.parametrize(
    ("heads", "next_n", "page_size", "dtype"),
    [
        (16, 1, 32, torch.float32),
        (16, 3, 64, torch.float16),
        (16, 8, 128, torch.bfloat16),
        (32, 4, 32, torch.bfloat16),
        (32, 1, 128, torch.float16),
        (64, 5, 32, torch.float16),
        (64, 2, 128, torch.float32),
        (64, 1, 64, torch.bfloat16),
    ],
)
def test_heads_pages_and_output_types(target, heads, next_n, page_size, dtype):
    check(indexer([9, 1111, 96, 3000, 33], target.device, next_n, heads, page_size), target.backend, dtype=dtype)


def test_a_length_for_each_row(backend):
    check(indexer([[700, 3, 64, 65], [0, -1, 0, 0], [1, 2, 900, 130]], device_of(backend), 4), backend)


@pytest.mark.parametrize(("next_n", "limit", "native"), [(4, 2, 2), (6, 4, 3), (5, 4, 1), (16, None, 8)])
def test_expansion_gives_the_same_bits(target, next_n, limit, native):
    inputs = indexer([500, 77], target.device, next_n)
    results = []
    for max_native in (1, limit):
        schedule = dsa_plugin.paged_mqa_schedule(
            inputs.context_lens, next_n, heads=32, backend=target.backend, max_native_next_n=max_native
        )
        logits = check(inputs, target.backend, schedule)
        results.append(torch.cat([row[:length] for row, length in zip(logits, inputs.row_lengths, strict=True)]))
    problem = LogitsProblem(inputs.q.device, heads=32, page_size=64)
    assert schedule.layout.native_next_n == min(native, BACKENDS[target.backend].max_next_n(problem))
    assert torch.equal(*results)


@pytest.mark.parametrize("batch", [32, 33, 64, 256])
def test_empty_requests_around_one_live_one(backend, batch):
    for live in (None, 0, batch // 2, batch - 1):
        check(indexer([300 * (i == live) for i in range(batch)], device_of(backend)), backend, rows=[live or 0])


def test_no_rows(backend):
    assert check(indexer([], device_of(backend)), backend).shape == (0, 64)


@pytest.mark.parametrize("next_n", [1, 2, 3])
def test_one_page_leaves_most_blocks_idle(backend, next_n):
    check(indexer([64], device_of(backend), next_n), backend)


def test_a_schedule_is_refreshed_in_place(backend):
    inputs = indexer([900, 2500], device_of(backend), 4)
    schedule = dsa_plugin.paged_mqa_schedule(ints([5, 5], device_of(backend)), 4, heads=32, backend=backend)
    assert dsa_plugin.paged_mqa_schedule(inputs.context_lens, 4, heads=32, out=schedule) is schedule
    assert schedule.backend == backend
    check(inputs, "auto", schedule)


def test_strided_table_and_lengths(backend):
    inputs = indexer([900, 130, 2500], device_of(backend), 2)
    table, lengths = (tensor.repeat_interleave(3, 0)[::3] for tensor in (inputs.block_table, inputs.context_lens))
    check(inputs._replace(block_table=table, context_lens=lengths), backend)


@pytest.mark.parametrize(("heads", "next_n"), [(32, 1), (32, 4), (64, 4), (64, 6)])
def test_long_mixed_batch_wraps_the_ring(gpu_backend, heads, next_n):
    lengths = [int(131072 * 50 ** (-(i * 13 % 32) / 31)) for i in range(32)]
    check(indexer(lengths, "cuda", next_n, heads), gpu_backend, rows=range(0, 32 * next_n, 3))


def test_the_longest_context(gpu_backend):
    check(indexer([1 << 20], "cuda"), gpu_backend)


def test_more_rows_than_a_grid_dimension(gpu_backend):
    check(indexer([3] * 70_000, "cuda"), gpu_backend, rows=[0, 65_535, 65_536, 69_999])


@pytest.mark.parametrize(("stride", "pages"), [(1_002_240, [2142, 2143]), (8448, [254_200, 254_201, 508_401])])
def test_pages_past_two_gigabytes(gpu_backend, stride, pages):
    inputs = indexer([64 * len(pages)], "cuda")
    pool = torch.empty((pages[-1] + 1) * stride, dtype=torch.uint8, device="cuda")
    cache = pool.as_strided((pages[-1] + 1, 64, 1, 132), (stride, 132, 132, 1))
    cache[pages] = inputs.kv_cache[inputs.block_table[0].long()]
    check(inputs._replace(kv_cache=cache, block_table=ints([pages], "cuda")), gpu_backend)


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.gpu
def test_as_accurate_as_deep_gemm(gpu_backend, heads):
    pytest.importorskip("deep_gemm")
    inputs = indexer([32768], "cuda", 2, heads)
    expected = inputs.expected_logits(1)[None]
    ours, theirs = (relative_error(check(inputs, backend)[1:], expected) for backend in (gpu_backend, "deep_gemm"))
    assert ours <= 1.25 * theirs
