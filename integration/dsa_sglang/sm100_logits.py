"""The `cute_dsl` logits backend on SM100: an adapter for the kernel that SGLang ships."""

import importlib
import importlib.util
import sys

import torch

from dsa_plugin.backends import NOT_RUN, choice_refusal, gpu_refusal, sm_count
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.logits.peers import bounded_table, request_lengths
from dsa_plugin.logits.schedule import BACKENDS

NAME = "cute_dsl"
_MODULE = "sglang.kernels.ops.attention.dsa.cutedsl_paged_mqa_logits"
# The kernel reads the table for whole tiles of keys, and its schedule counts splits of two tiles.
_TILE = 128
_SPLIT = 2 * _TILE


def install() -> None:
    """Take the Hopper kernel's place. Call it before anything chooses a logits backend."""
    BACKENDS[NAME] = sys.modules[__name__]


def refusal(problem: LogitsProblem) -> str | None:
    return (
        gpu_refusal(problem.device, "a GPU of compute capability 10.x", lambda found: found[0] == 10)
        or choice_refusal("heads", problem.heads, (16, 32, 64))
        or choice_refusal("page size", problem.page_size, (32, 64, 128))
        or choice_refusal("dimension", problem.dim, (INDEX_DIM,))
        or choice_refusal("index format", problem.index_format, ("fp8",))
        or (NOT_RUN if importlib.util.find_spec(_MODULE) else f"needs {_MODULE}: install sglang 0.5.23 or 1.0.x")
    )


def max_next_n(problem: LogitsProblem) -> int:
    """Four rows of 64 heads fill tensor memory. With fewer heads, more rows would spill their weights' registers."""
    return 4


def schedule_size(device: torch.device) -> int:
    return 2 * (sm_count(device) + 1)


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Each block's first (request, split), and then the end. A block stops only on meeting the next one's exactly."""
    splits = (request_lengths(context_lens, next_n).flatten() + (_SPLIT - 1)) // _SPLIT
    before = torch.nn.functional.pad(splits.cumsum(0), (1, 0))
    blocks = sm_count(out.device)
    firsts = torch.arange(blocks + 1, device=out.device) * before[-1] // blocks
    requests = torch.searchsorted(before[1:], firsts, right=True)
    out.copy_(torch.stack([requests, firsts - before[requests]], dim=1).flatten())


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    """The kernel is always a dependent launch."""
    q, _, kv_cache, weights, context_lens, block_table, _ = inputs
    assert schedule is not None
    lengths = request_lengths(context_lens, q.shape[1]).flatten()
    if missing := -block_table.shape[1] % (_TILE // problem.page_size):
        block_table = torch.nn.functional.pad(block_table, (0, missing))
    # Written last, since SGLang 0.5.23's kernel reads the lengths before it waits for the kernel ahead of it.
    table = bounded_table(block_table, kv_cache)
    # Left to choose its own subtiles, it would compile again as the batch grows.
    return importlib.import_module(_MODULE).CuteDSLPagedMQALogitsRunner.forward(
        q, kv_cache, weights, lengths, table, schedule.view(-1, 2), width, num_epi_subtiles=1, output_dtype=dtype
    )
