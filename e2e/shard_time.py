"""`python -m e2e.shard_time`: one rank's share of a sharded selection on this GPU, and the gain that it projects.

The ranks run one after another, and exchange nothing. The all-gather's time is an assumption, not a measurement.
"""

from typing import Annotated, Any

import torch
import typer

import dsa_plugin
from dsa_plugin.bench.cases import MODELS, PAGE_SIZE, TOP_K, Case
from dsa_plugin.bench.timing import graph_microseconds
from dsa_plugin.bench.workload import Layer, Pools, Workload
from dsa_plugin.selection.sharding import Sharding
from dsa_plugin.topk.op import new_picks

_RANKS = 8
# New tokens a request, requests, and context. The first two are about the smallest batches that are sharded.
_DECODE: list[tuple[int, int, int | str]] = [
    (1, 24, 8192),
    (1, 24, 65536),
    (1, 32, "mixed"),
    (1, 64, 65536),
    (4, 8, 65536),
    (4, 16, 65536),
]
_PREFILL: list[tuple[int, int, int | str]] = [(1400, 1, 65536), (4096, 1, 65536)]


def gather_us(rows: int, latency_us: float, gigabytes_per_second: float) -> float:
    """A rank receives the other ranks' picks."""
    received = (_RANKS - 1) * -(-rows // _RANKS) * TOP_K * torch.int32.itemsize
    return latency_us + received / (1e3 * gigabytes_per_second)


def selection_us(library: Any, work: Workload, prefill: bool) -> float:
    """`library` is `dsa_plugin` or a `Sharding`. The arguments are laid out as a server's are."""
    case, q, table, picks = work.case, work.index_q, work.table, new_picks(work.weights, TOP_K)
    if prefill:
        q, table = q.flatten(0, 1), table[:, : -(-max(case.lengths) // PAGE_SIZE)]
        batching = {"query_starts": torch.arange(0, case.rows + 1, case.next_n, dtype=torch.int32, device=q.device)}
    else:
        batching = {"schedule": library.paged_mqa_schedule(work.context_lens, case.next_n, heads=case.index_heads)}

    def select(layer: Layer) -> None:
        keys = layer.index_caches["fp8"]
        library.select_tokens(q, keys, work.weights, work.context_lens, table, TOP_K, out=picks, **batching)

    return graph_microseconds(select, work.layers)


def main(
    gather_latency_us: Annotated[float, typer.Option(min=0, help="Assumed for each all-gather.")] = 15,
    gather_gb_per_s: Annotated[float, typer.Option(min=1, help="Assumed for the bytes that a rank receives.")] = 300,
) -> None:
    """Time logits and top-k for a whole batch and for the slowest of eight ranks, and project the gain."""
    if not torch.cuda.is_available():
        raise SystemExit("shard_time: it needs a GPU")
    pools = Pools()
    ranks = [Sharding(rank, _RANKS, all_gather=lambda _gathered, _share: None) for rank in range(_RANKS)]
    print(f"Microseconds a layer on one {torch.cuda.get_device_name()}")
    print(f"{'case':28}", *(f"{name:>15}" for name in ("unsharded", "slowest share", "assumed gather", "projected")))
    for model in ("v32-tp8", "glm-tp8"):
        for shape in _DECODE + _PREFILL:
            work = Workload(Case._make((model, *MODELS[model], *shape)), pools)
            whole, *shares = (selection_us(library, work, shape in _PREFILL) for library in (dsa_plugin, *ranks))
            times = whole, max(shares), gather_us(work.case.rows, gather_latency_us, gather_gb_per_s)
            print(f"{work.case.name:28}", *(f"{time:15.1f}" for time in times), f"{whole / sum(times[1:]):14.2f}x")


if __name__ == "__main__":
    typer.run(main)
