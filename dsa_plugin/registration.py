"""Registers the custom ops, which CUDA graphs and `torch.compile` see as opaque calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_library = torch.library.Library("dsa_plugin", "DEF")


def custom_op(fake: Callable[..., torch.Tensor] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An op either returns what `fake` describes, or has no fake and fills its `out` argument.

    `torch.library.custom_op` would add Python autograd layers that cost more than these kernels take.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        _library.define(name + torch.library.infer_schema(function, mutates_args=() if fake else ("out",)))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"dsa_plugin::{name}", fake or (lambda *_: None), lib=_library)
        op = getattr(torch.ops.dsa_plugin, name).default

        def call(*arguments: Any) -> Any:
            # The dispatcher takes longer than a small kernel, and only a tracer needs the call to pass through it.
            traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
            return (op if traced else function)(*arguments)

        return call

    return register
