"""Decides, once for each attention backend, what the plugin takes over."""

import dataclasses
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from dsa_plugin.config import DSAConfig
from dsa_plugin.plan import ModelShape, Plan, make_plan, stock_attention_is_faster
from dsa_sglang import allow_list, prologue
from dsa_sglang.takeover import Stock, Takeover

_WITH_ITS_STAGE = Stock("so is the stage that it feeds")


def decide(config: DSAConfig, backend: Any, runner: Any, unserved: str | None) -> tuple[Takeover, Plan | None]:
    """The takeover that every attention-TP rank agrees on, and its plan with the kernels loaded."""
    unserved = unserved or allow_list.why_not_served(backend, runner)
    takeover, plan = (Takeover.nothing(unserved), None) if unserved else _choose_kernels(config, backend, runner)
    # Ranks hold different heads of the same tokens, so they must make the same picks.
    if get_parallel().attn_tp_size > 1:
        decisions = get_parallel().attn_tp_group.all_gather_object(takeover)
        if different := [decision for decision in decisions if decision != decisions[0]]:
            takeover = Takeover.nothing(f"attention-TP ranks disagree: [{decisions[0]}] and [{different[0]}]")
    takeover.require(config)
    takeover.announce()
    if plan is None or not (takeover.selects or takeover.attends):
        return takeover, None
    plan.load_kernels()
    prologue.install(takeover, runner, plan.use_pdl)
    return takeover, plan


def _choose_kernels(config: DSAConfig, backend: Any, runner: Any) -> tuple[Takeover, Plan | None]:
    device = torch.device(runner.device)
    draft_tokens = backend.speculative_num_draft_tokens or 1
    shape = ModelShape(
        index_heads=runner.model_config.hf_config.index_n_heads,
        heads=backend.num_q_heads,
        top_k=backend.dsa_index_topk,
        kv_format="fp8" if backend.dsa_kv_cache_store_fp8 else "bf16",
        next_ns=tuple(sorted({1, draft_tokens})),
        page_size=allow_list.PAGE_SIZE,
    )
    try:
        plan = make_plan(config, shape, device)
    except ValueError as error:
        return Takeover.nothing(str(error)), None

    def why_no_kernel(*fields: str) -> str | None:
        # The reference serves any shape, but on a GPU it is far slower than stock.
        unasked = any(getattr(plan, name) == "torch" != getattr(config, name) for name in fields)
        return "the plugin has no kernel for this shape" if unasked and device.type == "cuda" else None

    takeover = Takeover(
        plan.logits_backend, plan.topk_backend, plan.attention_backend, *prologue.choose(config, backend, runner)
    )
    if reason := allow_list.why_not_selection(backend, runner) or why_no_kernel("logits_backend", "topk_backend"):
        takeover = dataclasses.replace(takeover, logits=Stock(reason), topk=Stock(reason), index_writer=_WITH_ITS_STAGE)
    if reason := allow_list.why_not_attention(backend) or why_no_kernel("attention_backend"):
        takeover = dataclasses.replace(
            takeover, attention=Stock(reason), kv_writer=_WITH_ITS_STAGE, projections=_WITH_ITS_STAGE
        )
    elif config.attention_backend == "auto":
        row_counts = range(1, backend.req_to_token.shape[0] * draft_tokens + 1)
        stock_rows = frozenset(rows for rows in row_counts if stock_attention_is_faster(shape, rows))
        takeover = dataclasses.replace(takeover, stock_attention_rows=stock_rows)
    return takeover, plan
