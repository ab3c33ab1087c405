"""The choice of logits backend for a batch layout, with the device buffer that this backend needs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dsa_plugin.backends import choose
from dsa_plugin.checks import Checks, TensorMeta, meta
from dsa_plugin.formats.index_cache import INDEX_DIM, INDEX_DIMS, INDEX_FORMATS
from dsa_plugin.logits import cute_dsl, deep_gemm, reference, triton_backend
from dsa_plugin.logits.expansion import Expansion, plan_expansion
from dsa_plugin.logits.interface import LogitsBackend, LogitsProblem
from dsa_plugin.registration import custom_op

BACKENDS: dict[str, LogitsBackend] = {
    backend.NAME: backend for backend in (cute_dsl, deep_gemm, triton_backend, reference)
}
MAX_NEXT_N = 64


class Layout(NamedTuple):
    batch: int
    next_n: int
    heads: int
    page_size: int
    native_next_n: int

    @property
    def expansion(self) -> Expansion:
        return Expansion(self.next_n // self.native_next_n, self.native_next_n)


@dataclass(frozen=True)
class Schedule:
    """Reused across the layers of a step. `buffer` is empty for a backend that balances itself from the lengths."""

    backend: str
    layout: Layout
    buffer: torch.Tensor


def schedule_arguments(schedule: Schedule | None, backend: str) -> tuple[str, torch.Tensor | None, tuple[int, ...]]:
    """The backend, buffer and layout, in the types that a custom op takes."""
    if schedule is None:
        return backend, None, ()
    if backend not in ("auto", schedule.backend):
        raise ValueError(f"the schedule was built for backend {schedule.backend}, not {backend}")
    return schedule.backend, schedule.buffer, tuple(schedule.layout)


def choose_backend(requested: str, problem: LogitsProblem) -> LogitsBackend:
    return choose("logits", list(BACKENDS.values()), requested, problem)


def plan_layout(
    backend: LogitsBackend, problem: LogitsProblem, batch: int, next_n: int, max_native_next_n: int | None = None
) -> Layout:
    limit = min(backend.max_next_n(problem), max_native_next_n or next_n)
    return Layout(batch, next_n, problem.heads, problem.page_size, plan_expansion(next_n, limit).native)


def check_lengths(checks: Checks, context_lens: TensorMeta, batch: int | str, next_n: int | str) -> None:
    checks.tensor("context_lens", context_lens, torch.int32, (batch,), (batch, next_n))
    if isinstance(next_n, int):
        checks.within("next_n", next_n, 1, MAX_NEXT_N)


def refresh(backend: LogitsBackend, expansion: Expansion, context_lens: torch.Tensor, out: torch.Tensor) -> None:
    if out.numel() and context_lens.numel():
        backend.refresh_schedule(expansion.lengths(context_lens), expansion.native, out)


@custom_op()
def _paged_mqa_schedule(context_lens: torch.Tensor, layout: list[int], backend: str, out: torch.Tensor) -> None:
    planned = Layout(*layout)
    with Checks("paged_mqa_schedule", out.device) as checks:
        check_lengths(checks, meta(context_lens), planned.batch, planned.next_n)
    refresh(BACKENDS[backend], planned.expansion, context_lens, out)


def paged_mqa_schedule(
    context_lens: torch.Tensor,
    next_n: int,
    *,
    heads: int,
    page_size: int = 64,
    index_format: str = "fp8",
    query_format: str = "fp8",
    dim: int = INDEX_DIM,
    backend: str = "auto",
    max_native_next_n: int | None = None,
    out: Schedule | None = None,
) -> Schedule:
    """Plan the logits for these lengths. With `out`, refresh that schedule in place, on the device."""
    with Checks("paged_mqa_schedule", context_lens.device) as checks:
        checks.one_of("index_format", index_format, INDEX_FORMATS)
        checks.one_of("query_format", query_format, ("fp8", "mxfp4") if index_format == "mxfp4" else ("fp8",))
        checks.one_of("dim", dim, INDEX_DIMS)
        checks.one_of("context_lens.dim()", context_lens.dim(), (1, 2))
        checks.within("next_n", next_n, 1, MAX_NEXT_N)
        if max_native_next_n is not None:
            checks.require(max_native_next_n > 0, f"max_native_next_n is {max_native_next_n}, expected at least 1")
    problem = LogitsProblem(context_lens.device, heads, page_size, index_format, query_format, dim)
    chosen = choose_backend(out.backend if out and backend == "auto" else backend, problem)
    limit = max_native_next_n or (out.layout.native_next_n if out else None)
    layout = plan_layout(chosen, problem, context_lens.shape[0], next_n, limit)
    if out is None:
        out = Schedule(chosen.NAME, layout, context_lens.new_empty(chosen.schedule_size(problem.device)))
    elif (out.backend, out.layout) != (chosen.NAME, layout):
        raise ValueError(f"out was built for {out.backend} and {out.layout}, not for {chosen.NAME} and {layout}")
    _paged_mqa_schedule(context_lens, layout, chosen.NAME, out.buffer)
    return out
