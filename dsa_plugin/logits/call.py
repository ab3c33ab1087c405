"""One call of a logits backend: its checks, the choice of backend, and the launch."""

from typing import NamedTuple

import torch

from dsa_plugin.checks import Checks, Shape, TensorMeta, meta, optional_meta
from dsa_plugin.formats.index_cache import VALUES_PER_BYTE, check_index_cache, query_dtype, served_dim
from dsa_plugin.logits.expansion import Expansion, plan_expansion
from dsa_plugin.logits.interface import WIDTH_STEP, LogitsBackend, LogitsProblem, PagedInputs, Queries
from dsa_plugin.logits.schedule import Layout, check_lengths, choose_backend, plan_layout, refresh


def query_parts(q: Queries) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (q, None) if isinstance(q, torch.Tensor) else q


def padded_width(max_context_len: int) -> int:
    return -(-max_context_len // WIDTH_STEP) * WIDTH_STEP


class Scorer(NamedTuple):
    backend: LogitsBackend
    problem: LogitsProblem
    expansion: Expansion
    schedule_size: int

    def __call__(
        self, inputs: PagedInputs, buffer: torch.Tensor | None, max_context_len: int, dtype: torch.dtype, use_pdl: bool
    ) -> torch.Tensor:
        width = padded_width(max_context_len)
        if inputs.q.shape[0] == 0 or width == 0:
            return inputs.weights.new_empty(inputs.weights.shape[0], width, dtype=dtype)
        if buffer is None and self.schedule_size:
            buffer = inputs.context_lens.new_empty(self.schedule_size)
            refresh(self.backend, self.expansion, inputs.context_lens, buffer)
        return self.backend.run(self.problem, self.expansion.inputs(inputs), buffer, width, dtype, use_pdl)


def group_scorer(requested: str, problem: LogitsProblem, size: int | None = None) -> Scorer:
    """For prefill, whose rows come in groups: by default, of as many as the backend scores together."""
    backend = choose_backend(requested, problem)
    limit = backend.max_next_n(problem)
    return Scorer(backend, problem, plan_expansion(size or limit, limit), backend.schedule_size(problem.device))


class Signature(NamedTuple):
    """All that decides whether and how a call runs. The last two are the schedule's, if one was given."""

    q: TensorMeta
    q_scales: TensorMeta | None
    kv_cache: TensorMeta
    weights: TensorMeta
    context_lens: TensorMeta
    block_table: TensorMeta
    index_format: str
    backend: str
    buffer: TensorMeta | None
    layout: tuple[int, ...]

    @classmethod
    def of(
        cls, inputs: PagedInputs, index_format: str, backend: str, buffer: torch.Tensor | None, layout: list[int]
    ) -> "Signature":
        tensors = meta(inputs.q), optional_meta(inputs.q_scales), *map(meta, inputs[2:6])
        return tuple.__new__(cls, (*tensors, index_format, backend, optional_meta(buffer), tuple(layout)))

    @property
    def rows(self) -> int | str:
        return self.q.shape[0] * self.q.shape[1] if len(self.q.shape) == 4 else "B * n"

    @property
    def query_format(self) -> str:
        return "fp8" if self.q_scales is None else "mxfp4"

    @property
    def dim(self) -> int:
        return served_dim(self.q.shape[-1] * VALUES_PER_BYTE[self.query_format] if self.q.shape else "dim")

    @property
    def problem(self) -> LogitsProblem:
        heads, page_size = self.q.shape[-2], self.kv_cache.shape[1]
        return LogitsProblem(self.q.device, heads, page_size, self.index_format, self.query_format, self.dim)

    def check_operands(self, checks: Checks, query_shape: Shape, rows: int | str) -> None:
        """The queries, of `query_shape` up to their heads, with the cache and the weights."""
        if self.q_scales is None:
            checks.tensor(
                "q", self.q, query_dtype(self.index_format), (*query_shape, self.dim), dense_dims=4, vectors=True
            )
        else:
            checks.require(
                self.index_format == "mxfp4", f"q is MXFP4, expected one tensor with {self.index_format} keys"
            )
            checks.tensor("q[0]", self.q, torch.uint8, (*query_shape, self.dim // 2), dense_dims=4, vectors=True)
            checks.tensor("q[1]", self.q_scales, torch.int32, query_shape, dense_dims=3, vectors=True)
        check_index_cache(checks, self.kv_cache, self.index_format, self.dim)
        checks.tensor("weights", self.weights, torch.float32, (rows, query_shape[-1]), dense_dims=2, vectors=True)

    def check_table(self, checks: Checks, batch: int | str) -> None:
        checks.tensor("block_table", self.block_table, torch.int32, (batch, "pages"), dense_dims=1)
        checks.require(self.block_table.size(1, 2, "pages") != 0, "block_table has no columns, expected at least one")

    def check(self, checks: Checks) -> None:
        batch, next_n, heads = (self.q.size(dim, 4, name) for dim, name in enumerate(("B", "n", "H")))
        self.check_operands(checks, (batch, next_n, heads), self.rows)
        check_lengths(checks, self.context_lens, batch, next_n)
        self.check_table(checks, batch)
        checks.tensor("schedule.buffer", self.buffer, torch.int32, ("size",))
        called = batch, next_n, heads, self.kv_cache.size(1, 4, "page_size")
        for name, built, actual in zip(Layout._fields, self.layout, called, strict=False):
            checks.require(built == actual, f"schedule was built for {name} {built}, but this call has {actual}")

    def plan(self) -> Scorer:
        problem = self.problem
        backend = choose_backend(self.backend, problem)
        layout = Layout(*self.layout) if self.layout else plan_layout(backend, problem, *self.q.shape[:2])
        return Scorer(backend, problem, layout.expansion, backend.schedule_size(problem.device))
