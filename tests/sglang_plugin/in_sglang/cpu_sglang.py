"""Importing this makes SGLang importable on a CPU, where it believes it has an H100, and loads its plugins."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch

# Last, so that the environment's own packages win.
sys.path += [str(Path(sys.prefix, "sglang-versions", folder)) for folder in ("imports", "imports-no-deps")]
os.environ.update(TRITON_INTERPRET="1", SGLANG_OPT_USE_TOPK_V2="0", HF_HUB_OFFLINE="1")
torch.cuda.get_device_capability = lambda *_: (9, 0)

from sglang.kernels.ops.attention import pad  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402

# This kernel runs in Triton's interpreter, but its wrapper asserts that it was given CUDA tensors.
pad.seqlens_expand_triton = mock.patch.object(torch.Tensor, "is_cuda", True)(pad.seqlens_expand_triton)
load_plugins()
