"""Compiles a kernel from fake tensors, with no GPU, into a shared library."""

import importlib
import subprocess
from pathlib import Path

import cutlass
import cutlass.cute as cute

from dsa_plugin.cute.cache import ARCH, ENTRY_POINT, Kernel


def fake_tensor(dtype: type[cutlass.Numeric], *shape: int | None, dense_dims: int = 1, align: int = 4) -> cute.Tensor:
    """`None` is a size known only at launch. So are the 64-bit strides, except those of the last `dense_dims`."""
    strides: list[int | cute.SymInt] = [cute.sym_int64() for _ in shape]
    stride = 1
    for dim in range(len(shape) - 1, len(shape) - 1 - dense_dims, -1):
        strides[dim] = stride
        stride *= shape[dim] or 0
    sizes = tuple(size or cute.sym_int32() for size in shape)
    return cute.runtime.make_fake_tensor(dtype, sizes, tuple(strides), assumed_align=align)


def build_library(kernel: Kernel, folder: Path) -> Path:
    launcher, *arguments = importlib.import_module(f"dsa_plugin.{kernel.module}").build(*kernel.parameters)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    compiled = cute.compile(launcher, *arguments, stream, options=f"--enable-tvm-ffi --gpu-arch {ARCH}")
    code, library = folder / "kernel.o", folder / "kernel.so"
    compiled.export_to_c(str(code), function_name=ENTRY_POINT, export_only_tvm_ffi_symbols=True)
    subprocess.run(["cc", "-shared", "-o", library, code], check=True)
    return library
