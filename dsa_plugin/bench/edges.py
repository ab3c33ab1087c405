"""Times that the scoreboard cannot show: awkward scores, unused capacity, few heads, and an eager call's host time."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

import dsa_plugin
from dsa_plugin.bench.cases import PAGE_SIZE, SCOREBOARD, TOP_K
from dsa_plugin.bench.timing import graph_microseconds
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Pools, Workload
from dsa_plugin.checks import MAX_CONTEXT

# Each makes scores from normal ones.
_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "plus 100": lambda x: x + 100,
    "times 1e-8": lambda x: x * 1e-8,
    "sorted": lambda x: x.sort().values,
    "periodic": lambda x: x[:, :256].repeat(1, x.shape[1] // 256),
    "cutoff in a plateau": lambda x: (x - 2.5).relu(),
    "all equal": torch.ones_like,
    "three tight clusters": lambda x: torch.randint_like(x, 3) + 1e-4 * x,
}


def _top_k(rows: int, length: int) -> dict[str, float]:
    lengths = torch.full((rows,), length, dtype=torch.int32, device="cuda")
    select = functools.partial(dsa_plugin.topk, lengths=lengths, k=TOP_K)
    draws = [torch.randn(rows, length, device="cuda") for _ in range(8)]
    return {name: graph_microseconds(select, [shape(x) for x in draws]) for name, shape in _SCORES.items()}


def _selection(work: Workload, capacity: int) -> float:
    table = torch.nn.functional.pad(work.table, (0, capacity // PAGE_SIZE - work.table.shape[1]))
    others = work.weights, work.context_lens, table, TOP_K
    return graph_microseconds(
        lambda layer: dsa_plugin.select_tokens(work.index_q, layer.index_caches["fp8"], *others), work.layers
    )


def _triton_logits(pools: Pools, heads: int) -> float:
    work = Workload(SCOREBOARD[0]._replace(index_heads=heads, batch=16, context=65536), pools)
    others = work.weights, work.context_lens, work.table, None, work.width
    return graph_microseconds(
        lambda layer: dsa_plugin.fp8_paged_mqa_logits(
            work.index_q, layer.index_caches["fp8"], *others, backend="triton"
        ),
        work.layers,
    )


def _host_microseconds(call: Callable[[], object]) -> float:
    """Few enough calls at a time that the launch queue never fills."""
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(50):
            call()
        times.append((time.perf_counter() - began) * 1e6 / 50)
    return statistics.median(times)


def _eager(work: Workload) -> dict[str, float]:
    layer = work.layers[0]
    indexer = work.index_q, layer.index_caches["fp8"], work.weights, work.context_lens, work.table
    score = functools.partial(dsa_plugin.fp8_paged_mqa_logits, *indexer, None, work.width)
    select = functools.partial(dsa_plugin.select_tokens, *indexer, TOP_K)
    top_k = functools.partial(dsa_plugin.topk, score(), work.row_lengths, TOP_K, block_table=work.row_table)
    attend = functools.partial(dsa_plugin.sparse_mla, work.q, layer.kv_caches["fp8"], select(), SOFTMAX_SCALE)
    return {call.func.__name__: _host_microseconds(call) for call in (score, top_k, select, attend)}


def measure_edges(pools: Pools) -> dict[str, dict[str, float]]:
    """Microseconds, by experiment and then by input."""
    work = Workload(SCOREBOARD[0]._replace(context=4096), pools)
    return {
        **{f"top-k of {rows} x {n}": _top_k(rows, n) for rows, n in ((1, 131072), (64, 131072), (8192, 8192))},
        "selection over 4096 tokens": {f"capacity {size}": _selection(work, size) for size in (8192, MAX_CONTEXT)},
        "triton logits of 16 x 65536": {f"{heads} heads": _triton_logits(pools, heads) for heads in (4, 8, 16, 32, 64)},
        "host time of an eager call": _eager(work),
    }
