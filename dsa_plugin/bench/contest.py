"""One job, timed on our kernel and on its peers."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from dsa_plugin.bench.timing import Item, graph_microseconds

OURS = "ours"
# Far above any rounding, far below the error of wrong picks: no time is reported for a kernel that is off by more.
_MAX_ERROR = 0.02
# These jobs reach the GPU's power limit, and the lowered clock would slow whichever is timed next.
_REST_SECONDS = 0.2


def require_close(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    error = (actual.double().reshape(expected.shape) - expected).norm() / expected.double().norm()
    if not error < _MAX_ERROR:
        raise RuntimeError(f"{name} differs from the reference by {error:.2g}")


def require_picks(name: str, picks: torch.Tensor, expected: torch.Tensor) -> None:
    """Rounding moves a few across the cutoff."""
    if (kept := torch.isin(expected[expected >= 0], picks).float().mean()) < 0.98:
        raise RuntimeError(f"{name} has only {kept:.0%} of the reference's picks")


@dataclass
class Contest:
    name: str
    floor_us: float
    times_us: dict[str, float] = field(default_factory=dict)
    missing_peers: dict[str, str] = field(default_factory=dict)

    def time(self, name: str, call: Callable[[Item], object], items: Sequence[Item]) -> None:
        torch.cuda.synchronize()
        time.sleep(_REST_SECONDS)
        self.times_us[name] = graph_microseconds(call, items)

    @contextmanager
    def peer(self, name: str) -> Iterator[str]:
        """Notes a peer that is not installed, and goes on."""
        try:
            yield name
        except ImportError as error:
            self.missing_peers[name] = str(error)
