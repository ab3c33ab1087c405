"""`index_format=mxfp4`: SGLang's FP4 pool and key store, read by the plugin in every phase."""

import functools
from collections.abc import Callable
from typing import Any

from dsa_sglang import compat
from dsa_sglang.flags import read_config

# Each lets index keys pass between servers, and none checks both their format and their rotation.
_SHARED_CACHES = (
    "enable_flexkv",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "hicache_storage_backend",
    "radix_cache_backend",
)
_UNCHECKED = "shares index keys between servers without checking their format and rotation"


def declare_pool(server_args: Any) -> None:
    """Turns on SGLang's 68-byte pool after its own resolution, which allows that pool only on SM100.

    Done at publication, this also reaches arguments that were resolved before plugins loaded.
    """
    from sglang.srt.arg_groups.overrides import declare_resolution

    server_args.resolve_once()
    # It is absent from SGLang 0.5.23, and already true in a process that has inherited the arguments.
    if server_args.resolved_dict().get("enable_fp4_indexer") is False:
        declare_resolution(server_args, "dsa-plugin", enable_fp4_indexer=True)


def why_not(arguments: dict[str, Any]) -> str | None:
    """`arguments` are the server's resolved ones."""
    from sglang.srt.runtime_context import attention_backends
    from sglang.version import __version__

    if "enable_fp4_indexer" not in arguments:
        return f"SGLang {__version__} has no MXFP4 index pool (1.0.1 has)"
    if set(attention_backends()) != {"dsa"}:
        return "the attention backend is not dsa in both prefill and decode"
    if arguments["disaggregation_mode"] != "null":
        return f"PD disaggregation {_UNCHECKED}"
    for name in _SHARED_CACHES:
        if arguments.get(name):
            return f"--{name.replace('_', '-')} {_UNCHECKED}"
    return compat.why_no_mxfp4()


@functools.cache
def install() -> None:
    """Call in a scheduler, after the plugin's classes have replaced SGLang's."""
    compat.wrap({compat.INDEXER_CLASS: _choose_indexer, compat.ATTACH_STORAGE: _attach_storage})


def indexer_class() -> type:
    # Its module needs SGLang 1.0.
    from dsa_sglang.mxfp4_indexer import Mxfp4Indexer

    return Mxfp4Indexer


def _choose_indexer(stock: Callable[[], type]) -> type:
    return indexer_class() if read_config().index_format == "mxfp4" else stock()


def _attach_storage(stock: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """A running server can be asked to attach HiCache storage."""
    from sglang.srt.managers.io_struct import AttachHiCacheStorageReqOutput

    if read_config().index_format != "mxfp4":
        return stock(scheduler, request)
    message = f"dsa-plugin: cannot serve index_format=mxfp4: HiCache storage {_UNCHECKED}"
    return AttachHiCacheStorageReqOutput(success=False, message=message)
