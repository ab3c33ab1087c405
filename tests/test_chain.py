"""The three stages together: selection, CUDA graphs, a shared GPU and `torch.compile`."""

import functools

import pytest
import torch
from inputs import SCALE, expected_attention, expected_picks, indexer, ints, kv_cache, relative_error

import dsa_plugin
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.plan import ModelShape, make_plan

K = 2048


def decode(inputs, q, cache, **options):
    picks = dsa_plugin.select_tokens(*inputs, K, **options)
    return picks, dsa_plugin.sparse_mla(q, cache, picks, SCALE, **options)


def layer(lengths, device, next_n=1, heads=8, kv_format="fp8", **options):
    inputs = indexer(lengths, device, next_n, **options)
    q = torch.randn(len(inputs.weights), heads, 576, device=device).bfloat16()
    return inputs, q, kv_cache(len(inputs.kv_cache) * 64, kv_format, device)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def replay_on_a_busy_gpu(graph, results, replays):
    """The number of replays whose bytes differ from the first's. The other stream takes SMs away at random times."""
    graph.replay()
    first = [result.clone() for result in results]
    busy, matrix = torch.cuda.Stream(), torch.randn(1536, 1536, device="cuda", dtype=torch.bfloat16)
    differing = torch.zeros((), device="cuda")
    for _ in range(replays):
        with torch.cuda.stream(busy):
            (matrix @ matrix).softmax(1)
        for result in results:
            result.fill_(-7)
        graph.replay()
        differing += sum((result != expected).any() for result, expected in zip(results, first, strict=True))
    torch.cuda.synchronize()
    return differing.item()


@pytest.mark.parametrize("next_n", [1, 3, 4, 8])
def test_selection_is_the_top_k_of_the_logits(target, next_n):
    inputs = indexer([2050, 5000, 2, 0], target.device, next_n)
    logits = dsa_plugin.fp8_paged_mqa_logits(*inputs, None, inputs.capacity, backend=target.backend)
    positions = torch.stack([expected_picks(row[:n], K) for row, n in zip(logits, inputs.row_lengths, strict=True)])
    pages = inputs.block_table.repeat_interleave(next_n, 0).gather(1, positions.clamp(min=0).long() // 64)
    offsets = torch.arange(len(logits), dtype=torch.int32, device=target.device) * 10_000
    for options, expected in [
        ({}, pages * 64 + positions % 64),
        ({"returns": "positions"}, positions),
        ({"returns": "positions", "offsets": offsets}, positions + offsets[:, None]),
    ]:
        picks = dsa_plugin.select_tokens(*inputs, K, backend=target.backend, **options)
        assert torch.equal(picks, expected.masked_fill(positions < 0, -1))


@pytest.mark.parametrize("next_n", [2, 3, 4, 6])
def test_a_draft_token_is_hidden_from_those_before_it(target, next_n):
    inputs = indexer([4097], target.device, next_n)
    inputs = inputs._replace(weights=inputs.weights.abs())
    last = inputs.block_table[0, -1:] * 64
    dsa_plugin.write_index_keys(inputs.kv_cache, last, inputs.q.float().sum((0, 1, 2))[None])
    picks = dsa_plugin.select_tokens(*inputs, K, backend=target.backend)
    assert (picks == last).any(1).tolist() == [False] * (next_n - 1) + [True]


def test_picks_do_not_depend_on_the_batch(target):
    inputs = indexer([40_000, *[3000] * (69 if target.device == "cuda" else 1)], target.device)
    alone = [tensor if tensor is inputs.kv_cache else tensor[:1] for tensor in inputs]
    assert torch.equal(*(dsa_plugin.select_tokens(*batch, K, backend=target.backend)[:1] for batch in (alone, inputs)))


def test_torch_compile_keeps_one_graph(target):
    inputs, q, cache = layer([2500, 70], target.device, 2)
    options = {"backend": target.backend}

    def step():
        schedule = dsa_plugin.paged_mqa_schedule(inputs.context_lens, 2, heads=32, **options)
        logits = dsa_plugin.fp8_paged_mqa_logits(*inputs, schedule, 2500)
        return dsa_plugin.topk(logits, ints([69] * 4, target.device), 16, **options), *decode(
            inputs, q, cache, **options
        )

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(*pair) for pair in zip(compiled(), step(), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cute_dsl", "deep_gemm", "triton"])
def test_a_graph_follows_lengths_and_ignores_its_padding(backend):
    if backend == "deep_gemm":
        pytest.importorskip("deep_gemm")
    inputs, q, cache = layer([30_000] * 8, "cuda", 4, capacity=163_840)
    schedule = dsa_plugin.paged_mqa_schedule(inputs.context_lens, 4, heads=32, backend=backend)
    later_stages = "auto" if backend == "deep_gemm" else backend

    def step():
        dsa_plugin.paged_mqa_schedule(inputs.context_lens, 4, heads=32, out=schedule)
        picks = dsa_plugin.select_tokens(*inputs, K, schedule=schedule, topk_backend=later_stages)
        return picks, dsa_plugin.sparse_mla(q, cache, picks, SCALE, backend=later_stages)

    graph, (picks, out) = captured(step)
    inputs.q.view(torch.uint8)[5:], inputs.weights[20:], q[20:] = 255, torch.nan, torch.nan
    for live in ([4, 2049, 2052, 12_345, 30_000], [29_999, 64, 66, 5, 9000]):
        inputs.context_lens.copy_(ints([*live, 1, 0, 7000], "cuda"))
        graph.replay()
        unpadded = inputs.q[:5], inputs.kv_cache, inputs.weights[:20], inputs.context_lens[:5], inputs.block_table[:5]
        assert torch.equal(picks[:20], dsa_plugin.select_tokens(*unpadded, K, backend=backend))
        assert relative_error(out[:20], expected_attention(q[:20], cache, picks[:20])) < 2.2e-3


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize(
    ("batch", "next_n", "heads", "kv_format"), [(1, 1, 8, "fp8"), (4, 4, 16, "bf16"), (16, 4, 128, "fp8")]
)
def test_same_bits_with_and_without_dependent_launch_on_a_busy_gpu(gpu_backend, batch, next_n, heads, kv_format):
    inputs = layer([40_000 - 999 * i for i in range(batch)], "cuda", next_n, heads, kv_format)
    outcomes = []
    for use_pdl in (True, False):
        # Two layers back to back, so that each kernel follows and precedes one of ours.
        step = functools.partial(decode, *inputs, backend=gpu_backend, use_pdl=use_pdl)
        graph, results = captured(lambda step=step: step() + step())
        assert replay_on_a_busy_gpu(graph, results, 1000) == 0
        outcomes += [results[:2], results[2:]]
    assert all(torch.equal(a, b) for outcome in outcomes for a, b in zip(outcome, outcomes[0], strict=True))


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize(("rows", "k"), [(1, 1024), (1, K), (131, K), (132, 1024), (133, K), (512, 1024)])
def test_top_k_finishes_on_a_busy_gpu(gpu_backend, rows, k):
    logits, lengths = torch.randn(rows, 200_000, device="cuda"), ints([200_000] * rows, "cuda")
    assert (
        replay_on_a_busy_gpu(*captured(lambda: [dsa_plugin.topk(logits, lengths, k, backend=gpu_backend)]), 1000) == 0
    )


@pytest.mark.parametrize("rows", [1, 64])
def test_ties_break_alike_on_every_replay(gpu_backend, rows):
    scores = torch.zeros(16_384, device="cuda")
    scores[torch.randperm(16_384)[:1500]] = 1 + torch.rand(1500, device="cuda")
    logits, lengths = scores.repeat(rows, 1), ints([16_384] * rows, "cuda")
    graph, results = captured(lambda: [dsa_plugin.topk(logits, lengths, K, backend=gpu_backend)])
    assert replay_on_a_busy_gpu(graph, results, 25) == 0
    assert (results[0] == expected_picks(scores, K)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 128])
def test_nothing_is_compiled_or_loaded_after_start_up(monkeypatch, heads):
    make_plan(dsa_plugin.DSAConfig(), ModelShape(32, heads), "cuda").load_kernels()
    monkeypatch.setattr(Kernel, "ensure", lambda kernel: pytest.fail(f"{kernel.name} was not loaded"))
    inputs, q, cache = layer([50] * 512, "cuda", heads=heads, capacity=64 * 200)
    for batch in range(1, 513):
        part = inputs._make(tensor if tensor is inputs.kv_cache else tensor[:batch] for tensor in inputs)
        picks, _ = decode(part._replace(block_table=part.block_table[:, : 1 + batch % 200]), q[:batch], cache)
    assert ((picks >= 0).sum(1) == 50).all()
