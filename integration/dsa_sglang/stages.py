"""The kernel of each of the three stages. Nothing here needs weights or launches anything."""

import dataclasses
import functools
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_spec

from dsa_plugin import plan as planning
from dsa_plugin.backends import bar
from dsa_plugin.config import DSAConfig
from dsa_plugin.plan import Faults, ModelShape, Plan
from dsa_sglang import allow_list, flags, gpu, prefill, sm100_logits
from dsa_sglang.takeover import ATTENTION_FIELDS, SELECTION_FIELDS, Takeover, requests

_REFERENCE = "torch"
_FIELDS = {"logits": "logits_backend", "top-k": "topk_backend", "attention": "attention_backend"}


@dataclasses.dataclass(frozen=True)
class Stages:
    config: DSAConfig
    model_config: Any
    kv_format: str
    device: torch.device

    @functools.cached_property
    def shape(self) -> ModelShape:
        shape = ModelShape(
            index_heads=self.model_config.hf_config.index_n_heads,
            heads=self.model_config.num_attention_heads // get_parallel().attn_tp_size,
            top_k=self.model_config.hf_config.index_topk,
            kv_format=self.kv_format,
            next_ns=tuple(sorted({1, get_spec().speculative_num_draft_tokens or 1})),
            page_size=allow_list.PAGE_SIZE,
            in_engine=True,
        )
        asked = self.config.logits_backend, self.config.topk_backend
        return dataclasses.replace(shape, prefill=not prefill.why_not_selection(self.config, *asked))

    def choose(self, why_not_selection: str | None, why_not_attention: str | None) -> Takeover:
        """Before the self-check. The arguments are the allow-list's verdicts."""
        config = self.config
        offer = Takeover(
            "auto",
            "auto",
            "auto",
            index_format=config.index_format,
            shards_rows=config.shard_indexer_rows,
            shadowed=config.shadow,
        ).leaving(
            self._why_not_unasked(SELECTION_FIELDS) or why_not_selection,
            self._why_not_unasked(ATTENTION_FIELDS) or why_not_attention,
        )
        if not offer.stages:
            return offer
        if gpu.major() == 10:
            sm100_logits.install()
        try:
            return self.with_plan(offer, planning.make_plan(self.config_for(offer), self.shape, self.device), {})
        except ValueError as error:
            return Takeover.nothing(str(error))

    def config_for(self, takeover: Takeover) -> DSAConfig:
        """Stock's stages are planned on the reference, which serves any shape and has nothing to load."""
        unused: dict[str, Any] = {field: _REFERENCE for stage, field in _FIELDS.items() if stage not in takeover.stages}
        return dataclasses.replace(self.config, use_cute_dsl_indexer_logits=None, **unused)

    def with_plan(self, offer: Takeover, plan: Plan, faults: Faults) -> Takeover:
        why_not = {stage: self._why_no_kernel(stage, plan, faults) for stage in offer.stages}
        failures = [f"{stage} backend {name} {fault}" for stage in faults for name, fault in faults[stage].items()]
        return dataclasses.replace(
            offer,
            logits=plan.logits_backend if offer.selects else offer.logits,
            topk=plan.topk_backend if offer.selects else offer.topk,
            attention=plan.attention_backend if offer.attends else offer.attention,
            passed_over=tuple(failures),
        ).leaving(why_not.get("logits") or why_not.get("top-k"), why_not.get("attention"))

    def _why_not_unasked(self, fields: tuple[str, ...]) -> str | None:
        if gpu.is_hopper() or requests(self.config, fields):
            return None
        return "auto takes over only on Hopper, where it is measured to be faster"

    def _why_no_kernel(self, stage: str, plan: Plan, faults: Faults) -> str | None:
        # The reference serves any shape, but on a GPU it is far slower than stock.
        unasked_reference = plan.backends[stage] == _REFERENCE and getattr(self.config, _FIELDS[stage]) == "auto"
        if not (unasked_reference and self.device.type == "cuda"):
            return None
        if stage != "attention" and requests(self.config, SELECTION_FIELDS) and (able := self._nameable(stage, faults)):
            return f"auto has no {stage} kernel here: add {flags.flag(_FIELDS[stage])} {' or '.join(able)}"
        return "no kernel passed its self-check" if stage in faults else "the plugin has no kernel for this shape"

    def _nameable(self, stage: str, faults: Faults) -> list[str]:
        shape = dataclasses.replace(self.shape, in_engine=False)
        (*kernels, _reference), _, problem = planning.stages(self.config, shape, self.device)[stage]
        return [kernel.NAME for kernel in kernels if not bar(kernel, problem, faults.get(stage))]
