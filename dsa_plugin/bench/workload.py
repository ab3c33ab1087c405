"""Synthetic inputs: Gaussian data and shuffled pages, with each call on its own part of a large cache."""

from typing import NamedTuple

import torch

import dsa_plugin
from dsa_plugin.bench.cases import LOGITS_WIDTH, MAX_TOKENS, PAGE_SIZE, Case
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.formats.kv_cache import QK_DIM, TOKEN_BYTES
from dsa_plugin.lengths import row_lengths

SOFTMAX_SCALE = QK_DIM**-0.5
_INDEX_TOKENS = 4 * MAX_TOKENS
_WRITE_TOKENS = 1 << 18


class Layer(NamedTuple):
    index_caches: dict[str, torch.Tensor]
    kv_caches: dict[str, torch.Tensor]


class Pools:
    """20 GB of caches, filled once for all cases. The peers read FP8 keys, whatever `index_format` ours read."""

    def __init__(self, index_format: str = "fp8") -> None:
        self.index = {
            name: dsa_plugin.new_index_cache(_INDEX_TOKENS // PAGE_SIZE, PAGE_SIZE, "cuda", index_format=name)
            for name in dict.fromkeys(("fp8", index_format))
        }
        self.kv = {kv_format: dsa_plugin.new_kv_cache(MAX_TOKENS, kv_format, "cuda") for kv_format in TOKEN_BYTES}
        for slots in torch.arange(_INDEX_TOKENS, device="cuda").split(_WRITE_TOKENS):
            keys = torch.randn(len(slots), INDEX_DIM, device="cuda")
            for name, cache in self.index.items():
                dsa_plugin.write_index_keys(cache, slots, keys, index_format=name)
        for slots in torch.arange(MAX_TOKENS, device="cuda").split(_WRITE_TOKENS):
            tokens = torch.randn(len(slots), QK_DIM, device="cuda")
            for cache in self.kv.values():
                dsa_plugin.write_kv(cache, slots, tokens)

    def quantize_queries(self, q: torch.Tensor, weights: torch.Tensor) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        return {name: dsa_plugin.quantize_index_queries(q, weights, index_format=name) for name in self.index}

    def layer(self, number: int, pages: int) -> Layer:
        """Parts are reused only after gigabytes of other reads."""

        def parts(pools: dict[str, torch.Tensor], size: int) -> dict[str, torch.Tensor]:
            return {name: pool[number % (len(pool) // size) * size :][:size] for name, pool in pools.items()}

        return Layer(parts(self.index, pages), parts(self.kv, pages * PAGE_SIZE))


class Workload:
    """The calls of one timed graph share their queries and page tables."""

    def __init__(self, case: Case, pools: Pools) -> None:
        torch.cuda.empty_cache()  # returns the memory of earlier cases' graphs
        self.case = case
        self.context_lens = torch.tensor(case.lengths, dtype=torch.int32, device="cuda")
        self.row_lengths = row_lengths(self.context_lens, case.next_n).flatten()
        self.width = max(LOGITS_WIDTH, -(-max(case.lengths) // 256) * 256)
        used = torch.arange(0, self.width, PAGE_SIZE, device="cuda") < self.context_lens[:, None]
        pages = int(used.sum())
        self.table = torch.zeros(used.shape, dtype=torch.int32, device="cuda")
        self.table[used] = torch.randperm(pages, dtype=torch.int32, device="cuda")
        self.row_table = self.table.repeat_interleave(case.next_n, dim=0)
        self.queries = pools.quantize_queries(
            torch.randn(case.batch, case.next_n, case.index_heads, INDEX_DIM, device="cuda"),
            torch.randn(case.rows, case.index_heads, device="cuda"),
        )
        self.index_q, self.weights = self.queries["fp8"]
        self.q = torch.randn(case.rows, case.heads, QK_DIM, dtype=torch.bfloat16, device="cuda")
        calls = 32 if case.floor_us("fp8") < 20 else 16 if case.floor_us("fp8") < 100 else 8
        self.layers = [pools.layer(number, pages) for number in range(calls)]
