"""The top-k kernel's sizes and shared memory."""

import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.checks import MAX_K
from dsa_plugin.cute.memory import SharedMemory
from dsa_plugin.cute.sync import WARP

# More warps spend longer on the steps that each of them repeats, and run out of registers.
MAX_THREADS = 640
# Two such blocks fit an SM, and one's reads overlap the other's selection.
PAIRED_THREADS = 384
# A thread owns a run of adjacent candidates, one bit each in a 32-bit mask. An odd number of 16-byte vectors a run is
# free of bank conflicts.
MAX_RUN = 28
BIN_BITS = 10
BINS = 1 << BIN_BITS
# This many undecided candidates are ranked against each other; more take another round of binning.
FEW = 4 * WARP

shared = SharedMemory()
# The index among this block's candidates of each of the row's winners that it owns, and where those start and end.
PICKS = shared.take(MAX_K, 2)
PICK_RANGE = shared.take(2)
HISTOGRAM = shared.take(BINS)
COARSE_HISTOGRAM = shared.take(WARP)
CUTOFF = shared.take(4)
BINNING = shared.take(2)
FLOOR = shared.take(1)
KEY_BOUNDS = shared.take(2)
WARP_COUNTS = shared.take(2 * WARP)
BLOCK_COUNTS = shared.take(1)
TEAM_COUNTS = shared.take(2)
OWN_UNDECIDED = shared.take(FEW)
ALL_UNDECIDED = shared.take(FEW)
LATE_WINNERS = shared.take(FEW // 32)
WEAKEST = shared.take(MAX_THREADS // WARP)
FILLED = shared.take(1, 8)
# The candidates, in order of position. Their labels follow, so the launch sizes this region.
VALUES = shared.take(0)


def shared_bytes(threads: int) -> int:
    return shared.size + 4 * (2 * threads * MAX_RUN + 4)


def threads() -> Int32:
    """The launch fixes it, so the compiler knows it."""
    return cute.arch.block_dim()[0]


def warps() -> Int32:
    return threads() >> 5


def capacity() -> Int32:
    return threads() * MAX_RUN


def label(index: Int32) -> Int32:
    """In a streamed share the labels are the candidates' positions; otherwise, the block's part of the page table."""
    return VALUES[capacity() + index]
