"""The sparse MLA kernels for SM90. Only this file can be imported without the compiler."""

TILE = 64
MAX_SPLITS = 32
# The merge kernel holds this many splits in a thread.
SPLITS_PER_THREAD = 8
# Floats that a split leaves for each head: its unnormalized output, its peak and its total, padded to whole sectors.
PARTIAL_FLOATS = 512 + 8
