"""Whether a stage that is the plugin's in decode is so in prefill too. Each function returns why not, or None."""

from sglang.srt.runtime_context import get_server_args

from dsa_plugin.config import DSAConfig
from dsa_sglang import compat, gpu, stock_gaps

# These wrap other libraries' decode kernels, which may compile again at prefill's row counts.
_ADAPTERS = ("deep_gemm", "flashinfer")


def why_not_selection(config: DSAConfig, logits: str, topk: str) -> str | None:
    if config.index_format != "fp8":  # Stock cannot read the keys.
        return None
    return _why_not_these_kernels(logits, topk) or compat.why_no_prefill_selection()


def why_not_attention(attention: str, stock_kernel: str) -> str | None:
    if stock_gaps.lacks_attention(stock_kernel):
        return None
    if named := get_server_args().dsa_prefill_backend:
        return f"the server names the prefill kernel {named}"
    return _why_not_these_kernels(attention)


def _why_not_these_kernels(*kernels: str) -> str | None:
    if not gpu.is_hopper():
        return "the GPU is not a Hopper"
    return next((f"the {kernel} adapter is for decode" for kernel in kernels if kernel in _ADAPTERS), None)
