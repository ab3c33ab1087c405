"""Top-k by a stable sort, on any device. Its time follows the logits' width."""

import torch

from dsa_plugin.lengths import row_lengths
from dsa_plugin.topk.interface import TopkProblem

NAME = "torch"
_NAN_KEY = -(2**31) + 1


def refusal(problem: TopkProblem) -> str | None:
    return None


def _keys(logits: torch.Tensor) -> torch.Tensor:
    """Integers in the scores' order, with -0 equal to +0 and NaN below -inf."""
    bits = logits.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    return torch.where(bits < 0, -magnitude, magnitude).masked_fill(logits.isnan(), _NAN_KEY)


def run(
    logits: torch.Tensor,
    context_lens: torch.Tensor,
    next_n: int,
    starts: torch.Tensor | None,
    block_table: torch.Tensor | None,
    page_size: int,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    use_pdl: bool,
    follows_logits: bool = False,
) -> None:
    width, k = logits.shape[1], out.shape[1]
    lengths = row_lengths(context_lens, next_n).reshape(-1, 1)
    if block_table is not None:
        lengths = lengths.clamp(max=block_table.shape[1] * page_size)
    first = 0 if starts is None else starts.clamp(min=0).unsqueeze(1)
    positions = (torch.arange(width, device=logits.device) - first).expand_as(logits)
    outside = (positions < 0) | (positions >= lengths)
    best = _keys(logits).masked_fill(outside, _NAN_KEY - 1).sort(descending=True, stable=True).indices[:, :k]
    picks = positions.masked_fill(outside, width).gather(1, best).sort().values
    missing = picks == width
    if block_table is not None:
        pages = (picks // page_size).masked_fill(missing, 0).view(len(block_table), -1)
        picks = block_table.gather(1, pages).view_as(picks) * page_size + picks % page_size
    if offsets is not None:
        picks = picks + offsets.unsqueeze(1)
    out.fill_(-1)
    out[:, : picks.shape[1]] = picks.masked_fill(missing, -1)
