"""The MLA kernels for SM90. Only this file can be imported without the compiler."""

TILE = 64
BLOCK_HEADS = (8, 16, 32, 64)
# A launch of this many rows is taken for a prefill.
PREFILL_ROWS = 384
# A dense batch of up to a request a lane is split by the attention kernel itself, which saves a launch.
SMALL_BATCH = 32
# A dense batch has room for at least this many on average. Then none is longer than the batch's mean length.
SPLITS_PER_REQUEST = 2
# Of a sparse row.
MAX_SPLITS = 32
# A merge holds this many splits in a thread, and gives a head to one team of threads or to several.
SPLITS_PER_THREAD = 8
MERGE_TEAMS = (1, MAX_SPLITS // SPLITS_PER_THREAD)
# A split leaves a record for each head: its unnormalized output as f16, then as float32 its peak, its total and
# the output's unit, padded to whole sectors.
# Vector i of each 64 dimensions holds the pairs that start at 2i, 2i + 16, 2i + 32 and 2i + 48.
RECORD_BYTES = 2 * 512 + 32
