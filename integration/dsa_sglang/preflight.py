"""Stops a scheduler that its arguments already rule out, before it loads weights. Start-up checks the rest."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule, get_server_args, get_spec, process_model_config

from dsa_plugin.config import DSAConfig
from dsa_plugin.formats.kv_cache import QK_DIM
from dsa_sglang import allow_list, stock_gaps
from dsa_sglang.stages import Stages
from dsa_sglang.takeover import ATTENTION_FIELDS, SELECTION_FIELDS, Takeover, requests


def check(config: DSAConfig) -> None:
    if not (requests(config, SELECTION_FIELDS + ATTENTION_FIELDS) or config.shadow or stock_gaps.exist()):
        return
    model_config = process_model_config()
    if reason := allow_list.why_not_this_model(model_config):
        Takeover.nothing(reason).require(config)
        return
    fp8_kv = get_server_args().resolved_dict()["kv_cache_dtype"] == "fp8_e4m3"
    reason = allow_list.why_not_these_arguments(config, get_schedule().page_size)
    takeover = Takeover.nothing(reason) if reason else _choose(config, model_config, fp8_kv)
    takeover.require(config)
    stock_gaps.require_a_path(model_config.hf_config, fp8_kv, config.index_format, takeover.attends)


def _choose(config: DSAConfig, model_config: Any, fp8_kv: bool) -> Takeover:
    from sglang.srt.mem_cache.kv_cache_configurator import calculate_mla_kv_cache_dim

    kv_dtype = torch.float8_e4m3fn if fp8_kv else torch.bfloat16
    scaled_kv = calculate_mla_kv_cache_dim(model_config=model_config, kv_cache_dtype=kv_dtype) != QK_DIM
    # The page table does not exist yet. It will be at least this wide.
    width = model_config.context_len
    why_not_selection = allow_list.why_not_selection(model_config, width, is_draft=False)
    if get_spec().speculative_algorithm:
        why_not_selection = why_not_selection or allow_list.why_not_selection(model_config, width, is_draft=True)
    stages = Stages(config, model_config, "fp8" if scaled_kv else "bf16", torch.device("cuda"))
    return stages.choose(why_not_selection, allow_list.why_not_attention(kv_dtype, scaled_kv))
