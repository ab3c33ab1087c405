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
# What the index writer reproduces of stock's separate kernels.
_INDEXER_SETTINGS = {"rope_head_dim": 64, "apply_hadamard": True, "bf16_head_gate": False, "scale_fmt": "ue8m0"}
_ROPE_CLASSES = ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding")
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


def why_not_selection(backend: Any, runner: Any) -> str | None:
    if (logits := get_exec().kernel.dsa_paged_mqa_logits_backend) != "auto":
        return f"the server names the logits kernel {logits}"
    if envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get():
        return "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH is set"
    if not backend.dsa_topk_backend.is_sgl_kernel():
        return f"the server names the top-k kernel {backend.dsa_topk_backend.value}"
    # SGLang stops a request at the context length. Only draft tokens reach into the page table's slack beyond it.
    tokens = backend.req_to_token.shape[1] if get_spec().speculative_algorithm else runner.model_config.context_len
    if tokens > MAX_CONTEXT:
        return f"a request can reach {tokens} tokens, over {MAX_CONTEXT}: lower --context-length"
    return None


def why_not_attention(backend: Any) -> str | None:
    # The record holds what the user passed; the backend holds SGLang's default too.
    if named := get_server_args().dsa_decode_backend:
        return f"the server names the decode kernel {named}"
    if not backend.dsa_kv_cache_store_fp8 and backend.kv_cache_dtype != torch.bfloat16:
        return f"the KV cache is plain {backend.kv_cache_dtype}"
    return None


def why_not_index_writer(runner: Any) -> str | None:
    for indexer in indexers(runner):
        if indexer.use_dsa_indexer_fusion:
            return "already fused"
        for name, served in _INDEXER_SETTINGS.items():
            if (value := getattr(indexer, name)) != served:
                return f"the indexer has {name}={value}"
        rope = indexer.rotary_emb
        if type(rope).__name__ not in _ROPE_CLASSES or rope.cos_sin_cache.dtype != torch.float32:
            return f"the indexer's RoPE is {type(rope).__name__} in {rope.cos_sin_cache.dtype}"
    return None


def why_not_kv_writer(backend: Any) -> str | None:
    return None if backend.dsa_kv_cache_store_fp8 else "bf16 takes one kernel already"


def why_not_overlap(runner: Any) -> str | None:
    for attention in attention_layers(runner):
        if type(attention).__name__ not in ("DeepseekV2AttentionMLA", "PluginAttention"):
            return f"the attention layer is {type(attention).__name__}"
        if attention.alt_stream is None:
            return "the model runs on one stream"
    return None


def indexers(runner: Any) -> list[Any]:
    return _modules_named(runner, "indexer")


def attention_layers(runner: Any) -> list[Any]:
    return _modules_named(runner, "self_attn")


def _modules_named(runner: Any, name: str) -> list[Any]:
    return [module for path, module in runner.model.named_modules() if path.rpartition(".")[2] == name]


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
    if foreign := set(map(type, indexers(runner))) - {PluginIndexer}:
        return f"the indexer is {foreign.pop().__name__}"
    return None
