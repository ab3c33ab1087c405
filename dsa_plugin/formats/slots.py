"""Writing tokens to cache slots without reading the slots on the host."""

import torch


def scatter_tokens(pages: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor) -> None:
    """Write `tokens[i]` to slot `slots[i]` of `[pages, page_size, width]`, skipping negative slots."""
    if len(slots) == 0:
        return
    # A skipped token repeats the first real write. If there is none, slot 0 is rewritten with its own bytes.
    real = slots >= 0
    source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    target = slots[source].long().clamp(min=0)
    place = target // pages.shape[1], target % pages.shape[1]
    pages[place] = torch.where(real.any(), tokens[source], pages[place])
