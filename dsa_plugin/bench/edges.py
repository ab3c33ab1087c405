"""Times that the scoreboard cannot show: awkward scores and keys, spare capacity, few heads, writers, and host time."""

import functools
import operator
import statistics
import time
from collections.abc import Callable

import torch

import dsa_plugin
from dsa_plugin.bench.cases import PAGE_SIZE, SCOREBOARD, TOP_K
from dsa_plugin.bench.timing import graph_microseconds
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Pools, Workload
from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.prologue.interface import INDEX_ROPE_DIM
from dsa_plugin.prologue.op import store_index_keys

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
# Likewise for keys. Those that split8's scan cannot tell apart all become candidates.
_KEYS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "copies of 16": lambda x: 0.1 * x + x[torch.randint(16, (len(x),), device=x.device)],
    "copies of 1": lambda x: 0.1 * x + x[0],
    "all equal": lambda x: x[0].expand_as(x),
}
_FORMATS = ("fp8", "split8")
_V32 = next(case for case in SCOREBOARD if case.model == "v32-tp8")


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


def _selection_by_keys(pools: Pools, batch: int, context: int) -> dict[str, float]:
    work, times = Workload(_V32._replace(batch=batch, context=context), pools), {}
    slots = torch.arange(batch * context, device="cuda")
    for name, shape in _KEYS.items():
        keys = shape(torch.randn(len(slots), INDEX_DIM, device="cuda"))
        for index_format in _FORMATS:
            cache = dsa_plugin.new_index_cache(len(slots) // PAGE_SIZE, PAGE_SIZE, "cuda", index_format=index_format)
            dsa_plugin.write_index_keys(cache, slots, keys, index_format=index_format)
            select = functools.partial(_select, work, index_format)
            times[f"{name}, {index_format}"] = graph_microseconds(select, [cache.clone() for _ in work.layers])
    return times


def _select(work: Workload, index_format: str, cache: torch.Tensor) -> torch.Tensor:
    q, weights = work.queries[index_format]
    return dsa_plugin.select_tokens(q, cache, weights, work.context_lens, work.table, TOP_K, index_format=index_format)


def _writers(rows: int, index_format: str) -> dict[str, Callable[[], object]]:
    q = torch.randn(rows, _V32.index_heads, INDEX_DIM, dtype=torch.bfloat16, device="cuda")
    keys, gates, slots = q[:, 0].contiguous(), q[..., 0].float(), torch.arange(rows, device="cuda")
    cos_sin = torch.rand(rows, INDEX_ROPE_DIM, device="cuda")
    cache = dsa_plugin.new_index_cache(-(-rows // PAGE_SIZE), PAGE_SIZE, "cuda", index_format=index_format)
    calls = (
        functools.partial(dsa_plugin.prepare_index, q, keys, gates, slots, cos_sin, cache, slots),
        functools.partial(store_index_keys, cache, slots, keys),
    )
    return {
        f"{call.func.__name__}, {index_format}": functools.partial(call, index_format=index_format) for call in calls
    }


def _writer_times(rows: int) -> dict[str, float]:
    writers = {name: write for index_format in _FORMATS for name, write in _writers(rows, index_format).items()}
    return {name: graph_microseconds(operator.call, [write] * 16) for name, write in writers.items()}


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
    calls: dict[str, Callable[[], object]] = {call.func.__name__: call for call in (score, top_k, select, attend)}
    calls["select_tokens, split8"] = functools.partial(_select, work, "split8", layer.index_caches["split8"])
    for index_format in _FORMATS:
        calls |= _writers(work.case.rows, index_format)
    return {name: _host_microseconds(call) for name, call in calls.items()}


def measure_edges() -> dict[str, dict[str, float]]:
    """Microseconds, by experiment and then by input."""
    pools = Pools("split8")
    work = Workload(SCOREBOARD[0]._replace(context=4096), pools)
    return {
        **{f"top-k of {rows} x {n}": _top_k(rows, n) for rows, n in ((1, 131072), (64, 131072), (8192, 8192))},
        "selection over 4096 tokens": {f"capacity {size}": _selection(work, size) for size in (8192, MAX_CONTEXT)},
        **{f"selection of {b} x {n}": _selection_by_keys(pools, b, n) for b, n in ((1, 131072), (16, 131072))},
        **{f"writers of {rows} rows": _writer_times(rows) for rows in (1, 64, 4096)},
        "triton logits of 16 x 65536": {f"{heads} heads": _triton_logits(pools, heads) for heads in (4, 8, 16, 32, 64)},
        "host time of an eager call": _eager(work),
    }
