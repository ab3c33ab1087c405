"""The two launches that make a selection."""

from typing import NamedTuple

import torch

from dsa_plugin.logits import cute_dsl
from dsa_plugin.logits.call import Scorer
from dsa_plugin.logits.interface import PagedInputs
from dsa_plugin.topk.interface import TopkBackend


class Selector(NamedTuple):
    score: Scorer
    topk: TopkBackend
    returns_slots: bool

    def __call__(
        self,
        inputs: PagedInputs,
        buffer: torch.Tensor | None,
        offsets: torch.Tensor | None,
        out: torch.Tensor,
        use_pdl: bool,
    ) -> None:
        page_size = self.score.problem.page_size
        capacity = inputs.block_table.shape[1] * page_size
        logits = self.score(inputs, buffer, capacity, torch.float32, use_pdl)
        if logits.shape[1] != capacity:
            logits = logits[:, :capacity]
        table, ours = inputs.block_table if self.returns_slots else None, self.score.backend is cute_dsl
        self.topk.run(
            logits, inputs.context_lens, inputs.q.shape[1], None, table, page_size, offsets, out, use_pdl, ours
        )
