"""The sparse MLA kernels for SM90. Only this file can be imported without the compiler."""

TILE = 64
MAX_SPLITS = 32
# The merge kernel holds this many splits in a thread.
SPLITS_PER_THREAD = 8
# Floats that a split leaves for each head: its unnormalized output, its peak and its total, padded to whole sectors.
# Within each 32 dimensions, a vector of the output holds dimensions 2i, 2i + 1, 2i + 16 and 2i + 17.
PARTIAL_FLOATS = 512 + 8
