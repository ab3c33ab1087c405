"""`dsa-plugin doctor`."""

import os
import shutil
import time
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from dsa_plugin.backends import capability, objection, sm_count
from dsa_plugin.config import DSAConfig
from dsa_plugin.cute.cache import cache_dir
from dsa_plugin.plan import Faults, ModelShape, Plan, make_plan, stages
from dsa_plugin.self_check import checked_plan
from dsa_plugin.versions import installed_versions


def _gpu(device: torch.device) -> str:
    if (found := capability(device)) is None:
        return "no NVIDIA GPU that torch can use"
    return f"{torch.cuda.get_device_name(device)}, compute capability {found[0]}.{found[1]}, {sm_count(device)} SMs"


def _cache(plan: Plan) -> str:
    folder, kernels = cache_dir(), plan.kernels()
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    access = "writable" if nearest.is_dir() and os.access(nearest, os.W_OK) else "not writable"
    linker = "" if shutil.which("cc") else "; no `cc` to link new kernels with"
    whole = sum(kernel.is_cached for kernel in kernels)
    return f"{folder} ({access}) has {whole} of the {len(kernels)} kernels that this model needs{linker}"


def _choices(config: DSAConfig, plan: Plan, device: torch.device, faults: Faults) -> Iterator[str]:
    for name, stage in stages(config, plan.shape, device).items():
        chosen = plan.backends[name]
        yield f"{name}: {chosen}, {'the reference' if chosen == 'torch' else 'which passed its self-check'}"
        otherwise = "comes later in the order" if stage.requested == "auto" else "was not the one named"
        for backend in stage.backends:
            if chosen != backend.NAME:
                yield f"  {backend.NAME} {objection(backend, stage.problem, faults.get(name)) or otherwise}"


def doctor(
    index_heads: Annotated[int, typer.Option(min=1, help="Heads of the indexer.")] = 64,
    heads: Annotated[int, typer.Option(min=1, help="Attention heads on a rank.")] = 16,
    kv_format: Annotated[str, typer.Option(help="Of the MLA cache: fp8 or bf16.")] = "fp8",
    next_n: Annotated[int, typer.Option(help="Query tokens a request.")] = 4,
) -> None:
    """Show the machine, each stage's backend and its self-check, under the DSA_PLUGIN_* variables. Fails on a fault."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    typer.echo(f"GPU: {_gpu(device)}")
    typer.echo(f"versions: {', '.join(f'{name} {version}' for name, version in installed_versions().items())}")
    try:
        config = DSAConfig.from_env()
        shape = ModelShape(index_heads, heads, kv_format=kv_format, next_ns=(next_n,), prefill=True)
        typer.echo(f"kernel cache: {_cache(make_plan(config, shape, device))}")
        began = time.perf_counter()
        plan, faults = checked_plan(config, shape, device)
    except (ValueError, RuntimeError, OSError) as error:
        raise SystemExit(f"fault: {error}") from error
    typer.echo("\n".join(_choices(config, plan, device, faults)))
    typer.echo(f"Loading and checking took {time.perf_counter() - began:.1f} s.")
    if faults:
        raise SystemExit(f"fault: a self-check failed for {', '.join(faults)}")
