"""Adapter for DeepGEMM's paged kernels."""

import importlib
from typing import NamedTuple

import torch

from dsa_plugin.backends import NOT_RUN, capability, choice_refusal, gpu_refusal, package_refusal, sm_count
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.logits.peers import bounded_table, request_lengths

NAME = "deep_gemm"
_HOPPER = 9
# Where a GPU has other page sizes, its schedule is the same for all.
_SCHEDULE_PAGE_SIZE = 64


class _Limits(NamedTuple):
    heads: tuple[int, ...]
    page_sizes: tuple[int, ...]
    dims_by_format: dict[str, tuple[int, ...]]
    next_n: int


# By the capability's major. SM100's kernel takes any next_n, and keeps the keys in L2 between its passes over them.
_LIMITS = {
    _HOPPER: _Limits((32, 64), (64,), {"fp8": (64, 128)}, 2),
    10: _Limits((8, 16, 32, 64), (32, 64, 128), {"fp8": (64, 128), "mxfp4": (64, 128)}, 8),
    12: _Limits((16, 32, 64), (64,), {"fp8": (64, 128), "mxfp4": (128,)}, 2),
}


def _major(device: torch.device) -> int:
    return (capability(device) or (0, 0))[0]


def refusal(problem: LogitsProblem) -> str | None:
    if reason := gpu_refusal(problem.device, "a Hopper or Blackwell GPU", lambda found: found[0] in _LIMITS):
        return reason
    major = _major(problem.device)
    limits = _LIMITS[major]
    return (
        choice_refusal("heads", problem.heads, limits.heads)
        or choice_refusal("page size", problem.page_size, limits.page_sizes)
        or choice_refusal("index format", problem.index_format, list(limits.dims_by_format))
        or choice_refusal("query format", problem.query_format, (problem.index_format,))
        or choice_refusal("dimension", problem.dim, limits.dims_by_format[problem.index_format])
        or package_refusal("deep_gemm", "sgl-deep-gemm", "0.3.0" if problem.page_size == 128 else "0.1.5")
        or (None if major == _HOPPER else NOT_RUN)
    )


def _lengths(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """It takes a length a row, but reads only each request's last."""
    return request_lengths(context_lens, next_n).expand(-1, next_n).contiguous()


def max_next_n(problem: LogitsProblem) -> int:
    return _LIMITS[_major(problem.device)].next_n


def schedule_size(device: torch.device) -> int:
    return 2 * (sm_count(device) + 1)


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    build = importlib.import_module("deep_gemm").get_paged_mqa_logits_metadata
    out.copy_(build(_lengths(context_lens, next_n), _SCHEDULE_PAGE_SIZE, sm_count(out.device)).flatten())


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    q, q_scales, kv_cache, weights, context_lens, block_table, _ = inputs
    assert schedule is not None
    deep_gemm, table = importlib.import_module("deep_gemm"), bounded_table(block_table, kv_cache)
    operands = kv_cache, weights, _lengths(context_lens, q.shape[1]), table, schedule.view(-1, 2), width
    if _major(problem.device) == _HOPPER:
        logits = deep_gemm.fp8_paged_mqa_logits(q, *operands, clean_logits=False)
    else:
        # It knows FP4 by the type int8, and has no float16 output. From 0.3.0 on, a call without these keywords goes to
        # another kernel, which takes bf16 weights.
        logits = deep_gemm.fp8_fp4_paged_mqa_logits(
            (q if q_scales is None else q.view(torch.int8), q_scales),
            *operands,
            clean_logits=False,
            logits_dtype=torch.float32 if dtype == torch.float16 else dtype,
        )
    return logits.to(dtype).contiguous()
