"""The top-k kernel's sizes and shared memory."""

from dsa_plugin.checks import MAX_K
from dsa_plugin.cute.memory import SharedMemory
from dsa_plugin.cute.sync import WARP

# More warps spend longer on the steps that each of them repeats, and run out of registers.
THREADS = 640
WARPS = THREADS // WARP
# A thread owns a run of adjacent candidates, one bit each in a 32-bit mask. An odd number of 16-byte vectors a run is
# free of bank conflicts.
MAX_RUN = 28
CAPACITY = THREADS * MAX_RUN
BIN_BITS = 10
BINS = 1 << BIN_BITS
# This many undecided candidates are ranked against each other; more take another round of binning.
FEW = 4 * WARP

shared = SharedMemory()
# The candidates, in order of position. In a streamed share LABELS are their positions; otherwise they are the
# block's part of the page table.
VALUES = shared.take(CAPACITY)
LABELS = shared.take(CAPACITY + 4)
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
WEAKEST = shared.take(WARPS)
FILLED = shared.take(1, 8)
