"""The on-disk cache of compiled kernels. Loading from it does not import the compiler."""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import torch

from dsa_plugin.config import CACHE_DIR_VARIABLE

logger = logging.getLogger(__name__)

ARCH = "sm_90a"
ENTRY_POINT = "launch"
_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size
# The other kernels' folders that a folder imports from.
_BUILT_ON = {"selection/hopper": ("logits/hopper", "topk/hopper")}


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dsa-plugin")
    return Path(os.environ.get(CACHE_DIR_VARIABLE) or default).expanduser()


@functools.cache
def _fingerprint(folder: str) -> str:
    """Covers all the source that a kernel in `folder` can be traced through, and the ABI that it is called by."""
    abi = importlib.import_module("tvm_ffi").__version__.split(".")[:2]
    digest = hashlib.sha256(repr(abi).encode())
    for pattern in (
        *(f"{own}/*.py" for own in (folder, *_BUILT_ON.get(folder, ()))),
        "cute/*.py",
        "formats/*.py",
        "checks.py",
    ):
        for source in sorted(_PACKAGE.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _load_runtime() -> None:
    """Kernels call CUDA through the DSL's runtime library, which the compiler loads too if it has run here."""
    if hasattr(ctypes.CDLL(None), "CuteDSLRT_TVMFFISetRaisedCudaError"):
        return
    spec = importlib.util.find_spec("nvidia_cutlass_dsl")
    if spec is None or not spec.submodule_search_locations:
        raise RuntimeError("the cute_dsl backend needs the nvidia-cutlass-dsl package")
    flavour = f"cu{(torch.version.cuda or '13').split('.')[0]}"
    library = Path(next(iter(spec.submodule_search_locations)), flavour, "lib", "libcute_dsl_runtime.so")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _is_whole(path: Path) -> bool:
    """A file ends with the digest of the rest: the dynamic loader would crash on a truncated one."""
    content = path.read_bytes() if path.is_file() else b""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


class Kernel:
    """One variant: the module below `dsa_plugin` whose `build` makes it, and the arguments of `build`."""

    def __init__(self, module: str, *parameters: int | str) -> None:
        self.module, self.parameters = module, parameters
        self.name = "-".join(map(str, (module, *parameters, ARCH)))

    @property
    def path(self) -> Path:
        folder = self.module.rpartition(".")[0].replace(".", "/")
        return cache_dir() / f"{self.name}-{_fingerprint(folder)}.so"

    @property
    def is_cached(self) -> bool:
        return _is_whole(self.path)

    def ensure(self) -> bool:
        """Compile into the cache unless a whole file is there. Returns whether this process compiled it."""
        path = self.path
        if _is_whole(path):
            return False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if _is_whole(path):
                    return False
                self._compile(path)
        except OSError as error:
            raise RuntimeError(
                f"{self.name} is not in the kernel cache and cannot be built there: {error}. "
                f"Fill the cache with `dsa-plugin compile`, or set {CACHE_DIR_VARIABLE} to a writable folder."
            ) from error
        return True

    def _compile(self, path: Path) -> None:
        logger.info("compiling %s", self.name)
        compiler = importlib.import_module("dsa_plugin.cute.compiler")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".building-") as scratch:
            library = compiler.build_library(self, Path(scratch))
            content = library.read_bytes()
            library.write_bytes(content + hashlib.sha256(content).digest())
            library.replace(path)

    @functools.cached_property
    def launch(self) -> Callable[..., None]:
        self.ensure()
        _load_runtime()
        return importlib.import_module("tvm_ffi").load_module(str(self.path))[ENTRY_POINT]


def load_all(kernels: Iterable[Kernel]) -> None:
    """Ranks start together. Each begins at another kernel, so that they share the compiling and do not queue for it."""
    kernels = list(kernels)
    start = os.getpid() % max(1, len(kernels))
    for kernel in kernels[start:] + kernels[:start]:
        _ = kernel.launch
