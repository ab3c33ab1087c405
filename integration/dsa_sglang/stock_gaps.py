"""Kernels that SGLang chooses on GPUs where they do not exist. It finds out after loading the weights, or on a request.

Only what is known to fail is listed, so that nothing which stock can serve is refused.
"""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import attention_backends, get_disagg, get_exec

from dsa_sglang import gpu

# By the capability's major: Ampere and Ada, and the Blackwell of workstations.
_GPUS = (8, 12)
# FlashMLA is built for SM90a and SM100f, FlashAttention-3's MLA for Hopper, and TRTLLM-Gen for SM100f. SGLang itself
# refuses its other kernels where they do not run.
_MISSING_ATTENTION = ("fa3", "flashmla_auto", "flashmla_kv", "flashmla_sparse", "trtllm")


def exist() -> bool:
    return gpu.major() in _GPUS


def lacks_attention(kernel: str) -> bool:
    return exist() and kernel in _MISSING_ATTENTION


def require_a_path(checkpoint: Any, fp8_kv: bool, index_format: str, plugin_attends: bool) -> None:
    """Stops the process if some phase would have no kernel."""
    if not (exist() and (found := gpu.capability())):
        return
    gaps = [] if plugin_attends else _attention_gaps(fp8_kv)
    if found < (9, 0) and not envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get():
        gaps += ["its indexer calls DeepGEMM in every phase (set SGLANG_FP8_PAGED_MQA_LOGITS_TORCH=1)"]
    # Triton has no e4m3 type before 8.9.
    if found < (8, 9) and fp8_kv:
        gaps += ["its FP8 KV writer does not compile (use --kv-cache-dtype bfloat16)"]
    unfused_e4m3_queries = index_format == "mxfp4" or (index_format == "fp8" and not _has_fused_indexer(checkpoint))
    if found < (8, 9) and unfused_e4m3_queries:
        gaps += ["the unfused indexer's query quantizer does not compile (it needs a GPU of 8.9 or later)"]
    if gaps:
        raise SystemExit(
            f"dsa-plugin: SGLang cannot serve this on compute capability {found[0]}.{found[1]}: {'; '.join(gaps)}. "
            "--no-dsa-plugin skips this check."
        )


def _attention_gaps(fp8_kv: bool) -> list[str]:
    kernels = {"prefill": get_exec().kernel.dsa_prefill_backend, "decode": get_exec().kernel.dsa_decode_backend}
    missing = [
        f"{kernel} for {phase}"
        for (phase, kernel), backend in zip(kernels.items(), attention_backends(), strict=True)
        if backend in ("dsa", "nsa") and get_disagg().disaggregation_mode in ("null", phase) and lacks_attention(kernel)
    ]
    # With `trtllm`, an FP8 cache has no scales, and the plugin cannot read it.
    plain_fp8 = fp8_kv and "trtllm" in kernels.values()
    remedy = "--dsa-plugin-attention-backend triton" + (" --kv-cache-dtype bfloat16" if plain_fp8 else "")
    return [f"this GPU has no {' and no '.join(missing)} (use {remedy})"] if missing else []


def _has_fused_indexer(checkpoint: Any) -> bool:
    fusable = any(getattr(checkpoint, name, False) for name in ("indexer_rope_interleave", "index_fused_neox_rope"))
    return fusable and not envs.SGLANG_DISABLE_DSA_INDEXER_FUSION.get()
