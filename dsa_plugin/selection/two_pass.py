"""Selection on `split8` keys in two passes, in plain torch.

A scan scores a row from the high plane alone. Tokens within a margin of its cutoff are scored again from both planes,
and the best of those are picked. The margin follows the scan's error, so a crowded cutoff gets more candidates.
"""

from collections.abc import Callable

import torch

from dsa_plugin.formats import split8
from dsa_plugin.formats.index_cache import index_planes
from dsa_plugin.lengths import row_lengths
from dsa_plugin.logits.interface import PagedInputs
from dsa_plugin.topk import op as topk_op


def margins(q: torch.Tensor, weights: torch.Tensor, key_scales: torch.Tensor) -> torch.Tensor:
    """For queries `[R, H, dim]`, and the scales `[R, k]` of their scans' picks.

    All heads see the same error of a key, so those of one sign add up as vectors. Heads of opposite signs need not be
    active together, and are not trusted to cancel.
    """
    sums = torch.stack([weights.clamp(min=0), weights.clamp(max=0)], dim=1) @ q.float()
    # The bits of a float are almost its logarithm, and integers add up alike in any order.
    logarithms = key_scales.view(torch.int32) >> split8.SCALE_SUM_SHIFT
    typical = (logarithms.sum(1) // key_scales.shape[1]).int() << split8.SCALE_SUM_SHIFT
    return split8.MARGIN * sums.flatten(1).norm(dim=1) * typical.view(torch.float32)


def floors(best: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, key_scales: torch.Tensor) -> torch.Tensor:
    """The least scan score of a candidate, `[R, 1]`. `best` has the scores of the scans' picks."""
    return (best.amin(1) - margins(q, weights, key_scales))[:, None]


def candidate_logits(score: Callable[[PagedInputs], torch.Tensor], inputs: PagedInputs, k: int) -> torch.Tensor:
    """Of one query a request, with NaN for the tokens that the scan rules out. `score` reads both planes."""
    logits, table = score(inputs), inputs.block_table
    if logits.shape[1] <= split8.ONE_PASS_LENGTH:
        return logits
    lengths = row_lengths(inputs.context_lens, 1).flatten().clamp(max=logits.shape[1])
    pages = inputs.kv_cache[table.flatten().clamp(0, len(inputs.kv_cache) - 1)]
    _, scales, low = index_planes(pages, "split8")
    low.fill_(split8.UNREAD_PLANE)
    in_order = torch.arange(len(pages), dtype=torch.int32, device=table.device).view_as(table)
    scanned = score(inputs._replace(kv_cache=pages, block_table=in_order))
    picks = topk_op.topk(scanned, lengths, k, backend="torch").clamp(min=0).long()
    key_scales = scales.reshape(len(table), -1).view(torch.float32).gather(1, picks)
    ruled_out = scanned < floors(scanned.gather(1, picks), inputs.q[:, 0], inputs.weights, key_scales)
    return logits.masked_fill(ruled_out & (lengths > split8.ONE_PASS_LENGTH)[:, None], torch.nan)
