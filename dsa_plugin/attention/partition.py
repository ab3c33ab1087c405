"""How our Hopper kernel divides rows, heads and picks among blocks, by a cost model fitted to an H100."""

import functools
import math
from typing import NamedTuple

from dsa_plugin.attention.hopper import BLOCK_HEADS, MAX_SPLITS, MERGE_TEAMS, PREFILL_ROWS, SPLITS_PER_THREAD, TILE
from dsa_plugin.formats.kv_cache import TOKEN_BYTES

# What a block takes for a tile when memory keeps up, by format and heads a block.
_TILE_US = {"fp8": {8: 1.03, 16: 1.32, 32: 1.5, 64: 2.09}, "bf16": {8: 1.48, 16: 1.5, 32: 1.91, 64: 1.8}}
_START_US = 2.3
_GATHER_BYTES_PER_US = 2.83e6
_MERGE_US = 2.25
_RECORDS_PER_US = 1400


class Launch(NamedTuple):
    """For `rows` rows, a block takes `block_heads` of a row's heads and one of `splits` runs of its picks."""

    rows: int
    block_heads: int
    splits: int
    paired: bool = False


def block_head_counts(heads: int) -> list[int]:
    return [size for size in BLOCK_HEADS if size == 8 or size < 2 * heads]


def sparse_head_counts(kv_format: str, heads: int) -> list[int]:
    """On 16-bit tokens a block of 64 is faster than one of 32, even when half of it is padding."""
    return block_head_counts(BLOCK_HEADS[-1] if kv_format == "bf16" and heads > 16 else heads)


def can_pair(kv_format: str, heads: int) -> bool:
    """Whether two blocks fit an SM. Each is slower, but together they hide each other's latencies."""
    return kv_format == "fp8" and heads <= 16


def merge_teams(splits: int) -> int:
    return MERGE_TEAMS[splits > SPLITS_PER_THREAD]


def merge_blocks_per_sm(blocks: int, sms: int) -> int:
    """Half as many again as an even spread needs, since some SMs are free before others."""
    return min(32, max(3, -(-3 * blocks // (2 * sms))))


@functools.lru_cache(maxsize=4096)
def partition(kv_format: str, rows: int, heads: int, k: int, sms: int) -> tuple[Launch, ...]:
    """The fastest launches, for consecutive rows. Those that would start a nearly empty wave get their own."""
    tiles, sizes = -(-k // TILE), sparse_head_counts(kv_format, heads)
    if rows >= PREFILL_ROWS and can_pair(kv_format, heads):
        return (Launch(rows, sizes[-1], 1, paired=True),)

    def blocks_per_row(launch: Launch) -> int:
        return -(-heads // launch.block_heads) * launch.splits

    def microseconds(launch: Launch) -> float:
        waves = -(-launch.rows * blocks_per_row(launch) // sms)
        math_us = waves * (_START_US + -(-tiles // launch.splits) * _TILE_US[kv_format][launch.block_heads])
        gather_us = _START_US + launch.rows * k * TOKEN_BYTES[kv_format] / _GATHER_BYTES_PER_US
        merge_us = _MERGE_US + launch.rows * heads * launch.splits / _RECORDS_PER_US
        # Math and memory overlap, but not fully where they take equally long.
        return math.cbrt(math_us**3 + gather_us**3) + merge_us * (launch.splits > 1)

    whole = [Launch(rows, size, splits) for size in sizes for splits in range(1, min(tiles, MAX_SPLITS) + 1)]
    choices: list[tuple[Launch, ...]] = [(launch,) for launch in whole]
    for launch in whole:
        rest = rows % max(1, sms // blocks_per_row(launch))
        if launch.block_heads == sizes[-1] and launch.splits <= 2 and 0 < rest < rows:
            choices.append((launch._replace(rows=rows - rest), *partition(kv_format, rest, heads, k, sms)))
    return min(choices, key=lambda launches: sum(map(microseconds, launches)) + _START_US * len(launches))
