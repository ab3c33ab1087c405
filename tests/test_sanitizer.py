"""The kernels under compute-sanitizer, with every tensor in an allocation of its exact size."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from inputs import SCALE, indexer, ints, kv_cache
from test_dense import dense
from test_ragged import Prefill
from test_windowed import random_windows

import dsa_plugin


def exercise_every_path():
    for lengths, next_n, heads, page_size in [
        *(([64], n, 32, 64) for n in (1, 2, 3)),
        ([0] * 33, 1, 32, 64),
        ([0, 2050, -1, 12_001], 4, 64, 64),
        ([700, 65], 7, 64, 64),
        ([32, 96], 1, 16, 32),
        ([129], 2, 64, 128),
    ]:
        for index_format in ("fp8", "mxfp4"):
            inputs = indexer(lengths, "cuda", next_n, heads, page_size, index_format=index_format)
            dsa_plugin.select_tokens(*inputs, 2048, index_format=index_format)
    for lengths, next_n in [([16_385, 64, 0], 1), ([40_003] * 67, 1), ([700], 4)]:
        dsa_plugin.select_tokens(*indexer(lengths, "cuda", next_n, index_format="split8"), 2048, index_format="split8")
    Prefill([9000, 0, 55], [11, 1, 17], "cuda").select(2048)
    Prefill([70], [3], "cuda").select()
    dsa_plugin.fp8_mqa_logits(*random_windows(1000, 24, 128, "cuda"))
    for rows, width in [(1, 2049), (3, 30_001), (67, 40_003)]:
        for scores in (torch.randn(rows, width, device="cuda"), torch.randn(rows, width, device="cuda").round()):
            dsa_plugin.topk(scores, ints([width] * rows, "cuda"), 2048, starts=ints([1] * rows, "cuda"))
    for kv_format in ("fp8", "bf16"):
        cache = kv_cache(100, kv_format, "cuda")
        for rows, heads, k in [(1, 4, 2048), (3, 12, 65), (20, 100, 300), (133, 100, 70), (133, 8, 1), (400, 12, 130)]:
            indices = torch.randint(-20, 110, (rows, k), dtype=torch.int32, device="cuda")
            dsa_plugin.sparse_mla(torch.randn(rows, heads, 576, device="cuda").bfloat16(), cache, indices, SCALE)
    for kv_format in ("fp8", "fp16"):
        for lengths, next_n, heads in [([1], 1, 4), ([0, 9001, 64], 3, 30), ([70] * 133, 2, 8)]:
            dense(lengths, "cuda", kv_format, next_n, heads, spare_pages=0).attend("cute_dsl")
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", "--kernel-name=kns=dsa_"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run([*command, sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


if __name__ == "__main__":
    exercise_every_path()
