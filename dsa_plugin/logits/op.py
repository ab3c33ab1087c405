"""`fp8_paged_mqa_logits` and `fp4_paged_mqa_logits`: the custom op and the public functions."""

import functools

import torch

from dsa_plugin.checks import MAX_CONTEXT, Checks
from dsa_plugin.logits.call import Scorer, Signature, padded_width, query_parts
from dsa_plugin.logits.interface import PagedInputs, Queries
from dsa_plugin.logits.schedule import Schedule, schedule_arguments
from dsa_plugin.registration import custom_op

OUTPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PUBLIC_NAMES = {"fp8": "fp8_paged_mqa_logits", "mxfp4": "fp4_paged_mqa_logits"}


@functools.lru_cache(maxsize=4096)
def _prepare(signature: Signature, max_context_len: int, output_dtype: torch.dtype) -> Scorer:
    with Checks(_PUBLIC_NAMES.get(signature.index_format, "paged_mqa_logits"), signature.q.device) as checks:
        signature.check(checks)
        checks.within("max_context_len", max_context_len, 0, MAX_CONTEXT)
        checks.one_of("output_dtype", output_dtype, OUTPUT_DTYPES)
    return signature.plan()


def _fake(max_context_len: int, output_dtype: torch.dtype, q: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape[0] * q.shape[1], padded_width(max_context_len), dtype=output_dtype)


@custom_op(_fake)
def _paged_mqa_logits(
    max_context_len: int,
    output_dtype: torch.dtype,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    index_format: str,
    backend: str,
    buffer: torch.Tensor | None,
    layout: list[int],
    use_pdl: bool,
) -> torch.Tensor:
    inputs = PagedInputs(q, q_scales, kv_cache, weights, context_lens, block_table)
    score = _prepare(Signature.of(inputs, index_format, backend, buffer, layout), max_context_len, output_dtype)
    return score(inputs, buffer, max_context_len, output_dtype, use_pdl)


def paged_mqa_logits(
    index_format: str,
    q: Queries,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule: Schedule | None,
    max_context_len: int,
    *,
    output_dtype: torch.dtype = torch.float32,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Score each request's cached tokens: `[B * n, max_context_len]`, undefined past each row's length."""
    logits = _paged_mqa_logits(
        max_context_len,
        output_dtype,
        *query_parts(q),
        kv_cache,
        weights,
        context_lens,
        block_table,
        index_format,
        *schedule_arguments(schedule, backend),
        use_pdl is not False,
    )
    return logits if logits.shape[1] == max_context_len else logits[:, :max_context_len]


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule: Schedule | None,
    max_context_len: int,
    *,
    output_dtype: torch.dtype = torch.float32,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Score each request's FP8 keys: `[B * n, max_context_len]`, undefined past each row's length."""
    arguments = q, kv_cache, weights, context_lens, block_table, schedule, max_context_len
    return paged_mqa_logits("fp8", *arguments, output_dtype=output_dtype, backend=backend, use_pdl=use_pdl)


def fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule: Schedule | None,
    max_context_len: int,
    *,
    output_dtype: torch.dtype = torch.float32,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """The same for MXFP4 keys. `q` is e4m3, or MXFP4 as a pair of codes and scales."""
    arguments = q, kv_cache, weights, context_lens, block_table, schedule, max_context_len
    return paged_mqa_logits("mxfp4", *arguments, output_dtype=output_dtype, backend=backend, use_pdl=use_pdl)
