"""Launches the portable logits kernel. Triton is imported at the first launch."""

import torch

from dsa_plugin.lengths import as_matrix
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.triton_common import launch

NAME = "triton"
MAX_HEADS = 64
# Widened MXFP4 keys leave registers for fewer tokens.
_MAX_NEXT_N = {"fp8": 8, "mxfp4": 6, "split8": 8}


def refusal(problem: LogitsProblem) -> str | None:
    limit = None if 1 <= problem.heads <= MAX_HEADS else f"takes 1 to {MAX_HEADS} heads, not {problem.heads}"
    return launch.refusal(problem.device, limit)


def _padded_heads(problem: LogitsProblem) -> int:
    return max(16, 1 << (problem.heads - 1).bit_length())


def max_next_n(problem: LogitsProblem) -> int:
    """A program keeps its tokens' queries in shared memory and their weights in registers.

    256 heads in all fill 99 KB. The MMA of SM100 hands each thread twice as many heads, so there half as many fit.
    """
    columns = 128 if launch.gpu_of(problem.device).capability[0] in (10, 11) else 256
    return min(_MAX_NEXT_N[problem.index_format], columns // _padded_heads(problem))


def _tile(gpu: launch.Gpu, fp8_keys: bool) -> int:
    """A divisor of `WIDTH_STEP`. Only Hopper's MMA, which reads FP8 keys from shared memory, has the room for 128."""
    return 128 if gpu.capability[0] == 9 and fp8_keys else 64


def schedule_size(device: torch.device) -> int:
    return 0


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Each program finds its own share of the keys from the lengths."""


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    from dsa_plugin.logits.triton_kernels import dsa_paged_logits

    q, q_scales, kv_cache, weights, context_lens, block_table, _ = inputs
    gpu, lengths, next_n = launch.gpu_of(problem.device), as_matrix(context_lens), q.shape[1]
    fp8_keys = problem.index_format == "fp8"
    tile = _tile(gpu, fp8_keys)
    out = weights.new_empty(len(weights), width, dtype=dtype)
    launch.start_wave(
        dsa_paged_logits,
        (problem, next_n, dtype, use_pdl),
        *(out, q.view(torch.uint8), q_scales, weights, kv_cache, lengths, block_table),
        *lengths.shape,
        *lengths.stride(),
        table_stride=block_table.stride(0),
        capacity=min(width, block_table.shape[1] * problem.page_size),
        pages=len(kv_cache),
        page_stride=launch.vector_stride(kv_cache, 0),
        out_stride=launch.vector_stride(out, 0),
        next_n=next_n,
        heads=problem.heads,
        padded_heads=_padded_heads(problem),
        dim=problem.dim,
        page_size=problem.page_size,
        index_format=problem.index_format,
        tile=tile,
        # Two stages load a tile: its pages, then its keys. Where queries stay 8-bit, a third small tile fits.
        stages=7 if gpu.has_fp8 and fp8_keys and tile == 64 else 5,
        has_fp8=gpu.has_fp8,
        use_pdl=use_pdl,
        num_warps=4,
    )
    return out
