import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch

from dsa_plugin.attention import cute_dsl as attention
from dsa_plugin.cute import cache
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.dense import cute_dsl as dense
from dsa_plugin.logits import cute_dsl as logits
from dsa_plugin.selection import cute_dsl as selection
from dsa_plugin.topk import cute_dsl as topk

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the CuTe DSL compiler")

SMALL = ("attention.hopper.merge", 1)
LOAD = f"from dsa_plugin.cute.cache import Kernel; k = Kernel{SMALL}; compiled = k.ensure(); k.launch"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = "fp8", "fp8", "paged"
# Every pair of values of two logits parameters occurs, and every variant of top-k and sparse attention.
COVER = [
    *(
        logits.kernel(heads, next_n, logits.PAGE_SIZES[(i + next_n) % 3], DTYPES[(i + next_n // 3) % 3], *PLAIN)
        for i, heads in enumerate(logits.HEADS)
        for next_n in range(1, 9)
    ),
    # With MXFP4 keys: each number of scorers, and the largest variant. The simulator's tests compile more.
    *(
        logits.kernel(heads, next_n, 64, torch.float32, "mxfp4", query_format, "paged")
        for heads, next_n, query_format in ((16, 2, "mxfp4"), (32, 3, "fp8"), (64, 8, "mxfp4"))
    ),
    # With split8 keys, the largest variants. Again the simulator's tests compile more.
    logits.kernel(64, 8, 64, torch.float32, "split8", "fp8", "ragged"),
    *selection.two_pass_kernels(64, 128),
    *(
        topk.kernel(paged, starts, not paged and shifted, False)
        for paged, shifted in ((True, False), (False, False), (False, True))
        for starts in (False, True)
    ),
    *dict.fromkeys(attention.kernels("fp8", 8) + attention.kernels("fp8", 128) + attention.kernels("bf16", 128)),
    # The largest dense variants. The simulator's tests compile the merges, and smaller ones.
    *(dense.kernels(kv_format, 128, 64)[1] for kv_format in ("fp8", "fp16")),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_PLUGIN_CACHE_DIR", str(tmp_path))
    return tmp_path


def python(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kernel", COVER, ids=lambda kernel: kernel.name)
def test_compiles_without_a_gpu(kernel):
    assert kernel.ensure()
    assert not kernel.ensure()


def test_eight_processes_compile_once_and_all_load(folder):
    ranks = [python(f"{LOAD}; import sys; print(compiled, 'cutlass' in sys.modules)") for _ in range(8)]
    assert sorted(rank.communicate()[0].strip() for rank in ranks) == ["False False"] * 7 + ["True True"]
    assert [path for path in folder.iterdir() if path.suffix != ".lock"] == [Kernel(*SMALL).path]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1], lambda b: b"", lambda b: b"\0" + b[1:]]
)
def test_a_damaged_file_is_rebuilt(damage):
    kernel = Kernel(*SMALL)
    kernel.ensure()
    kernel.path.write_bytes(damage(kernel.path.read_bytes()))
    assert kernel.ensure()
    assert callable(kernel.launch)


def test_loading_writes_nothing(folder):
    Kernel(*SMALL).ensure()
    for lock in folder.glob("*.lock"):
        lock.unlink()
    os.utime(folder, ns=(0, 0))
    assert callable(Kernel(*SMALL).launch)
    assert folder.stat().st_mtime_ns == 0


def test_an_unwritable_cache_says_what_to_do(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("DSA_PLUGIN_CACHE_DIR", str(folder / "file" / "cache"))
    with pytest.raises(RuntimeError, match="Fill the cache with `dsa-plugin compile`"):
        Kernel(*SMALL).ensure()


def test_the_key_follows_the_source(folder, monkeypatch):
    source = folder / "topk" / "hopper" / "kernel.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "_PACKAGE", folder)
    keys = []
    for text in ("a = 1", "a = 2", "a = 1"):
        source.write_text(text)
        keys.append(cache._fingerprint.__wrapped__("topk/hopper"))
    assert keys[0] == keys[2] != keys[1]


def test_the_key_covers_the_other_kernels_that_one_is_built_on():
    for source in cache._PACKAGE.glob("*/hopper/*.py"):
        own = f"{source.parents[1].name}/hopper"
        imported = {f"{stage}/hopper" for stage in re.findall(r"from dsa_plugin\.(\w+)\.hopper", source.read_text())}
        assert imported <= {own, *cache._BUILT_ON.get(own, ())}, source
