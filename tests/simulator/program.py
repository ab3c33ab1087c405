"""Links a kernel's real host code and its translated PTX with the simulator, and calls the result."""

import ctypes
import functools
import importlib
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import tvm_ffi

from dsa_plugin.cute.cache import ENTRY_POINT, Kernel
from simulator.translate import KernelFault, translate

_SOURCES = Path(__file__).parent
_FRAME_BYTES = 80_000
# A fortified longjmp refuses to change stacks.
_CC = ["cc", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-DFRAME_BYTES={_FRAME_BYTES}"]
_DLPACK_CUDA, _DLPACK_DEVICE_OFFSET = 2, 8
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="simulator-")


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@functools.cache
def _machine_objects():
    folder = _new_folder()
    subprocess.run([*_CC, "-O3", "-march=native", "-c", *_SOURCES.glob("*.c")], cwd=folder, check=True)
    return list(folder.glob("*.o"))


@functools.cache
def _compile(module, parameters):
    """The host's object file and the PTX, from the library's own build."""
    compiler, folder = importlib.import_module("dsa_plugin.cute.compiler"), _new_folder()
    real_compile = compiler.cute.compile

    def keep_ptx(*arguments, options):
        return real_compile(*arguments, options=f"{options} --keep-ptx --dump-dir={folder}")

    with mock.patch.object(compiler.cute, "compile", keep_ptx):
        compiler.build_library(Kernel(module, *parameters), folder)
    (host,), (ptx,) = folder.glob("*.o"), folder.glob("*.ptx")
    return host, ptx.read_text()


def _labelled_as_cuda(tensor):
    """The host code checks the device along with shapes and strides."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET).value = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


class Program:
    def __init__(self, host, ptx):
        path = _new_folder() / "simulated.so"
        # Optimizing a function this long takes more time than it saves. -Bsymbolic keeps out the real CUDA runtime.
        flags = ["-O0", f"-I{_SOURCES}", "-shared", "-Wl,-Bsymbolic"]
        warnings = ["-Werror", "-Wno-overflow", f"-Wframe-larger-than={_FRAME_BYTES}"]
        command = [*_CC, *flags, *warnings, "-o", path, host, *_machine_objects(), "-xc", "-", "-lm"]
        subprocess.run(command, input=translate(ptx), text=True, check=True)
        self.launch, self.machine = tvm_ffi.load_module(str(path))[ENTRY_POINT], ctypes.CDLL(str(path))

    def run(self, arguments, seed):
        storages = [argument.untyped_storage() for argument in arguments if torch.is_tensor(argument)]
        bounds = [bound for storage in storages for bound in (storage.data_ptr(), storage.nbytes())]
        spans = (ctypes.c_uint64 * len(bounds))(*bounds)
        self.machine.prepare(spans, len(storages), seed)
        self.launch(*(_labelled_as_cuda(argument) if torch.is_tensor(argument) else argument for argument in arguments))
        if fault := ctypes.c_char_p.in_dll(self.machine, "fault").value:
            raise KernelFault(fault.decode())


_program = functools.cache(Program)


def load(kernel, edit_ptx):
    host, ptx = _compile(kernel.module, kernel.parameters)
    return _program(host, edit_ptx(ptx))
