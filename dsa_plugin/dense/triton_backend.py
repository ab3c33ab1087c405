"""Dense MLA on the portable sparse kernels. Each query token is a row of its own, and all rows split alike."""

import torch

from dsa_plugin.attention.triton_backend import attend
from dsa_plugin.dense.interface import DenseProblem
from dsa_plugin.lengths import as_matrix
from dsa_plugin.triton_common import launch

NAME = "triton"


def refusal(problem: DenseProblem) -> str | None:
    return launch.refusal(problem.device)


def run(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    rows = q.flatten(0, 1)
    attend(rows, rows, kv_cache, block_table, as_matrix(context_lens), softmax_scale, out.flatten(0, 1), use_pdl)
