"""A second SGLang plugin, for the soaked server only. At each flush, the scheduler writes down what it holds.

It notes the kernels that this process asks for. The caches on disk would not show one that an earlier run compiled,
and would show those of other servers.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import triton

FILE_VARIABLE = "SOAK_PROBE_FILE"
_cute_kernels: set[str] = set()


def variables(file: Path) -> dict[str, str]:
    """With these, SGLang loads this plugin, which writes to `file`."""
    here = Path(__file__).parent
    folders = [str(here / "entry_point"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders)), FILE_VARIABLE: str(file)}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.flush_cache", _write, HookType.BEFORE)
    HookRegistry.register("dsa_plugin.cute.cache.Kernel.ensure", _note_cute_kernel, HookType.BEFORE)


def _note_cute_kernel(kernel: Any) -> None:
    _cute_kernels.add(f"CuTe {kernel.name}")


def triton_kernels() -> set[str]:
    """Triton's compile hooks would not do: with one set, it fails on any kernel whose constants are not JSON."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("dsa_plugin.")]
    return {
        f"Triton {function.__name__} {variant}"
        for module in modules
        for function in vars(module).values()
        if isinstance(function, triton.JITFunction)
        for variants, *_ in function.device_caches.values()
        for variant in variants
    }


def _write(*_args: Any, **_kwargs: Any) -> None:
    state = {"gpu_bytes": torch.cuda.memory_allocated(), "kernels": sorted(_cute_kernels | triton_kernels())}
    Path(os.environ[FILE_VARIABLE]).write_text(json.dumps(state))
