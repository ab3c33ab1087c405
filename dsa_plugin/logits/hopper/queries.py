"""A request's queries and weights, as the MMA's columns and each lane's gates."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.formats.index_cache import INDEX_DIM, SCALE_BYTES
from dsa_plugin.formats.mxfp4 import BLOCK
from dsa_plugin.logits.hopper import mxfp4
from dsa_plugin.logits.hopper.keys import Keys

CHUNK_BYTES = 16
BLOCKS = INDEX_DIM // BLOCK


class Heads(NamedTuple):
    """Addresses of consecutive heads, across draft tokens. `scales` is None for e4m3 queries."""

    codes: Int64
    scales: Int64 | None
    weights: Int64


def load_block(heads: Heads, block: Int32) -> tuple[list[Int32], Int32]:
    """An MXFP4 block, counted across the heads, and all its head's scales."""
    assert heads.scales is not None
    scales = memory.load(Int32, heads.scales + Int64(SCALE_BYTES * (block >> 2)))
    return memory.load_vector(Int32, heads.codes + Int64(CHUNK_BYTES * block)), scales


def load_chunks(heads: Heads, count: int, threads: int) -> list[tuple[Int32, list[Int32]]]:
    """This thread's share of `count` heads, as bytes: each chunk's number and words."""
    units = count * (INDEX_DIM // CHUNK_BYTES if heads.scales is None else BLOCKS)
    # Where a round has threads to spare, they copy a chunk a second time.
    mine = [
        first + ptx.remainder(sync.thread_index(), min(threads, units - first)) for first in range(0, units, threads)
    ]
    if heads.scales is None:
        return [(chunk, memory.load_vector(Int32, heads.codes + Int64(CHUNK_BYTES * chunk))) for chunk in mine]
    chunks = []
    for block, (codes, scales) in [(block, load_block(heads, block)) for block in mine]:
        words = mxfp4.widen(codes, mxfp4.top_scale(scales) - mxfp4.block_scale(scales, block & 3))
        chunks += [(2 * block, words[:4]), (2 * block + 1, words[4:])]
    return chunks


def store_chunks(keys: Keys, target: Int32, chunks: list[tuple[Int32, list[Int32]]]) -> None:
    for chunk, words in chunks:
        for i, word in enumerate(words):
            memory.store(target + keys.query_offset(chunk, i), word)
    memory.publish_to_async_proxy()


def load_columns(kind: type, at: Int64 | Int32, columns: int) -> list[Float32 | Int32]:
    """A word for each of the accumulator's columns that this lane has: two of every eight."""
    mine = at + 8 * (sync.lane_index() & 3)
    return [word for column in range(0, columns, 8) for word in memory.load_vector(kind, mine + 4 * column, 2)]


def fold_scales(gates: list[Float32], scales: list[Int32], tokens: int) -> tuple[list[Float32], Int32]:
    """The gates of MXFP4 queries, and a bit for each draft token that has a wide head."""
    wide, per_token = Int32(0), len(scales) // tokens
    for token in range(tokens):
        heads = [Int32(mxfp4.is_wide(word)) for word in scales[token * per_token :][:per_token]]
        wide |= Int32(sync.ballot(sum(heads) > 0) != 0) << token
    factors = [mxfp4.scale_value(mxfp4.top_scale(word)) for word in scales]
    return [gate * (1 / mxfp4.GAIN) * factor for gate, factor in zip(gates, factors, strict=True)], wide
