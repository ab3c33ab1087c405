"""What the plugin has been tested with. Each function returns the first reason to leave work to stock, or None."""

from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args, get_spec

from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.config import DSAConfig
from dsa_plugin.prologue.interface import WRITTEN_FORMATS
from dsa_sglang import compat, gpu, index_formats, stock_gaps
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


def why_not_served(config: DSAConfig, backend: Any, runner: Any) -> str | None:
    return (
        why_not_this_model(runner.model_config)
        or why_not_these_arguments(config, backend.physical_page_size)
        or _why_not_these_classes(config, backend, runner)
    )


def why_not_selection(model_config: Any, page_table_width: int, is_draft: bool) -> str | None:
    if (logits := get_exec().kernel.dsa_paged_mqa_logits_backend) != "auto":
        return f"the server names the logits kernel {logits}"
    # On a GPU without DeepGEMM, stock's prefill and metadata need this variable whoever selects.
    if envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() and gpu.is_hopper():
        return "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH is set"
    topk = get_spec().speculative_dsa_topk_backend if is_draft else get_exec().kernel.dsa_topk_backend
    if topk != "sgl-kernel":
        return f"the server names the top-k kernel {topk}"
    # SGLang stops a request at the context length. Only draft tokens reach into the page table's slack beyond it.
    tokens = page_table_width if get_spec().speculative_algorithm else model_config.context_len
    if tokens > MAX_CONTEXT:
        return f"a request can reach {tokens} tokens, over {MAX_CONTEXT}: lower --context-length"
    return None


def why_not_attention(kv_dtype: torch.dtype, scaled_kv: bool) -> str | None:
    # The record holds what the user passed; the backend holds SGLang's default too.
    if named := get_server_args().dsa_decode_backend:
        return f"the server names the decode kernel {named}"
    if not scaled_kv and kv_dtype != torch.bfloat16:
        # That layout is the default on Blackwell.
        return f"the KV cache is plain {kv_dtype}" + ("" if gpu.is_hopper() else ": use --kv-cache-dtype bfloat16")
    return None


def why_not_index_writer(config: DSAConfig, runner: Any) -> str | None:
    if config.index_format not in WRITTEN_FORMATS:
        return f"the plugin's writes no {config.index_format} keys"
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


def why_not_this_model(model_config: Any) -> str | None:
    checkpoint = model_config.hf_config
    if (architecture := checkpoint.architectures[0]) not in _ARCHITECTURES:
        return f"the architecture is {architecture}"
    if not is_deepseek_dsa(checkpoint):
        return "the checkpoint has no indexer"
    for name, served in _CHECKPOINT_SETTINGS.items():
        if (value := getattr(checkpoint, name, served)) != served:
            return f"the checkpoint sets {name}={value}"
    if model_config.dtype != torch.bfloat16:
        return f"the activations are {model_config.dtype}"
    return None


def why_not_these_arguments(config: DSAConfig, page_size: int) -> str | None:
    if gpu.capability() is None:
        return "the GPU is not NVIDIA's"
    arguments = get_server_args().resolved_dict()
    if config.index_format != "fp8" and (reason := index_formats.why_not(config.index_format, arguments)):
        return reason
    if config.index_format == "mxfp4":
        # The plugin has turned this on. The record holds what the user passed.
        arguments = arguments | {"enable_fp4_indexer": get_server_args().enable_fp4_indexer}
    for name in _UNSERVED_FEATURES:
        if arguments.get(name):
            return f"--{name.replace('_', '-')} is on"
    if get_parallel().attn_cp_size > 1 or get_parallel().attn_dcp_size > 1:
        return "context parallelism is on"
    if (algorithm := get_spec().speculative_algorithm) not in (None, "EAGLE"):
        return f"the speculative algorithm is {algorithm}"
    if (get_spec().speculative_eagle_topk or 0) > 1:
        return "the drafts form a tree"
    if page_size != PAGE_SIZE:
        return f"pages hold {page_size} tokens"
    if config.shadow and (reason := _why_not_shadow(config)):
        return reason
    return _why_not_sharding() if config.shard_indexer_rows else None


def _why_not_shadow(config: DSAConfig) -> str | None:
    if config.index_format != "fp8":
        return f"shadow mode needs stock to read the index keys, which are {config.index_format}"
    if stock_gaps.exist():
        return "shadow mode needs stock's kernels, which this GPU lacks"
    if not cuda_graph_fully_disabled():
        return "shadow mode needs --disable-decode-cuda-graph and --disable-prefill-cuda-graph"
    return None


def _why_not_sharding() -> str | None:
    if get_parallel().attn_tp_size == 1:
        return "each attention-TP group has one rank, so no other can take a share"
    return compat.why_no_sharding()


def _why_not_these_classes(config: DSAConfig, backend: Any, runner: Any) -> str | None:
    pool, index_format = backend.token_to_kv_pool, config.index_format
    if type(pool) is not DSATokenToKVPool:
        return f"the cache pool is {type(pool).__name__}"
    if index_format != "fp8" and pool.use_fp4_indexer != (index_format == "mxfp4"):
        return f"the cache pool holds {'MXFP4' if pool.use_fp4_indexer else 'FP8'} keys"
    served = PluginIndexer if index_format == "fp8" else index_formats.indexer_class(index_format)
    if foreign := set(map(type, indexers(runner))) - {served}:
        return f"the indexer is {foreign.pop().__name__}"
    return None
