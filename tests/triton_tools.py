"""Triton without a GPU: its interpreter, made to round and to fault like one, and its compiler."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from cpu_kernels import forget_plans

from dsa_plugin.triton_common import launch

# Triton reads this when it is imported, so the interpreter's cases run in a process of their own.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_BITS = {4: torch.uint32, 2: torch.uint16, 1: torch.uint8}


def run_interpreted(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def pose_as(monkeypatch):
    """Makes the `triton` backends take the CPU for a GPU of an architecture, such as 89."""

    def pose(architecture, sms=2):
        monkeypatch.setattr(launch, "gpu_refusal", lambda *_: None)
        monkeypatch.setattr(launch, "gpu_of", lambda _: launch.Gpu(divmod(architecture, 10), sms))
        monkeypatch.setattr(launch, "programs_per_sm", lambda *_: 2)
        forget_plans()

    yield pose
    forget_plans()


def interpret_like_a_gpu(monkeypatch):
    from triton.runtime import interpreter

    keep_comparisons_boolean(monkeypatch)
    _round_like_a_gpu(monkeypatch, interpreter)
    _check_addresses(monkeypatch, interpreter)


def keep_comparisons_boolean(monkeypatch):
    """The interpreter gives a comparison its operands' type, and then refuses a broadcast one as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary_op = InterpreterBuilder.binary_op

    def typed(*arguments):
        result = binary_op(*arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", typed)


def _round_like_a_gpu(monkeypatch, interpreter):
    """The interpreter does not convert to the nearest even, rounds a multiply-add twice, clamps NaN to NaN, and
    multiplies bf16 values as if their bits were integers. It runs no assembly, of which the kernels have one line."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder

    def decode(data, dtype):
        return torch.tensor(data).view(_FLOATS[dtype.scalar.name]).double()

    def encode(values, dtype):
        rounded = values.to(_FLOATS[dtype.scalar.name])
        return rounded.view(_BITS[rounded.itemsize]).numpy().view(interpreter._get_np_dtype(dtype.scalar))

    def rounded_once(operation, operands):
        """The result has the last operand's type."""

        def create(_builder, *handles):
            result = operation(*(decode(handle.data, handle.dtype) for handle in handles[:operands]))
            dtype = handles[operands - 1].dtype.scalar
            return interpreter.TensorHandle(encode(result, dtype), dtype)

        return create

    def bf16(_builder, value):
        return interpreter.TensorHandle(encode(torch.tensor([value]), tl.bfloat16), tl.bfloat16)

    def widen_pairs(_builder, assembly, _constraints, operands, *_):
        assert "cvt.rn.f16x2.e4m3x2" in assembly
        codes = [(operands[0].data >> shift).astype(numpy.uint8) for shift in (0, 8)]
        halves = [
            interpreter.TensorHandle(encode(decode(half, tl.float8e4nv), tl.float16), tl.float16) for half in codes
        ]
        return SimpleNamespace(get_result=halves.__getitem__)

    def dot(self, first, *rest):
        return (integer_dot if first.dtype.scalar.is_int() else float_dot)(self, first, *rest)

    integer_dot, float_dot = builder.create_dot, rounded_once(lambda x, y, z: x @ y + z, 3)
    monkeypatch.setattr(builder, "create_inline_asm", widen_pairs)
    monkeypatch.setattr(interpreter, "_convert_float", lambda data, old, new, _: encode(decode(data, old), new))
    monkeypatch.setattr(builder, "get_bf16", bf16, raising=False)
    monkeypatch.setattr(builder, "create_fmul", rounded_once(torch.mul, 2))
    monkeypatch.setattr(builder, "create_fma", rounded_once(lambda x, y, z: x * y + z, 3))
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "create_clampf", rounded_once(lambda x, low, high: x.fmin(high).fmax(low), 3))


def _check_addresses(monkeypatch, interpreter):
    """Every access must be aligned, and inside the storage of one of the launch's tensors."""
    builder, run, spans = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run, []

    def run_with_spans(kernel, *arguments, **options):
        storages = [value.untyped_storage() for value in (*arguments, *options.values()) if torch.is_tensor(value)]
        spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return run(kernel, *arguments, **options)

    def checked(access, mask_place):
        def create(self, pointers, *rest):
            addresses = pointers.data[rest[mask_place].data.astype(bool)]
            size = pointers.get_element_ty().primitive_bitwidth // 8
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max()) + size
                assert any(first <= low and high <= end for first, end in spans), "access outside the arguments"
                assert not numpy.any(addresses % size), "misaligned access"
            return access(self, pointers, *rest)

        return create

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_with_spans)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def compile_instead_of_launching(monkeypatch, architecture):
    """Returns a list, to which each launch adds the kernel that a GPU of this architecture would have run."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    # Triton keeps its kernels by device, so each architecture is one.
    stand_in = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    kernels = []

    def launcher(kernel, grid):
        return lambda *arguments, **options: kernels.append(kernel.run(*arguments, grid=grid, warmup=True, **options))

    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(JITFunction, "__getitem__", launcher)
    return kernels


def spilled_bytes(kernel, folder):
    """A thread's."""
    from triton import knobs

    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def repeated_shared_stores(kernel):
    """The values that a `for` loop stores to shared memory in every pass, though they were made before it."""
    loop_indents, depth_made_at, repeated = [], {}, []
    for line in kernel.asm["ttgir"].splitlines():
        indent = len(line) - len(line.lstrip())
        loop_indents = [outer for outer in loop_indents if outer < indent]
        depth = len(loop_indents)
        if made := re.match(r" *(%\w+) = ", line):
            depth_made_at[made[1]] = depth
        if (stored := re.search(r"ttg\.local_alloc (%\w+)", line)) and depth_made_at.get(stored[1], depth) < depth:
            repeated.append(stored[1])
        if "scf.for" in line:
            loop_indents.append(indent)
    return repeated
