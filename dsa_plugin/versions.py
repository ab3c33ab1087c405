"""The versions that a report of speed or of a fault should name."""

import importlib.metadata

import torch

_PACKAGES = (
    "dsa-plugin",
    "triton",
    "nvidia-cutlass-dsl",
    "apache-tvm-ffi",
    "sglang",
    "sglang-kernel",
    "sgl-deep-gemm",
    "sgl-flash-mla",
    "flashinfer-python",
)


def installed_versions() -> dict[str, str]:
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return {"torch": torch.__version__} | {name: installed[name] for name in _PACKAGES if name in installed}
