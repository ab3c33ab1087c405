"""Shadow mode: how the plugin's picks and attention differ from stock's on the same inputs, layer by layer."""

import functools
import logging
from collections import defaultdict
from typing import NamedTuple

import torch

logger = logging.getLogger(__name__)

# A table follows this many forward passes, twice as many, and so on up to the period.
_FIRST_REPORT = 16
_REPORT_PERIOD = 1024
_HEADINGS = ("model", "phase", "layer", "selected", "overlap", "lowest", "attended", "error", "highest")


class Place(NamedTuple):
    model: str
    phase: str
    layer: int


def _missed_shares(ours: torch.Tensor, stocks: torch.Tensor) -> torch.Tensor:
    """For each row, the share of stock's picks that are not among ours."""
    ours = ours.sort().values
    nearest = torch.searchsorted(ours, stocks.contiguous()).clamp(max=ours.shape[1] - 1)
    return (ours.gather(1, nearest) != stocks).float().mean(1)


def _relative_errors(ours: torch.Tensor, stocks: torch.Tensor) -> torch.Tensor:
    ours, stocks = ours.flatten(1).float(), stocks.flatten(1).float()
    return (ours - stocks).norm(dim=1) / stocks.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)


class _Tally:
    """The count, sum and maximum of some rows' differences. They stay on the device, and a NaN stays in them."""

    def __init__(self) -> None:
        self._totals: torch.Tensor | None = None

    def add(self, differences: torch.Tensor, counted: torch.Tensor) -> None:
        differences = differences.double().where(counted, 0)
        rows, total, highest = differences.new_zeros(3) if self._totals is None else self._totals
        highest = torch.cat([differences, highest[None]]).max()
        self._totals = torch.stack([rows + counted.sum(), total + differences.sum(), highest])

    def cells(self, *, as_overlap: bool) -> list[str]:
        rows, total, highest = (0, 0, 0) if self._totals is None else self._totals.tolist()
        if not rows:
            return ["0", "-", "-"]
        return [f"{rows:.0f}", *(f"{1 - value if as_overlap else value:.4f}" for value in (total / rows, highest))]


class Report:
    """The target's and the draft's backends share one, so that a scheduler logs a single table."""

    def __init__(self) -> None:
        self._layers: dict[Place, tuple[_Tally, _Tally]] = defaultdict(lambda: (_Tally(), _Tally()))
        self._passes = 0

    def begin_pass(self) -> None:
        if self._passes >= _FIRST_REPORT and (self._passes.bit_count() == 1 or self._passes % _REPORT_PERIOD == 0):
            logger.info("dsa-plugin shadow, over %d forward passes:\n%s", self._passes, self.table())
        self._passes += 1

    def compare_picks(self, place: Place, ours: torch.Tensor, stocks: torch.Tensor) -> None:
        # A row with fewer than top-k tokens picks them all, which would flatter the overlap.
        self._layers[place][0].add(_missed_shares(ours, stocks), stocks[:, -1] >= 0)

    def compare_attention(self, place: Place, picks: torch.Tensor, ours: torch.Tensor, stocks: torch.Tensor) -> None:
        # Padded rows have no picks, or no row of them. Stock's output for those is undefined.
        errors = _relative_errors(ours[: len(picks)], stocks[: len(picks)])
        self._layers[place][1].add(errors, picks[:, 0] >= 0)

    def table(self) -> str:
        rows = [
            [*map(str, place), *picks.cells(as_overlap=True), *attention.cells(as_overlap=False)]
            for place, (picks, attention) in sorted(self._layers.items())
        ]
        return "\n".join(" ".join(cell.rjust(9) for cell in row) for row in [_HEADINGS, *rows])


@functools.cache
def report() -> Report:
    return Report()
