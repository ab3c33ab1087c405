"""The SGLang plugin. Every SGLang process imports this module, so the DSA classes load only where they are used."""

from typing import Any

from dsa_plugin.config import DSAConfig
from dsa_sglang import compat, flags, index_formats
from dsa_sglang.takeover import Takeover


def register() -> None:
    """The entry point in `sglang.srt.plugins`."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    config = flags.read_config()
    if reason := compat.unsupported_version():
        _leave_to_stock(config, reason)
        return
    HookRegistry.register("sglang.srt.server_args.ServerArgs.add_cli_args", flags.add_to_parser, HookType.BEFORE)
    HookRegistry.register("sglang.srt.server_args.ServerArgs.from_cli_args", flags.export, HookType.BEFORE)
    HookRegistry.register("sglang.srt.runtime_context.publish", _before_publish, HookType.BEFORE)
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publish, HookType.AFTER)


def _before_publish(server_args: Any, **_: Any) -> None:
    config = flags.read_config()
    if config.enabled and config.index_format == "mxfp4":
        index_formats.declare_fp4_pool(server_args)


def _after_publish(_context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    """Runs once a process knows its resolved arguments, and before a scheduler builds its model."""
    from sglang.srt.runtime_context import attention_backends

    config = flags.read_config()
    if not config.enabled:
        return
    if not {"dsa", "nsa"}.intersection(attention_backends()):
        Takeover.nothing("the attention backend is not dsa").require(config)
    elif server_args.use_ray:
        _leave_to_stock(config, "SGLang's Ray actors load no plugins")
    elif role == "scheduler":
        _enter_scheduler(config)


def _enter_scheduler(config: DSAConfig) -> None:
    if reason := compat.replace_stock_classes():
        _leave_to_stock(config, reason)
        return
    from dsa_sglang import preflight

    preflight.check(config)
    if config.index_format != "fp8":
        index_formats.install(config.index_format)


def _leave_to_stock(config: DSAConfig, reason: str) -> None:
    if config.enabled:
        takeover = Takeover.nothing(reason)
        takeover.require(config)
        takeover.announce()
