"""Registers the custom ops, which CUDA graphs and `torch.compile` see as opaque calls."""

from collections.abc import Callable
from typing import Any

import torch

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
        return getattr(torch.ops.dsa_plugin, name).default

    return register
