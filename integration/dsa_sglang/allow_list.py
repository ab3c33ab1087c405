"""What the plugin has been tested with. Each function returns the first reason to leave work to stock, or None."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args, get_spec

from dsa_plugin.checks import MAX_CONTEXT
from dsa_sglang.indexer import PluginIndexer

PAGE_SIZE = 64

_ARCHITECTURES = {
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "DeepseekV3ForCausalLMNextN",
    "GlmMoeDsaForCausalLM",
    "GlmMoeDsaForCausalLMNextN",
}
# A checkpoint that sets one of these must set it to this value.
_CHECKPOINT_SETTINGS = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_kpool": 1,
    "index_init_tokens": 0,
    "index_local_tokens": 0,
    "learnable_sink": False,
    "kv_sharing_config": None,
}
# Server arguments that must be off, in the SGLang versions that have them.
_UNSERVED_FEATURES = (
    "cuda_graph_persistence",
    "enable_cp_decode_attn_tp",
    "enable_deterministic_inference",
    "enable_dsa_cache_layer_split",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_memory_saver",
    "enable_multi_layer_eagle",
    "enable_pdmux",
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_unified_memory",
    "speculative_adaptive",
)


def why_not_served(backend: Any, runner: Any) -> str | None:
    return _why_not_this_model(runner) or _why_not_this_server(backend, runner)


def why_not_selection(backend: Any) -> str | None:
    if (logits := get_exec().kernel.dsa_paged_mqa_logits_backend) != "auto":
        return f"the server names the logits kernel {logits}"
    if envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get():
        return "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH is set"
    if not backend.dsa_topk_backend.is_sgl_kernel():
        return f"the server names the top-k kernel {backend.dsa_topk_backend.value}"
    if (tokens := backend.req_to_token.shape[1]) > MAX_CONTEXT:
        return f"the page table spans {tokens} tokens, over {MAX_CONTEXT}: lower --context-length"
    return None


def why_not_attention(backend: Any) -> str | None:
    # The record holds what the user passed; the backend holds SGLang's default too.
    if named := get_server_args().dsa_decode_backend:
        return f"the server names the decode kernel {named}"
    if not backend.dsa_kv_cache_store_fp8 and backend.kv_cache_dtype != torch.bfloat16:
        return f"the KV cache is plain {backend.kv_cache_dtype}"
    return None


def _why_not_this_model(runner: Any) -> str | None:
    checkpoint = runner.model_config.hf_config
    if (architecture := checkpoint.architectures[0]) not in _ARCHITECTURES:
        return f"the architecture is {architecture}"
    for name, served in _CHECKPOINT_SETTINGS.items():
        if (value := getattr(checkpoint, name, served)) != served:
            return f"the checkpoint sets {name}={value}"
    if runner.dtype != torch.bfloat16:
        return f"the activations are {runner.dtype}"
    return None


def _why_not_this_server(backend: Any, runner: Any) -> str | None:
    # AMD's MI200 also reports capability 9.0.
    if torch.version.hip or backend.device_capability != (9, 0):
        return "the GPU is not a Hopper"
    arguments = get_server_args().resolved_dict()
    for name in _UNSERVED_FEATURES:
        if arguments.get(name):
            return f"--{name.replace('_', '-')} is on"
    if get_parallel().attn_cp_size > 1 or get_parallel().attn_dcp_size > 1:
        return "context parallelism is on"
    if (algorithm := get_spec().speculative_algorithm) not in (None, "EAGLE"):
        return f"the speculative algorithm is {algorithm}"
    if backend.topk > 1:
        return "the drafts form a tree"
    if backend.physical_page_size != PAGE_SIZE:
        return f"pages hold {backend.physical_page_size} tokens"
    if type(backend.token_to_kv_pool) is not DSATokenToKVPool:
        return f"the cache pool is {type(backend.token_to_kv_pool).__name__}"
    indexers = {type(module) for name, module in runner.model.named_modules() if name.endswith(".indexer")}
    if foreign := indexers - {PluginIndexer}:
        return f"the indexer is {foreign.pop().__name__}"
    return None
