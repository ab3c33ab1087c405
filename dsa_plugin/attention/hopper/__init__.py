"""The sparse MLA kernels for SM90. Only this file can be imported without the compiler."""

TILE = 64
MAX_SPLITS = 32
# The merge kernel holds this many splits in a thread.
SPLITS_PER_THREAD = 8
