"""The memory and kernels of an idle server, and what must not change in them."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import NamedTuple

from e2e.server import Server

GPU = "GPU tensors"
_MIB = 2**20


class Allowance(NamedTuple):
    """A leak grows all the time. A library that loads a kernel or a workspace on first use grows once."""

    every_stretch_mib: float
    total_mib: float


_GPU_ALLOWANCE, _HOST_ALLOWANCE = Allowance(1, 128), Allowance(16, 512)


class Reading(NamedTuple):
    memory_mib: dict[str, float]  # For `GPU`, and for each process.
    kernels: set[str]


def read(server: Server, probe_file: Path, timeout: float) -> Reading:
    """Waits until the server is idle and empties its prefix cache, so that all readings are of the same state."""
    import psutil  # SGLang's dependency: without SGLang, the command must get as far as saying so.

    probe_file.unlink(missing_ok=True)
    server.post(f"/flush_cache?timeout={timeout}")
    if not probe_file.exists():
        raise RuntimeError(f"SGLang did not load the soak_probe plugin: see {server.log}")
    state = json.loads(probe_file.read_bytes())
    memory = {GPU: state["gpu_bytes"] / _MIB}
    launcher = psutil.Process(server.process.pid)
    for process in [launcher, *launcher.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # A compiler, say.
            usage = process.memory_info()
            memory[f"host memory of {process.name()} ({process.pid})"] = (usage.rss - usage.shared) / _MIB
    return Reading(memory, set(state["kernels"]))


def memory_series(readings: list[Reading]) -> dict[str, list[float]]:
    lasting = (name for name in readings[0].memory_mib if all(name in reading.memory_mib for reading in readings))
    return {name: [reading.memory_mib[name] for reading in readings] for name in lasting}


def growth_faults(series: dict[str, list[float]]) -> list[str]:
    faults = []
    for name, sizes in series.items():
        allowance = _GPU_ALLOWANCE if name == GPU else _HOST_ALLOWANCE
        steps = [later - earlier for earlier, later in itertools.pairwise(sizes)]
        if min(steps) > allowance.every_stretch_mib or sum(steps) > allowance.total_mib:
            faults.append(f"memory growth: {name} grew by {sum(steps):.0f} MiB after warm-up")
    return faults


def compile_faults(at_start: Reading, at_end: Reading) -> list[str]:
    if not at_start.kernels:
        return ["the probe saw none of the plugin's kernels load, so it could not see a compile"]
    return [f"compile while serving: {kernel}" for kernel in sorted(at_end.kernels - at_start.kernels)]
