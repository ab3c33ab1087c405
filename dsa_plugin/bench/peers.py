"""The public kernels for each stage. Their padding, schedules and plans are made outside the timed calls.

A function here returns the call to time, or None if the kernel does not take the shape. It raises ImportError if the
kernel is not installed.
"""

import functools
from collections.abc import Callable
from importlib import import_module

import torch

from dsa_plugin.backends import sm_count
from dsa_plugin.bench.cases import PAGE_SIZE, TOP_K
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Layer, Workload
from dsa_plugin.formats.kv_cache import LATENT_DIM, TOKEN_BYTES
from dsa_plugin.topk.op import new_picks

# From a layer to logits; from logits to picks; from a KV cache and picks to the output.
Stage = Callable[..., torch.Tensor]
Peer = Callable[[Workload], Stage | None]
SGLANG_OPS = "sglang.kernels.ops.attention"


def _deep_gemm(work: Workload, next_n: int) -> Stage | None:
    if work.case.next_n % next_n:
        return None
    deep_gemm = import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    q, lengths = work.index_q.view(-1, next_n, *work.index_q.shape[2:]), work.row_lengths.view(-1, next_n)
    table = work.row_table[::next_n].contiguous()
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, sm_count(q.device))

    def call(layer: Layer) -> torch.Tensor:
        cache = layer.index_caches["fp8"]
        logits = deep_gemm.fp8_paged_mqa_logits(q, cache, work.weights, lengths, table, schedule, work.width)
        return logits.as_strided(logits.shape, (work.width, 1))  # a single row comes back with another stride

    return call


def _topk_v2(work: Workload) -> Stage:
    module = import_module(f"{SGLANG_OPS}.dsv4.topk")
    plan = module.plan_topk_v2(work.row_lengths)

    def call(logits: torch.Tensor) -> torch.Tensor:
        out = new_picks(logits, TOP_K)
        module.topk_transform_paged_v2(logits, work.row_lengths, work.row_table, out, PAGE_SIZE, plan)
        return out

    return call


def _deep_select(work: Workload) -> Stage:
    select = import_module(f"{SGLANG_OPS}.deep_select").topk_page_transform

    def call(logits: torch.Tensor) -> torch.Tensor:
        out = new_picks(logits, TOP_K)
        select(logits, TOP_K, page_table=work.row_table, page_size=PAGE_SIZE, end=work.row_lengths, output_idx=out)
        return out

    return call


def _padded_heads(work: Workload) -> torch.Tensor:
    return torch.nn.functional.pad(work.q, (0, 0, 0, -work.case.heads % 64))


def _flash_mla_bf16(work: Workload) -> Stage:
    attend, q, heads = import_module("flash_mla").flash_mla_sparse_fwd, _padded_heads(work), work.case.heads
    return lambda cache, picks: attend(q, cache, picks.unsqueeze(1), SOFTMAX_SCALE, use_legacy=True)[0][:, :heads]


def _flash_mla(work: Workload) -> Stage:
    flash_mla, q, heads = import_module("flash_mla"), _padded_heads(work).unsqueeze(1), work.case.heads
    metadata = flash_mla.get_mla_metadata()[0]
    return lambda cache, picks: flash_mla.flash_mla_with_kvcache(
        *(q, cache.view(-1, PAGE_SIZE, 1, TOKEN_BYTES["fp8"]), None, None, LATENT_DIM, metadata),
        softmax_scale=SOFTMAX_SCALE,
        is_fp8_kvcache=True,
        indices=picks.unsqueeze(1),
        use_legacy=True,
    )[0][:, 0, :heads]


def _flashinfer(work: Workload) -> Stage | None:
    if work.case.heads != 8 or work.case.rows > 64:
        return None
    module = import_module("flashinfer.mla._sparse_mla_sm90")
    space = work.q.new_zeros(module.get_sparse_mla_sm90_workspace_size_bytes(work.case.rows, 1), dtype=torch.uint8)
    q, counts = work.q.unsqueeze(1), work.row_lengths.clamp(max=TOP_K)
    return lambda cache, picks: module.sparse_mla_decode_sm90(
        *(q, cache.view(-1, PAGE_SIZE, TOKEN_BYTES["fp8"]), picks.unsqueeze(1), counts, space),
        sm_scale=SOFTMAX_SCALE,
        backend="specialized",
    )


def _sglang_triton(work: Workload) -> Stage | None:
    if work.case.rows > 8:  # it falls far behind FlashMLA with more rows, and compiles anew for each count
        return None
    attend = import_module(f"{SGLANG_OPS}.dsa.triton_sparse_mla_decode").triton_sparse_mla_decode_splitk
    latent, rope = (part.contiguous() for part in work.q.tensor_split([LATENT_DIM], dim=2))
    workspace: list[torch.Tensor] = []
    return lambda cache, picks: attend(
        latent, rope, cache.view(torch.float8_e4m3fn), picks.unsqueeze(1), SOFTMAX_SCALE, workspace=workspace
    )


def _flash_attention_3(work: Workload) -> Stage:
    attend = import_module("sgl_kernel.flash_attn").flash_attn_with_kvcache
    latent, rope = work.q.tensor_split([LATENT_DIM], dim=2)
    counts = work.row_lengths.clamp(max=TOP_K)
    query_starts = torch.arange(work.case.rows + 1, dtype=torch.int32, device="cuda")
    key_starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    return lambda cache, picks: attend(
        *(rope, cache[:, None, :, LATENT_DIM:], cache[:, None, :, :LATENT_DIM]),
        qv=latent,
        page_table=picks,
        cache_seqlens=counts,
        cu_seqlens_q=query_starts,
        cu_seqlens_k_new=key_starts,
        max_seqlen_q=1,
        softmax_scale=SOFTMAX_SCALE,
        causal=True,
        num_splits=0,
    )


# The first of each is what SGLang runs on Hopper.
LOGITS: dict[str, Peer] = {
    "deep_gemm": functools.partial(_deep_gemm, next_n=1),
    "deep_gemm_pairs": functools.partial(_deep_gemm, next_n=2),
}
TOPK: dict[str, Peer] = {"topk_v2": _topk_v2, "deep_select": _deep_select}
ATTENTION: dict[str, dict[str, Peer]] = {
    "fp8": {"flash_mla": _flash_mla, "flashinfer": _flashinfer, "sglang_triton": _sglang_triton},
    "bf16": {"flash_attention_3": _flash_attention_3},
}
PREFILL_ATTENTION = {"fp8": _flash_mla, "bf16": _flash_mla_bf16}
