"""The opt-in index formats, whose keys only the plugin reads: `mxfp4` in SGLang's FP4 pool, `split8` in its FP8 one.

SGLang may copy their pages whole. It moves single keys, as if they had one plane, only for drafts that form a tree.
"""

import functools
from collections.abc import Callable
from typing import Any

from dsa_sglang import compat

# Each lets index keys pass between servers, and none checks both their format and their rotation.
_SHARED_CACHES = (
    "enable_flexkv",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "hicache_storage_backend",
    "radix_cache_backend",
)
_UNCHECKED = "shares index keys between servers without checking their format and rotation"


def declare_fp4_pool(server_args: Any) -> None:
    """Turns on SGLang's 68-byte pool after its own resolution, which allows that pool only on SM100.

    Done at publication, this also reaches arguments that were resolved before plugins loaded.
    """
    from sglang.srt.arg_groups.overrides import declare_resolution

    server_args.resolve_once()
    # It is absent from SGLang 0.5.23, and already true in a process that has inherited the arguments.
    if server_args.resolved_dict().get("enable_fp4_indexer") is False:
        declare_resolution(server_args, "dsa-plugin", enable_fp4_indexer=True)


def why_not(index_format: str, arguments: dict[str, Any]) -> str | None:
    """`arguments` are the server's resolved ones."""
    from sglang.srt.runtime_context import attention_backends
    from sglang.version import __version__

    if "enable_fp4_indexer" not in arguments:
        lacking = "MXFP4 index pool" if index_format == "mxfp4" else "way to replace the indexer's quantizers"
        return f"SGLang {__version__} has no {lacking} (1.0.1 has)"
    if set(attention_backends()) != {"dsa"}:
        return "the attention backend is not dsa in both prefill and decode"
    if arguments.get("enable_nvidia_megakernel"):
        return "--enable-nvidia-megakernel may write index keys past the indexer"
    if arguments["disaggregation_mode"] != "null":
        return f"PD disaggregation {_UNCHECKED}"
    for name in _SHARED_CACHES:
        if arguments.get(name):
            return f"--{name.replace('_', '-')} {_UNCHECKED}"
    return compat.why_no_opt_in_format()


def indexer_class(index_format: str) -> type:
    from dsa_sglang.format_indexers import BY_FORMAT

    return BY_FORMAT[index_format]


@functools.cache
def install(index_format: str) -> None:
    """Call in a scheduler, after the plugin's classes have replaced SGLang's."""
    from sglang.srt.managers.io_struct import AttachHiCacheStorageReqOutput

    def choose_indexer(_stock: Callable[[], type]) -> type:
        return indexer_class(index_format)

    def refuse_storage(_stock: Callable[..., Any], _scheduler: Any, _request: Any) -> Any:
        """A running server can be asked to attach HiCache storage."""
        message = f"dsa-plugin: cannot serve index_format={index_format}: HiCache storage {_UNCHECKED}"
        return AttachHiCacheStorageReqOutput(success=False, message=message)

    compat.wrap({compat.INDEXER_CLASS: choose_indexer, compat.ATTACH_STORAGE: refuse_storage})
