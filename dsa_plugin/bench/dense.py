"""`mla_decode` beside FlashMLA's dense kernel."""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module

import torch

import dsa_plugin
from dsa_plugin.bench.cases import PAGE_SIZE, Case
from dsa_plugin.bench.contest import OURS, Contest, require_close
from dsa_plugin.bench.measure import Variant
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Pools, Workload
from dsa_plugin.formats.kv_cache import LATENT_DIM

_BATCHES: list[tuple[int, int | str]] = [*((batch, 80_000) for batch in (1, 4, 16, 64)), (32, "mixed")]
_MANY_HEADS_BATCHES: list[tuple[int, int | str]] = [(132, 8192), (132, 1024), (4, 80_000), (32, "mixed")]
# A case's "model" is its KV format. Its one index head is unused.
CASES = [
    *(Case(kv_format, 1, 16, n, *batch) for kv_format in ("bf16", "fp8") for n in (1, 4) for batch in _BATCHES),
    *(Case("fp16", 1, 128, 1, *batch) for batch in _MANY_HEADS_BATCHES),
]
_CALLS = 4


def contests(case: Case, pools: Pools, ours: Variant) -> Iterator[Contest]:
    work, stored = Workload(case, pools), "fp8" if case.model == "fp8" else "bf16"
    q = work.q.unflatten(0, (case.batch, case.next_n))
    caches = [layer.kv_caches[stored].unflatten(0, (-1, PAGE_SIZE)) for layer in work.layers[:_CALLS]]
    if case.model == "fp16":
        q, caches = q.half(), [cache.half() for cache in caches]
    lengths, table = work.context_lens, work.table
    expected = dsa_plugin.mla_decode(q[:1], caches[0], lengths[:1], table[:1], SOFTMAX_SCALE, backend="torch")
    contest = Contest(f"{case.name}, {case.heads} heads", case.attention_floor_us(stored, k=max(case.lengths)))

    def enter(name: str, attend: Callable[[torch.Tensor], torch.Tensor]) -> None:
        require_close(name, attend(caches[0])[:1], expected)
        contest.time(name, attend, caches)

    enter(OURS, lambda cache: dsa_plugin.mla_decode(q, cache, lengths, table, SOFTMAX_SCALE, backend=ours.backend))
    if stored != "fp8":  # its dense FP8 kernel reads another layout
        with contest.peer("flash_mla") as name:
            flash_mla = import_module("flash_mla")
            options = {"softmax_scale": SOFTMAX_SCALE, "causal": True, "use_legacy": True}
            attend = functools.partial(flash_mla.flash_mla_with_kvcache, **options)
            metadata = flash_mla.get_mla_metadata()[0]
            enter(name, lambda cache: attend(q, cache, table, lengths, LATENT_DIM, metadata)[0])
    yield contest
