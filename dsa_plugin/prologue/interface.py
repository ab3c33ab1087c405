"""What a prologue backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend

INDEX_ROPE_DIM = 64
WRITTEN_FORMATS = ("fp8", "split8")


class PrologueProblem(NamedTuple):
    device: torch.device


class IndexInputs(NamedTuple):
    q: torch.Tensor
    keys: torch.Tensor
    gates: torch.Tensor
    positions: torch.Tensor
    cos_sin: torch.Tensor
    slots: torch.Tensor


class PrologueBackend(Backend, Protocol):
    def prepare_index(
        self,
        inputs: IndexInputs,
        interleaved: bool,
        index_format: str,
        q_codes: torch.Tensor,
        weights: torch.Tensor,
        kv_cache: torch.Tensor,
        use_pdl: bool,
    ) -> None: ...

    def store_index_keys(
        self, kv_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, index_format: str, use_pdl: bool
    ) -> None: ...

    def store_fp8_kv(
        self,
        kv_cache: torch.Tensor,
        slots: torch.Tensor,
        latent: torch.Tensor,
        rope: torch.Tensor,
        reserved_slots: int,
        use_pdl: bool,
    ) -> None: ...
