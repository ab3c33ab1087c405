"""`fp8_paged_mqa_logits`: checks, the custom op and the public function."""

import functools
from typing import NamedTuple

import torch

from dsa_plugin.checks import MAX_CONTEXT, Checks, TensorMeta, meta, optional_meta
from dsa_plugin.formats.fp8 import E4M3
from dsa_plugin.formats.index_cache import INDEX_DIM, check_index_cache
from dsa_plugin.logits.expansion import Expansion
from dsa_plugin.logits.interface import WIDTH_STEP, LogitsBackend, LogitsProblem
from dsa_plugin.logits.schedule import Layout, Schedule, check_lengths, choose_backend, plan_layout, refresh
from dsa_plugin.registration import custom_op

OUTPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Signature(NamedTuple):
    """All that decides whether and how a call runs. The last two are the schedule's, if one was given."""

    q: TensorMeta
    kv_cache: TensorMeta
    weights: TensorMeta
    context_lens: TensorMeta
    block_table: TensorMeta
    backend: str
    buffer: TensorMeta | None
    layout: tuple[int, ...]

    @property
    def rows(self) -> int | str:
        return self.q.shape[0] * self.q.shape[1] if len(self.q.shape) == 4 else "B * n"

    def check(self, checks: Checks) -> None:
        batch, next_n, heads = (self.q.size(dim, 4, name) for dim, name in enumerate(("B", "n", "H")))
        checks.tensor("q", self.q, E4M3, (batch, next_n, heads, INDEX_DIM), dense_dims=4, vectors=True)
        check_index_cache(checks, self.kv_cache)
        checks.tensor("weights", self.weights, torch.float32, (self.rows, heads), dense_dims=2, vectors=True)
        check_lengths(checks, self.context_lens, batch, next_n)
        checks.tensor("block_table", self.block_table, torch.int32, (batch, "pages"), dense_dims=1)
        checks.require(self.block_table.size(1, 2, "pages") != 0, "block_table has no columns, expected at least one")
        checks.tensor("schedule.buffer", self.buffer, torch.int32, ("size",))
        called = batch, next_n, heads, self.kv_cache.size(1, 4, "page_size")
        for name, built, actual in zip(Layout._fields, self.layout, called, strict=False):
            checks.require(built == actual, f"schedule was built for {name} {built}, but this call has {actual}")

    def plan(self) -> "Scorer":
        batch, next_n, heads, _ = self.q.shape
        problem = LogitsProblem(self.q.device, heads, self.kv_cache.shape[1])
        backend = choose_backend(self.backend, problem)
        layout = Layout(*self.layout) if self.layout else plan_layout(backend, problem, batch, next_n)
        return Scorer(backend, layout.expansion, backend.schedule_size(problem.device))


class Scorer(NamedTuple):
    backend: LogitsBackend
    expansion: Expansion
    schedule_size: int

    def __call__(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        weights: torch.Tensor,
        context_lens: torch.Tensor,
        block_table: torch.Tensor,
        buffer: torch.Tensor | None,
        max_context_len: int,
        dtype: torch.dtype,
        use_pdl: bool,
    ) -> torch.Tensor:
        backend, split, width = self.backend, self.expansion, _padded(max_context_len)
        if q.shape[0] == 0 or width == 0:
            return q.new_empty(weights.shape[0], width, dtype=dtype)
        if buffer is None and self.schedule_size:
            buffer = context_lens.new_empty(self.schedule_size)
            refresh(backend, split, context_lens, buffer)
        lengths, table = split.lengths(context_lens), split.table(block_table)
        return backend.run(split.queries(q), kv_cache, weights, lengths, table, buffer, width, dtype, use_pdl)


def _padded(max_context_len: int) -> int:
    return -(-max_context_len // WIDTH_STEP) * WIDTH_STEP


def schedule_arguments(schedule: Schedule | None, backend: str) -> tuple[str, torch.Tensor | None, tuple[int, ...]]:
    """The backend, buffer and layout, in the types that a custom op takes."""
    if schedule is None:
        return backend, None, ()
    if backend not in ("auto", schedule.backend):
        raise ValueError(f"the schedule was built for backend {schedule.backend}, not {backend}")
    return schedule.backend, schedule.buffer, tuple(schedule.layout)


@functools.lru_cache(maxsize=4096)
def _prepare(signature: Signature, max_context_len: int, output_dtype: torch.dtype) -> Scorer:
    with Checks("fp8_paged_mqa_logits", signature.q.device) as checks:
        signature.check(checks)
        checks.within("max_context_len", max_context_len, 0, MAX_CONTEXT)
        checks.one_of("output_dtype", output_dtype, OUTPUT_DTYPES)
    return signature.plan()


def _fake(q: torch.Tensor, max_context_len: int, output_dtype: torch.dtype, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape[0] * q.shape[1], _padded(max_context_len), dtype=output_dtype)


@custom_op(_fake)
def _fp8_paged_mqa_logits(
    q: torch.Tensor,
    max_context_len: int,
    output_dtype: torch.dtype,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    backend: str,
    buffer: torch.Tensor | None,
    layout: list[int],
    use_pdl: bool,
) -> torch.Tensor:
    inputs = q, kv_cache, weights, context_lens, block_table
    signature = Signature._make((*map(meta, inputs), backend, optional_meta(buffer), tuple(layout)))
    score = _prepare(signature, max_context_len, output_dtype)
    return score(*inputs, buffer, max_context_len, output_dtype, use_pdl)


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
    """Score each request's cached tokens: `[B * n, max_context_len]`, undefined past each row's length."""
    logits = _fp8_paged_mqa_logits(
        q,
        max_context_len,
        output_dtype,
        kv_cache,
        weights,
        context_lens,
        block_table,
        *schedule_arguments(schedule, backend),
        use_pdl is not False,
    )
    return logits if logits.shape[1] == max_context_len else logits[:, :max_context_len]
