"""Inputs for the prologue's two ops, laid out as a model leaves them."""

import torch

POSITIONS = 5000


def index_inputs(rows, heads, device):
    """`prepare_index`'s first five arguments. Each vector has a magnitude of its own, on both sides of the floor."""
    angles = torch.arange(POSITIONS, device=device)[:, None] * 1e4 ** -torch.linspace(0, 1, 32, device=device)
    return {
        "q": _vectors(rows, heads, device),
        "keys": _vectors(rows, 1, device).flatten(1),
        "gates": torch.randn(rows, heads, device=device),
        "positions": torch.randint(POSITIONS, (rows,), device=device),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1),
    }


def kv_inputs(rows, device):
    """The latent and RoPE parts, as columns of wider tensors."""
    wide = _vectors(rows, 6, device).flatten(1)
    return wide[:, 128:640], wide[:, -64:]


def poisoned(cache):
    return cache.fill_(0xA5)


def same_bytes(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def _vectors(rows, count, device):
    magnitudes = 2 ** torch.empty(rows, count, 1, device=device).uniform_(-18, 10)
    return (magnitudes * torch.randn(rows, count, 128, device=device)).bfloat16()
