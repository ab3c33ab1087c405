"""The two launches that make a selection."""

from typing import NamedTuple

import torch

from dsa_plugin.logits import cute_dsl as cute_logits
from dsa_plugin.logits import reference as torch_logits
from dsa_plugin.logits.call import Scorer
from dsa_plugin.logits.interface import LogitsBackend, PagedInputs
from dsa_plugin.selection import cute_dsl, two_pass
from dsa_plugin.topk import cute_dsl as cute_topk
from dsa_plugin.topk.interface import TopkBackend


def has_own_kernels(logits: LogitsBackend, topk_name: str) -> bool:
    """Whether both stages are our Hopper kernels, which have variants for prefill and for two passes."""
    return logits is cute_logits and topk_name == cute_topk.NAME


class Selector(NamedTuple):
    """With `two_passes`, a backend that has them uses them. The others read both planes of every key."""

    score: Scorer
    topk: TopkBackend
    returns_slots: bool
    two_passes: bool

    def __call__(
        self,
        inputs: PagedInputs,
        buffer: torch.Tensor | None,
        offsets: torch.Tensor | None,
        out: torch.Tensor,
        use_pdl: bool,
    ) -> None:
        backend, page_size = self.score.backend, self.score.problem.page_size
        capacity = inputs.block_table.shape[1] * page_size
        if self.two_passes and has_own_kernels(backend, self.topk.NAME):
            cute_dsl.select_in_two_passes(self.score.problem, inputs, self.returns_slots, offsets, out, use_pdl)
            return

        def score(inputs: PagedInputs) -> torch.Tensor:
            logits = self.score(inputs, buffer, capacity, torch.float32, use_pdl)
            return logits if logits.shape[1] == capacity else logits[:, :capacity]

        if self.two_passes and backend is torch_logits:
            logits = two_pass.candidate_logits(score, inputs, out.shape[1])
        else:
            logits = score(inputs)
        table, ours = inputs.block_table if self.returns_slots else None, backend is cute_logits
        self.topk.run(
            logits, inputs.context_lens, inputs.q.shape[1], None, table, page_size, offsets, out, use_pdl, ours
        )
