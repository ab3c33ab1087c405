"""An agent's turn: new tokens over a long cached context, beside the kernels that SGLang runs for it."""

import functools
from collections.abc import Iterator
from importlib import import_module

import torch

import dsa_plugin
from dsa_plugin.bench import peers
from dsa_plugin.bench.cases import MODELS, PAGE_SIZE, TOP_K, Case
from dsa_plugin.bench.contest import OURS, Contest, require_close, require_picks
from dsa_plugin.bench.measure import Variant
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Layer, Pools, Workload
from dsa_plugin.formats.fp8 import E4M3
from dsa_plugin.formats.index_cache import index_planes
from dsa_plugin.topk.op import new_picks

# New tokens a request, requests, and context.
_TURNS: list[tuple[int, int, int | str]] = [
    *((4096, 1, context) for context in (32768, 131072)),
    *((new, 1, 131072) for new in (512, 1600)),
    (125, 32, "mixed"),
]
CASES = [
    Case(model, index_heads, heads, *turn)
    for model, (index_heads, heads) in {**MODELS, "glm-dp": (32, 64)}.items()
    for turn in _TURNS
]
# Queries are sums of this many consecutive draws, so that neighbours share about 60% of their picks.
_SMOOTHING = 20
_CALLS = 2


def _smooth(rows: int, *shape: int) -> torch.Tensor:
    return torch.randn(rows + _SMOOTHING - 1, *shape, device="cuda").unfold(0, _SMOOTHING, 1).sum(-1)


class _Turn:
    def __init__(self, case: Case, pools: Pools) -> None:
        self.work = work = Workload(case, pools)
        self.table = work.table[:, : -(-max(case.lengths) // PAGE_SIZE)]
        self.queries = pools.quantize_queries(
            _smooth(case.rows, *work.index_q.shape[2:]), _smooth(case.rows, case.index_heads)
        )
        self.query_starts = torch.arange(0, case.rows + 1, case.next_n, dtype=torch.int32, device="cuda")
        slots = (self.table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device="cuda")).flatten(1)
        # All requests' tokens end to end, and where each row's request starts among them.
        self.slots = slots[torch.arange(slots.shape[1], device="cuda") < work.context_lens[:, None]]
        self.starts = (work.context_lens.cumsum(0) - work.context_lens).int().repeat_interleave(case.next_n)

    def select(self, ours: Variant, layer: Layer) -> torch.Tensor:
        q, weights = self.queries[ours.index_format]
        inputs = q, layer.index_caches[ours.index_format], weights, self.work.context_lens, self.table
        return dsa_plugin.select_tokens(*inputs, TOP_K, query_starts=self.query_starts, **ours._asdict())

    def last_rows_picks(self, index_format: str, layer: Layer) -> torch.Tensor:
        (q, weights), lengths = self.queries[index_format], self.work.context_lens
        inputs = q[None, -1:], layer.index_caches[index_format], weights[-1:], lengths[-1:], self.table[-1:]
        return dsa_plugin.select_tokens(*inputs, TOP_K, index_format=index_format, backend="torch")

    def flat_keys(self, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
        """Stock gathers these in each layer, which is not timed."""
        places = self.slots // PAGE_SIZE, self.slots % PAGE_SIZE
        codes, scales = (plane[places] for plane in index_planes(layer.index_caches["fp8"]))
        return codes.view(E4M3), scales.view(torch.float32).flatten()

    def stock_selection(self) -> peers.Stage:
        """From flat keys to places among them."""
        deep_gemm, topk = import_module("deep_gemm"), import_module(f"{peers.SGLANG_OPS}.dsv4.topk")
        lengths, starts, ends = self.work.row_lengths, self.starts, self.starts + self.work.row_lengths
        q, weights = self.queries["fp8"]

        def call(keys: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            logits = deep_gemm.fp8_mqa_logits(q, keys, weights, starts, ends, clean_logits=False)
            out = new_picks(logits, TOP_K)
            topk.topk_transform_ragged_v2(logits, lengths, out_offsets=starts, out_indices=out, row_starts=starts)
            return out

        return call


def _selection(turn: _Turn, ours: Variant) -> Contest:
    case, layers = turn.work.case, turn.work.layers[:_CALLS]
    contest = Contest(f"{case.name} selection", case.logits_floor_us(ours.index_format))
    require_picks(OURS, turn.select(ours, layers[0])[-1], turn.last_rows_picks(ours.index_format, layers[0]))
    contest.time(OURS, functools.partial(turn.select, ours), layers)
    with contest.peer("deep_gemm+topk_v2") as name:
        stock, keys = turn.stock_selection(), [turn.flat_keys(layer) for layer in layers]
        require_picks(name, turn.slots[stock(keys[0])[-1]], turn.last_rows_picks("fp8", layers[0]))
        contest.time(name, stock, keys)
    return contest


def _attention(turn: _Turn, ours: Variant, kv_format: str) -> Contest:
    case, q = turn.work.case, turn.work.q
    contest = Contest(f"{case.name} attention, {kv_format} KV", case.attention_floor_us(kv_format))
    calls = [(layer.kv_caches[kv_format], turn.select(ours, layer)) for layer in turn.work.layers[:_CALLS]]
    expected = dsa_plugin.sparse_mla(q[-4:], calls[0][0], calls[0][1][-4:], SOFTMAX_SCALE, backend="torch")

    def enter(name: str, attend: peers.Stage) -> None:
        require_close(name, attend(*calls[0])[-4:], expected)
        contest.time(name, lambda call: attend(*call), calls)

    enter(OURS, functools.partial(dsa_plugin.sparse_mla, q, softmax_scale=SOFTMAX_SCALE, backend=ours.backend))
    with contest.peer("flash_mla") as name:
        enter(name, peers.PREFILL_ATTENTION[kv_format](turn.work))
    return contest


def contests(case: Case, pools: Pools, ours: Variant) -> Iterator[Contest]:
    turn = _Turn(case, pools)
    yield _selection(turn, ours)
    yield from (_attention(turn, ours, kv_format) for kv_format in peers.PREFILL_ATTENTION)
