"""Decides, once for each attention backend, what the plugin takes over."""

import dataclasses
from typing import Any

import torch

from dsa_plugin.config import DSAConfig
from dsa_plugin.plan import Plan
from dsa_sglang import allow_list, prefill, prologue, ranks
from dsa_sglang.stages import Stages
from dsa_sglang.takeover import Takeover


def decide(config: DSAConfig, backend: Any, runner: Any, unserved: str | None) -> tuple[Takeover, Plan | None]:
    """The takeover that every attention-TP rank agrees on, and its plan with the kernels loaded and checked."""
    kv_format = "fp8" if backend.dsa_kv_cache_store_fp8 else "bf16"
    stages = Stages(config, runner.model_config, kv_format, torch.device(runner.device))
    if reason := unserved or allow_list.why_not_served(config, backend, runner):
        choice = Takeover.nothing(reason)
    else:
        choice = stages.choose(
            allow_list.why_not_selection(runner.model_config, backend.req_to_token.shape[1], runner.is_draft_worker),
            allow_list.why_not_attention(backend.kv_cache_dtype, backend.dsa_kv_cache_store_fp8),
        )
    # Only ranks that agree on the stages can check them together. After a failure, each may move on differently.
    takeover, plan = ranks.agree(choice), None
    if takeover.stages:
        takeover.require(config)  # A refusal need not wait for the kernels.
        plan, faults = ranks.checked_plan(stages.config_for(choice), stages.shape, stages.device, choice.stages)
        takeover = ranks.agree(_complete(stages.with_plan(choice, plan, faults), stages, backend, runner))
    takeover.require(config)
    takeover.announce()
    if plan is None or not takeover.stages:
        return takeover, None
    prologue.install(takeover, runner, plan.use_pdl)
    return takeover, plan


def _complete(choice: Takeover, stages: Stages, backend: Any, runner: Any) -> Takeover:
    """Adds what follows from the three stages' kernels."""
    if not choice.stages:
        return choice
    index_writer, kv_writer, projections = prologue.choose(stages.config, backend, runner)
    if choice.selects:
        why_not = prefill.why_not_selection(stages.config, str(choice.logits), str(choice.topk))
        choice = dataclasses.replace(choice, index_writer=index_writer, why_not_prefill_selection=why_not)
    if not choice.attends:
        return choice
    return dataclasses.replace(
        choice,
        kv_writer=kv_writer,
        projections=projections,
        why_not_prefill_attention=prefill.why_not_attention(str(choice.attention), backend.dsa_prefill_impl),
    )
