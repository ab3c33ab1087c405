"""From a config and a model's shapes to the backend of each stage, chosen once at start-up."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsa_plugin.attention import cute_dsl as cute_attention
from dsa_plugin.attention import op as attention_op
from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.backends import capability, first_able
from dsa_plugin.checks import MAX_K, Checks
from dsa_plugin.config import DSAConfig
from dsa_plugin.cute.cache import Kernel, load_all
from dsa_plugin.formats.kv_cache import TOKEN_BYTES
from dsa_plugin.logits import cute_dsl as cute_logits
from dsa_plugin.logits import schedule
from dsa_plugin.logits.expansion import plan_expansion
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.selection import cute_dsl as cute_selection
from dsa_plugin.selection.selector import has_own_kernels
from dsa_plugin.topk import cute_dsl as cute_topk
from dsa_plugin.topk import op as topk_op
from dsa_plugin.topk.interface import TopkProblem

# By stage and then by backend: why a backend that takes the problem may not be used.
Faults = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class ModelShape:
    """What one rank sees of a model. With `prefill`, selection also takes ragged batches.

    `in_engine`, `auto` passes over the portable kernels, since the engine's own are faster wherever we have measured.
    """

    index_heads: int
    heads: int
    top_k: int = 2048
    kv_format: str = "fp8"
    next_ns: tuple[int, ...] = (1,)
    page_size: int = 64
    prefill: bool = False
    in_engine: bool = False


@dataclass(frozen=True)
class Plan:
    shape: ModelShape
    logits_backend: str
    topk_backend: str
    attention_backend: str
    use_pdl: bool
    max_native_next_n: int
    index_format: str = "fp8"
    # The rows that a ragged selection scores together, if the model needs one.
    prefill_next_n: int | None = None

    @property
    def backends(self) -> dict[str, str]:
        return {"logits": self.logits_backend, "top-k": self.topk_backend, "attention": self.attention_backend}

    @property
    def _has_own_selection(self) -> bool:
        return has_own_kernels(schedule.BACKENDS[self.logits_backend], self.topk_backend)

    @property
    def has_two_pass_kernels(self) -> bool:
        return self._has_own_selection and self.index_format == "split8"

    @property
    def has_prefill_kernels(self) -> bool:
        """Whether ragged selection has kernels of its own, and does not go through decode's."""
        return self._has_own_selection and self.prefill_next_n is not None

    @property
    def native_next_ns(self) -> list[int]:
        """Every `next_n` that the logits backend will be given in a decode batch."""
        natives = {plan_expansion(n, self.max_native_next_n).native for n in (1, *self.shape.next_ns)}
        return sorted(natives if self.has_prefill_kernels else natives | {self.prefill_next_n or 1})

    def kernels(self) -> list[Kernel]:
        """Every CuTe DSL kernel that the model can need, at any batch size and length."""
        shape, needed = self.shape, []
        # An engine may have put its own kernel under this name.
        if schedule.BACKENDS[self.logits_backend] is cute_logits:
            needed += [
                cute_logits.kernel(
                    shape.index_heads, n, shape.page_size, torch.float32, self.index_format, "fp8", "paged"
                )
                for n in self.native_next_ns
            ]
        if self.topk_backend == cute_topk.NAME:
            needed += [cute_topk.kernel(paged, False, offsets, False) for paged, offsets in cute_topk.MEANINGS]
        if self.has_prefill_kernels:
            needed += cute_selection.ragged_kernels(shape.index_heads, shape.page_size, self.index_format)
        if self.has_two_pass_kernels:
            needed += cute_selection.two_pass_kernels(shape.index_heads, shape.page_size)
        if self.attention_backend == cute_attention.NAME:
            needed += cute_attention.kernels(shape.kv_format, shape.heads)
        return needed

    def load_kernels(self) -> None:
        load_all(self.kernels())


class Stage(NamedTuple):
    backends: Sequence[Any]
    requested: str
    problem: Any


def stages(config: DSAConfig, shape: ModelShape, device: torch.device) -> dict[str, Stage]:
    logits = LogitsProblem(device, shape.index_heads, shape.page_size, config.index_format)
    attention = AttentionProblem(device, shape.kv_format, shape.heads, shape.top_k)
    topk = TopkProblem(device, shape.page_size, shape.top_k)

    def stage(backends: Iterable[Any], requested: str, problem: Any) -> Stage:
        skipped = "triton" if shape.in_engine and requested == "auto" else None
        return Stage([backend for backend in backends if skipped != backend.NAME], requested, problem)

    return {
        "logits": stage(schedule.BACKENDS.values(), config.logits_backend, logits),
        "top-k": stage(topk_op.BACKENDS, config.topk_backend, topk),
        "attention": stage(attention_op.BACKENDS, config.attention_backend, attention),
    }


def make_plan(config: DSAConfig, shape: ModelShape, device: torch.device | str, faults: Faults | None = None) -> Plan:
    device = torch.device(device)
    with Checks("make_plan", device) as checks:
        checks.within("top_k", shape.top_k, 1, MAX_K)
        checks.one_of("kv_format", shape.kv_format, list(TOKEN_BYTES))
        for next_n in shape.next_ns:
            checks.within("next_n", next_n, 1, schedule.MAX_NEXT_N)
    needs = stages(config, shape, device)
    logits, topk, attention = (first_able(name, *stage, (faults or {}).get(name)) for name, stage in needs.items())
    has_pdl = (capability(device) or (0, 0)) >= (9, 0)
    if config.use_pdl and not has_pdl:
        raise ValueError("use_pdl needs a GPU of compute capability 9.0 or later")
    limit = logits.max_next_n(needs["logits"].problem)
    return Plan(
        shape,
        logits.NAME,
        topk.NAME,
        attention.NAME,
        has_pdl if config.use_pdl is None else config.use_pdl,
        min(limit, config.max_native_next_n or limit),
        config.index_format,
        limit if shape.prefill else None,
    )
